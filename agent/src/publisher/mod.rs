//! The one way by which an event gets out.
//!
//! The publisher adds the names of the pod, the container, the volume and the requester, counts the
//! event in the metrics, and gives it to the sinks. Those number it and apply their filters. It also keeps
//! one caller from filling the log: `limits` decides what is left out, and `omissions` accounts for it.

mod commissions;
mod limits;
mod omissions;

use std::time::{Duration, Instant};

pub use commissions::{Commission, Commissions};
pub use omissions::Reports;

use self::{limits::Limits, omissions::Omissions};
use crate::{
    event::{CallFilter, Event, Lost, MountEvent, Omission, Payload},
    metrics::{Metrics, Readings},
    probes::ShedCalls,
    sinks::Hub,
    sys::clock::Now,
    table::{Cause, Change, Entry},
    workload::Workloads,
};

pub struct Publisher {
    pub hub: Hub,
    pub workloads: Workloads,
    pub commissions: Commissions,
    metrics: Metrics,
    limits: Limits,
    omissions: Omissions,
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
        Ok(Self {
            hub,
            workloads,
            commissions: Commissions::default(),
            metrics: Metrics::new()?,
            limits: Limits::default(),
            omissions: Omissions::default(),
            home_ns,
            slow,
            lost_in_kernel: 0,
        })
    }

    pub fn publish(&mut self, mut event: Event) {
        self.workloads.annotate(&mut event);
        self.commissions.annotate(&mut event);
        self.metrics.observe(&event);
        let mut needs = self.narrowest_filter_for(&event);
        if let Some(process) = &event.body.process
            && let Some(omission) = self.limits.judge(&event, needs, self.home_ns)
        {
            self.metrics.count_omitted(omission, 1);
            self.omissions.add(omission, process, 1, || limits::describe(&event), Instant::now());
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
    pub fn count_shed(&mut self, shed: &ShedCalls) {
        self.metrics.observe_shed(shed);
        self.metrics.count_omitted(Omission::Flood, shed.count);
        self.lost_in_kernel += shed.count;
        let example = || match &shed.error {
            Some(error) => format!("{} failing with {error}", shed.syscall),
            None => shed.syscall.to_string(),
        };
        self.omissions.add(Omission::Flood, &shed.process, shed.count, example, Instant::now());
    }

    /// Publishes the `lost` events that count what has been left out on purpose.
    pub fn report_omissions(&mut self, which: Reports) {
        for mut report in self.omissions.take_reports(which, Instant::now()) {
            self.workloads.annotate(&mut report);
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
