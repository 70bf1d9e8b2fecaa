//! The regular check: it measures what no record announces, such as a call that has not returned, and
//! shows that to the detectors.

use std::{
    cell::RefCell,
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::sync::Notify;

use super::{Engine, TICK, Turn};
use crate::{
    detect::Observation,
    publisher::Reports,
    sources::Demand,
    sys::clock::Now,
    tracer::{NfsProbes, nfs_waiters},
};

const SHORTEST_PERIOD: Duration = Duration::from_millis(20);
/// How long a reading of fs.mount-max is used before the file is read again.
const LIMIT_LASTS: Duration = Duration::from_secs(10);

pub struct Checks {
    period: Duration,
    next: Instant,
    /// When fs.mount-max is next to be read.
    next_limit_read: Instant,
    /// Is notified after each check, so that checks outside the engine need no wake-ups of their own.
    pub done: Arc<Notify>,
}

impl Checks {
    pub fn new(stuck_after: Duration) -> Self {
        Self {
            period: (stuck_after / 4).clamp(SHORTEST_PERIOD, TICK),
            next: Instant::now(),
            next_limit_read: Instant::now(),
            done: Arc::default(),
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
            self.diagnosis.settings.mount_max = limit.and_then(|it| it.parse().ok()).unwrap_or(0);
            self.checks.next_limit_read = began + LIMIT_LASTS;
        }
        self.tracer.forget_ended_calls();
        self.take_in_floods(now);
        self.publisher.report_omissions(Reports::Due);
        let in_flight = self.tracer.calls_in_flight();
        self.observe(&Observation::Check(&in_flight), now);
        self.check_nfs(now);
        if self.diagnosis.take_wish_for_complete_table() {
            let demand = Demand { asked: Instant::now(), complete: true };
            // If the source cannot do this at once, the wish comes again with the next check.
            self.settle(Some(demand), now, &mut Turn { next: began, not_before: None });
            self.check_nfs(now);
        }
        self.checks.done.notify_one();
        self.checks.next = began + self.checks.period;
        self.checks.next
    }

    fn check_nfs(&mut self, now: Now) {
        let Some(probes) = &mut self.tracer.probes else { return };
        self.tracer.nfs.attach_if_possible(probes, &mut self.features);
        if self.tracer.nfs != NfsProbes::Attached {
            return;
        }
        let (states, probes) = (probes.nfs_servers(), RefCell::new(probes));
        let waiters_of = |server| nfs_waiters(server, &mut probes.borrow_mut(), &self.procfs);
        let servers = Observation::NfsServers { states: &states, waiters_of: &waiters_of };
        let findings = self.diagnosis.observe(&servers, self.keeper.table(), now);
        self.publish_all(findings);
    }
}
