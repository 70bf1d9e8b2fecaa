//! The one way by which an event gets out.
//!
//! The publisher adds the names of the pod, the container, the volume and the requester, counts the
//! event in the metrics, and gives it to the sinks. Those number it and apply their filters. It also keeps
//! one caller from filling the log: `limits` decides what is left out, and `suppressed` accounts for it.

mod limits;
mod requesters;
mod suppressed;

use std::time::{Duration, Instant};

use mountscope_bpf::probes::calls::DroppedCalls;
use mountscope_model::{
    event::{CallFilter, Event, Lost, MountEvent, Payload, Suppression},
    table::{Cause, Change, Entry},
};
use mountscope_sys::clock::Now;
pub use requesters::{Requester, Requesters};
pub use suppressed::Reports;

use self::{limits::Limits, suppressed::SuppressedEvents};
use crate::{
    metrics::{Metrics, Readings},
    sinks::Hub,
    workload::Names,
};

pub struct Publisher {
    pub hub: Hub,
    pub names: Names,
    pub requesters: Requesters,
    metrics: Metrics,
    limits: Limits,
    suppressed: SuppressedEvents,
    home_ns: u32,
    /// A call or a helper that takes longer than this is notable.
    slow: Duration,
    /// How many events were lost between the kernel and the daemon.
    lost_in_kernel: u64,
}

impl Publisher {
    pub fn new(hub: Hub, names: Names, home_ns: u32, slow: Duration) -> prometheus::Result<Self> {
        Ok(Self {
            hub,
            names,
            requesters: Requesters::default(),
            metrics: Metrics::new()?,
            limits: Limits::default(),
            suppressed: SuppressedEvents::default(),
            home_ns,
            slow,
            lost_in_kernel: 0,
        })
    }

    pub fn publish(&mut self, mut event: Event) {
        self.names.lock().annotate(&mut event);
        self.requesters.annotate(&mut event);
        self.metrics.observe(&event);
        let mut needs = self.narrowest_filter_for(&event);
        if let Some(process) = &event.body.process
            && let Some(suppression) = self.limits.judge(&event, needs, self.home_ns)
        {
            self.metrics.count_suppressed(suppression, 1);
            self.suppressed.add(
                suppression,
                process,
                1,
                || limits::describe(&event),
                Instant::now(),
            );
            needs = CallFilter::All;
        }
        self.hub.publish(&event, needs);
    }

    /// The strictest value of `--calls` that still lets this event through.
    fn narrowest_filter_for(&self, event: &Event) -> CallFilter {
        let (has_failed, duration_ns, is_wanted) = match &event.body.payload {
            Payload::Call { call } => {
                let is_wanted = call.mnt_ns == self.home_ns
                    || !call.is_part_of_a_start()
                    || call.changes_superblock();
                (call.error.is_some(), call.duration_ns, is_wanted)
            }
            Payload::Helper { helper } => {
                (helper.exit_code != Some(0), helper.duration_ns, helper.mnt_ns == self.home_ns)
            }
            _ => return CallFilter::Notable,
        };
        if has_failed || u128::from(duration_ns) > self.slow.as_nanos() {
            CallFilter::Notable
        } else if is_wanted {
            CallFilter::Home
        } else {
            CallFilter::All
        }
    }

    /// Accounts for calls that the probes have left out of a flood.
    pub fn count_dropped(&mut self, dropped: &DroppedCalls) {
        self.metrics.observe_dropped(dropped);
        self.metrics.count_suppressed(Suppression::Flood, dropped.count);
        self.lost_in_kernel += dropped.count;
        let example = || match &dropped.error {
            Some(error) => format!("{} failing with {error}", dropped.syscall),
            None => dropped.syscall.to_string(),
        };
        self.suppressed.add(
            Suppression::Flood,
            &dropped.process,
            dropped.count,
            example,
            Instant::now(),
        );
    }

    /// Publishes the `lost` events that count what has been left out on purpose.
    pub fn report_suppressed(&mut self, which: Reports) {
        for mut report in self.suppressed.take_reports(which, Instant::now()) {
            self.names.lock().annotate(&mut report);
            self.hub.publish(&report, CallFilter::Notable);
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
