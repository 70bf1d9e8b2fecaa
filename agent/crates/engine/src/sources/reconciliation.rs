//! Schedules the passes of *reconciliation*. A pass asks the kernel about every mount in the table, to find
//! the changes that no event shows, such as the rename of a directory above a mount.
//!
//! A *routine* pass runs whenever the throttle for reconciliation allows. A pass can also be requested, as
//! when a call has changed mounts that cannot be identified, and queries then wait for it. The work
//! is cut into slices, so that a large table does not hold up the event loop.

use std::time::{Duration, Instant};

use mountscope_model::table::{Table, Uid};

use super::{
    contract::{Freshness, Progress},
    throttle::{Throttle, cpu_time, finishes_within},
};

/// How long one slice may run. The limit is a time and not a number of mounts, because one mount of
/// a tall stack can take the kernel as long to describe as 100 others.
const SLICE: Duration = Duration::from_millis(4);

pub struct Reconciliation {
    pending: Vec<Uid>,
    began: Instant,
    cost: Duration,
    routine: Throttle,
    /// Whether a pass has been requested and has not begun yet.
    wanted: bool,
    /// Spaces out the requested passes for which no query is waiting.
    when_wanted: Throttle,
    /// Whether the pass that is under way was requested, so that queries must wait for it.
    urgent: bool,
    /// When the latest finished pass began. That pass saw every change made before this time.
    covers: Instant,
}

impl Reconciliation {
    pub fn new() -> Self {
        Self {
            pending: Vec::new(),
            began: Instant::now(),
            cost: Duration::ZERO,
            routine: Throttle::for_reconciliation(),
            wanted: false,
            when_wanted: Throttle::new(20, Duration::ZERO),
            urgent: false,
            covers: Instant::now(),
        }
    }

    /// Puts off the next routine pass, because the caller has just read the whole table. `cost` is
    /// the CPU time which that took.
    pub fn postpone(&mut self, cost: Duration) {
        self.routine.spend(cost);
    }

    pub fn request(&mut self) {
        self.wanted = true;
    }

    fn holds_up(&self, freshness: Freshness) -> bool {
        (self.wanted || self.urgent) && self.covers < freshness.asked
    }

    /// Returns the slice to run in this iteration, if there is one. The caller runs it, and then hands
    /// it back to [`Self::resume`].
    pub fn next_slice(&mut self, table: &Table, freshness: Option<Freshness>) -> Option<Slice> {
        let query_waits = freshness.is_some_and(|freshness| self.holds_up(freshness));
        if freshness.is_some() && !query_waits {
            return None;
        }
        let is_wanted_now = self.wanted && (query_waits || self.when_wanted.is_due());
        if is_wanted_now && !self.urgent || self.pending.is_empty() && self.routine.is_due() {
            self.pending = table.uids().collect();
            self.began = Instant::now();
            self.cost = Duration::ZERO;
            self.urgent = std::mem::take(&mut self.wanted);
        } else if self.pending.is_empty() {
            return None;
        }
        Some(Slice { pending: std::mem::take(&mut self.pending), cost: Duration::ZERO })
    }

    pub fn resume(&mut self, slice: Slice) {
        self.pending = slice.pending;
        self.cost += slice.cost;
        if self.pending.is_empty() {
            self.urgent = false;
            self.covers = self.began;
            self.routine.spend(self.cost);
            self.when_wanted.spend(self.cost);
        }
    }

    /// Notes in `progress` when the next slice is due, and whether the query must wait for it.
    pub fn report(&self, freshness: Option<Freshness>, progress: &mut Progress) {
        progress.next_iteration = Some(match (self.pending.is_empty(), self.wanted) {
            (false, _) => Instant::now(),
            (true, true) => self.when_wanted.next(),
            (true, false) => self.routine.next(),
        });
        if freshness.is_some_and(|freshness| self.holds_up(freshness)) {
            progress.not_before = progress.not_before.max(Some(Instant::now()));
        }
    }
}

pub struct Slice {
    pending: Vec<Uid>,
    cost: Duration,
}

impl Slice {
    /// Calls `refresh` on one pending mount after another, until none is left or the time is up.
    pub fn run(mut self, mut refresh: impl FnMut(Uid)) -> Self {
        let step = || self.pending.pop().map(&mut refresh).is_some();
        (_, self.cost) = cpu_time(|| finishes_within(SLICE, step));
        self
    }
}

#[cfg(test)]
mod tests {
    use super::{Freshness, Instant, Progress, Reconciliation, SLICE, Table, Uid};
    use mountscope_model::table::Mount;

    #[test]
    fn a_query_waits_for_one_whole_pass_however_often_more_are_wanted() {
        let mount = |id: u32| Mount { uid: Uid(id.into()), id, ..Mount::default() };
        let table = Table::from_mounts((1..=3).map(mount).collect());
        let mut reconciliation = Reconciliation::new();
        reconciliation.request();
        let freshness = Some(Freshness { asked: Instant::now(), complete: false });
        let mut seen = Vec::new();
        let waits = [(); 3].map(|()| {
            let slice = reconciliation.next_slice(&table, freshness).unwrap().run(|uid| {
                seen.push(uid.0);
                std::thread::sleep(SLICE);
            });
            reconciliation.resume(slice);
            reconciliation.request();
            let mut progress = Progress::default();
            reconciliation.report(freshness, &mut progress);
            progress.not_before.is_some()
        });
        seen.sort_unstable();
        assert_eq!((waits, seen), ([true, true, false], vec![1, 2, 3]));
    }
}
