//! Spaces out work so that it takes a fixed share of a CPU, however large the table.

use std::time::{Duration, Instant};

#[derive(Clone, Copy)]
pub struct Budget {
    /// The pause after a piece of work, as a multiple of what that cost.
    ratio: u32,
    shortest_pause: Duration,
    next: Instant,
}

impl Budget {
    pub fn new(ratio: u32, shortest_pause: Duration) -> Self {
        Self { ratio, shortest_pause, next: Instant::now() }
    }

    /// For finding the changes that no event shows: 0.05% of a core.
    pub fn for_healing() -> Self {
        let mut budget = Self::new(2000, Duration::from_secs(5));
        budget.spend(Duration::ZERO);
        budget
    }

    pub fn next(&self) -> Instant {
        self.next
    }

    pub fn is_due(&self) -> bool {
        Instant::now() >= self.next
    }

    pub fn spend(&mut self, cost: Duration) {
        self.next = Instant::now() + (cost * self.ratio).max(self.shortest_pause);
    }
}

/// Runs `work`, and gives the CPU time that it took. Time spent waiting is no cost.
pub fn cpu_time<T>(work: impl FnOnce() -> T) -> (T, Duration) {
    let read = || {
        nix::time::clock_gettime(nix::time::ClockId::CLOCK_THREAD_CPUTIME_ID)
            .map_or(Duration::ZERO, Duration::from)
    };
    let before = read();
    let result = work();
    (result, read().saturating_sub(before))
}

/// Takes steps until one says that there was nothing to do. False if `limit` passed first.
pub fn finishes_within(limit: Duration, mut step: impl FnMut() -> bool) -> bool {
    let deadline = Instant::now() + limit;
    while step() {
        if Instant::now() >= deadline {
            return false;
        }
    }
    true
}
