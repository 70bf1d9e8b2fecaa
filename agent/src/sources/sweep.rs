//! Goes over every mount, a slice at a time, to find the changes that no event shows.

use std::time::{Duration, Instant};

use super::{Budget, Demand, Progress, budget::finishes_within, cpu_time};
use crate::table::{Table, Uid};

/// By time and not by count, as one mount of a pile takes the kernel as long as 100 others.
const SLICE: Duration = Duration::from_millis(4);

pub struct Sweep {
    pending: Vec<Uid>,
    began: Instant,
    cost: Duration,
    routine: Budget,
    /// A call changed a mount, and it is not known which.
    wanted: bool,
    when_wanted: Budget,
    /// Queries must wait for the sweep that is under way.
    urgent: bool,
    /// When the latest finished sweep began. It saw all that happened before.
    covers: Instant,
}

impl Sweep {
    pub fn new() -> Self {
        Self {
            pending: Vec::new(),
            began: Instant::now(),
            cost: Duration::ZERO,
            routine: Budget::for_healing(),
            wanted: false,
            when_wanted: Budget::new(20, Duration::ZERO),
            urgent: false,
            covers: Instant::now(),
        }
    }

    /// The whole table has been read at this cost, which puts off the next routine sweep.
    pub fn postpone(&mut self, cost: Duration) {
        self.routine.spend(cost);
    }

    pub fn request(&mut self) {
        self.wanted = true;
    }

    fn holds_up(&self, demand: Demand) -> bool {
        (self.wanted || self.urgent) && self.covers < demand.asked
    }

    /// The work to do now, if any. It goes back through [`Self::resume`].
    pub fn next_slice(&mut self, table: &Table, demand: Option<Demand>) -> Option<Slice> {
        let query_waits = demand.is_some_and(|demand| self.holds_up(demand));
        if demand.is_some() && !query_waits {
            return None;
        }
        let is_wanted_now = self.wanted && (query_waits || self.when_wanted.is_due());
        if is_wanted_now && !self.urgent || self.pending.is_empty() && self.routine.is_due() {
            self.pending = table.uids().collect();
            (self.began, self.cost) = (Instant::now(), Duration::ZERO);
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
            (self.urgent, self.covers) = (false, self.began);
            self.routine.spend(self.cost);
            self.when_wanted.spend(self.cost);
        }
    }

    /// Says when there is more to do, and whether the query must wait for that.
    pub fn report(&self, demand: Option<Demand>, progress: &mut Progress) {
        progress.next_turn = Some(match (self.pending.is_empty(), self.wanted) {
            (false, _) => Instant::now(),
            (true, true) => self.when_wanted.next(),
            (true, false) => self.routine.next(),
        });
        if demand.is_some_and(|demand| self.holds_up(demand)) {
            progress.not_before = progress.not_before.max(Some(Instant::now()));
        }
    }
}

pub struct Slice {
    pending: Vec<Uid>,
    cost: Duration,
}

impl Slice {
    /// Refreshes mounts until its time is up.
    pub fn run(mut self, mut refresh: impl FnMut(Uid)) -> Self {
        let step = || self.pending.pop().map(&mut refresh).is_some();
        (_, self.cost) = cpu_time(|| finishes_within(SLICE, step));
        self
    }
}

#[cfg(test)]
mod tests {
    use super::{Demand, Instant, Progress, SLICE, Sweep, Table, Uid};
    use crate::table::Mount;

    #[test]
    fn a_query_waits_for_one_whole_sweep_however_often_more_are_wanted() {
        let mount = |id: u32| Mount { uid: Uid(id.into()), id, ..Mount::default() };
        let (table, mut sweep) = (Table::from_mounts((1..=3).map(mount).collect()), Sweep::new());
        sweep.request();
        let demand = Some(Demand { asked: Instant::now(), complete: false });
        let mut seen = Vec::new();
        let waits = [(); 3].map(|()| {
            let slice = sweep.next_slice(&table, demand).unwrap().run(|uid| {
                seen.push(uid.0);
                std::thread::sleep(SLICE);
            });
            sweep.resume(slice);
            sweep.request();
            let mut progress = Progress::default();
            sweep.report(demand, &mut progress);
            progress.not_before.is_some()
        });
        seen.sort_unstable();
        assert_eq!((waits, seen), ([true, true, false], vec![1, 2, 3]));
    }
}
