//! The one way by which an event gets out.
//!
//! The publisher adds the names of the pod, the container and the volume, counts the event in the
//! metrics, and gives it to the sinks. Those number it and apply their filters.

use std::time::Duration;

use crate::{
    event::{CallFilter, Event, Lost, MountEvent, Payload},
    metrics::{Metrics, Readings},
    sinks::Hub,
    sys::clock::Now,
    table::{Cause, Change, Entry},
    workload::Workloads,
};

pub struct Publisher {
    pub hub: Hub,
    pub workloads: Workloads,
    metrics: Metrics,
    home_ns: u32,
    /// A call or a helper that takes longer than this is notable.
    slow: Duration,
    /// How many events were lost between the kernel and the daemon.
    lost_in_kernel: u64,
}

impl Publisher {
    pub fn new(
        hub: Hub,
        workloads: Workloads,
        home_ns: u32,
        slow: Duration,
    ) -> prometheus::Result<Self> {
        Ok(Self { hub, workloads, metrics: Metrics::new()?, home_ns, slow, lost_in_kernel: 0 })
    }

    pub fn publish(&mut self, mut event: Event) {
        self.workloads.annotate(&mut event);
        self.metrics.observe(&event);
        let needs = self.narrowest_filter_for(&event);
        self.hub.publish(&event, needs);
    }

    /// The strictest value of `--calls` that still lets this event through.
    fn narrowest_filter_for(&self, event: &Event) -> CallFilter {
        let (has_failed, duration_ns, mnt_ns) = match &event.body.payload {
            Payload::Call { call } => (call.error.is_some(), call.duration_ns, call.mnt_ns),
            Payload::Helper { helper } => {
                (helper.exit_code != Some(0), helper.duration_ns, helper.mnt_ns)
            }
            _ => return CallFilter::Notable,
        };
        if has_failed || u128::from(duration_ns) > self.slow.as_nanos() {
            CallFilter::Notable
        } else if mnt_ns == self.home_ns {
            CallFilter::Home
        } else {
            CallFilter::All
        }
    }

    /// Publishes a change to the table as one of the `mount.*` events.
    pub fn publish_change(&mut self, change: &Change, cause: Cause, now: Now) {
        let body = |entry: &Entry, previous: Option<&Entry>| MountEvent {
            mount: entry.to_event(),
            previous: previous.map(|previous| previous.to_event().into()),
            call_id: cause.call,
        };
        let payload = match change {
            Change::Added(entry) => Payload::MountAdded(body(entry, None)),
            Change::Removed(entry) => Payload::MountRemoved(body(entry, None)),
            Change::Changed { now, previous } => Payload::MountChanged(body(now, Some(previous))),
        };
        self.publish(Event::new(cause.time.unwrap_or(now.wall.into()), payload).by(cause.process));
    }

    /// Reports that `count` events never reached the daemon, of which `calls` were calls. The count
    /// is `None` if the kernel says only that its queue overflowed.
    pub fn publish_loss(&mut self, count: Option<u64>, calls: u64) {
        // An overflow stands for at least one event.
        self.lost_in_kernel += count.unwrap_or(1);
        let how_many = count.map_or_else(|| "some".to_owned(), |count| count.to_string());
        let message = format!(
            "{how_many} events were lost on their way from the kernel: if this recurs, raise \
             --ring-size or give the daemon more CPU"
        );
        let lost = Lost {
            count,
            r#where: "kernel".to_owned(),
            calls: Some(calls),
            first_seq: None,
            last_seq: None,
        };
        self.publish(Event::now(Payload::Lost { lost }).warning(message));
    }

    /// How many events have been dropped since the start, by the kernel and by the sinks together.
    pub fn lost(&self) -> u64 {
        self.lost_in_kernel + self.hub.lost()
    }

    pub fn render_metrics(&mut self, readings: &Readings) -> prometheus::Result<String> {
        self.metrics.render(readings)
    }
}
