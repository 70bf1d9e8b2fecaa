//! The one way by which an event gets out.
//!
//! The publisher adds the names of the pod, the container, the volume and the requester, counts the
//! event in the metrics, and gives it to the sinks. Those number it and apply their filters. `routine` keeps
//! routine work out of the log. Nor can one caller fill it: `limits` decides what is left out, and `suppressed`
//! accounts for it.

mod limits;
mod requesters;
mod routine;
mod suppressed;

use std::time::{Duration, Instant};

use mountscope_bpf::probes::calls::DroppedCalls;
use mountscope_model::{
    event::{CallFilter, Event, Level, Lost, MountEvent, Payload, Suppression, Syscall},
    table::{Cause, Change, Entry},
};
use mountscope_sys::clock::Now;
pub use requesters::{Requester, Requesters};
pub use suppressed::Reports;

use self::{
    limits::Limits,
    routine::{Routine, RoutineWork},
    suppressed::SuppressedEvents,
};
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
    routine: RoutineWork,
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
            routine: RoutineWork::default(),
            limits: Limits::default(),
            suppressed: SuppressedEvents::default(),
            home_ns,
            slow,
            lost_in_kernel: 0,
        })
    }

    pub fn publish(&mut self, mut event: Event) {
        self.metrics.observe(&event);
        let needs = self.narrowest_filter_for(&event);
        let routine = self.routine.judge(&event, needs == CallFilter::Notable);
        self.publish_due();
        if let Some(Routine::Counted(first_call)) = routine
            && let Payload::Call { call } = &mut event.body.payload
        {
            if !self.hub.wants_all_calls() {
                return;
            }
            call.counted_in = Some(first_call);
        }
        self.names.lock().annotate(&mut event);
        self.requesters.annotate(&mut event);
        match routine {
            Some(routine) => {
                self.hub.publish(&event, CallFilter::All);
                self.routine.keep(event, routine);
            }
            None => self.publish_within_limits(CallFilter::All, &event, needs),
        }
    }

    /// Does something with the routine work, and publishes what has then become due.
    pub fn with_routine_work(&mut self, change: impl FnOnce(&mut RoutineWork)) {
        change(&mut self.routine);
        self.publish_due();
    }

    /// The readers of all calls have had these events already, or the calls that they stand for.
    fn publish_due(&mut self) {
        for mut event in self.routine.take_due() {
            self.names.lock().annotate(&mut event);
            self.publish_within_limits(CallFilter::Home, &event, self.narrowest_filter_for(&event));
        }
    }

    fn publish_within_limits(&mut self, widest: CallFilter, event: &Event, mut needs: CallFilter) {
        if let Some(process) = &event.body.process
            && let Some(suppression) = self.limits.judge(event, needs, self.home_ns)
        {
            self.metrics.count_suppressed(suppression, 1);
            self.suppressed.add(
                suppression,
                process,
                1,
                || limits::describe(event),
                Instant::now(),
            );
            needs = CallFilter::All;
        }
        self.hub.publish_up_to(widest, event, needs);
    }

    /// The strictest value of `--calls` that still lets this event through, unless it is part of routine work.
    fn narrowest_filter_for(&self, event: &Event) -> CallFilter {
        let (has_failed, duration_ns, is_wanted) = match &event.body.payload {
            Payload::Call { call } => {
                // An expected failure has the level `info`. Only that of an unmount tells something about a path.
                let is_wanted = call.error.is_none() || call.syscall == Syscall::Umount2;
                (event.level != Level::Info, call.duration_ns, is_wanted)
            }
            Payload::ContainerSetup { .. } => return CallFilter::Home,
            Payload::Helper { helper } => {
                (helper.has_failed(), helper.duration_ns, helper.mnt_ns == self.home_ns)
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
