//! The regular check: it measures what no record announces, such as a call that has not returned, and
//! shows that to the detectors.

use std::time::{Duration, Instant};

use mountscope_sys::clock::Now;
use tokio::sync::watch;

use super::{Engine, TICK};
use crate::{detect::Observation, publisher::Reports};

const MIN_PERIOD: Duration = Duration::from_millis(20);
/// How long a reading of fs.mount-max is used before the file is read again.
const LIMIT_LASTS: Duration = Duration::from_secs(10);
/// This many events between two checks are a *burst*. It fills queues, whose memory the allocator would then keep.
const BURST_EVENTS: u64 = 500;
/// That memory is released after this many checks without a burst, by when the sinks should have caught up.
const CHECKS_AFTER_BURST: u32 = 2;

pub struct Checks {
    period: Duration,
    next: Instant,
    /// When fs.mount-max is next to be read.
    next_limit_read: Instant,
    /// The number of the latest event at the previous check.
    seq: u64,
    checks_since_burst: u32,
    /// Is sent after each check.
    pub done: watch::Sender<()>,
}

impl Checks {
    pub fn new(stuck_after: Duration) -> Self {
        Self {
            period: (stuck_after / 4).clamp(MIN_PERIOD, TICK),
            next: Instant::now(),
            next_limit_read: Instant::now(),
            seq: 0,
            checks_since_burst: u32::MAX,
            done: watch::Sender::new(()),
        }
    }
}

impl Engine {
    /// Runs the check if its time has come, and gives the time of the next one.
    pub(super) fn check_if_due(&mut self, now: Now) -> Instant {
        let began = Instant::now();
        if began < self.checks.next {
            return self.checks.next;
        }
        if began >= self.checks.next_limit_read {
            let limit = self.procfs.line("sys/fs/mount-max").ok();
            self.detectors.settings.mount_max =
                limit.and_then(|line| line.parse().ok()).unwrap_or(0);
            self.checks.next_limit_read = began + LIMIT_LASTS;
        }
        self.tracer.forget_ended_calls();
        self.take_in_dropped_calls(now);
        self.publisher.with_routine_work(|routine| routine.let_time_pass(now));
        self.publisher.report_suppressed(Reports::Due);
        let in_flight = self.tracer.calls_in_flight();
        self.observe(&Observation::Check(&in_flight), now);
        self.check_optional_probes(now);
        self.release_memory_after_burst();
        self.checks.done.send_replace(());
        self.checks.next = began + self.checks.period;
        self.checks.next
    }

    fn release_memory_after_burst(&mut self) {
        let (checks, seq) = (&mut self.checks, self.publisher.hub.seq());
        let is_burst = seq - std::mem::replace(&mut checks.seq, seq) >= BURST_EVENTS;
        checks.checks_since_burst =
            if is_burst { 0 } else { checks.checks_since_burst.saturating_add(1) };
        if checks.checks_since_burst == CHECKS_AFTER_BURST {
            mountscope_sys::release_free_memory();
        }
    }

    pub(super) fn check_optional_probes(&mut self, now: Now) {
        self.tracer.attach_late(&self.features);
        self.tracer.measure(&self.procfs, |measurement| {
            let seen = Observation::Measured(measurement);
            self.detectors.observe(&seen, self.keeper.table(), now);
        });
        self.publish_news();
    }
}
