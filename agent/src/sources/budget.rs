//! Spaces out work so that it takes a fixed share of a CPU, however large the table.

use std::time::{Duration, Instant};

const ALWAYS_BELIEVED: Duration = Duration::from_millis(10);

#[derive(Clone, Copy)]
pub struct Budget {
    /// The pause after a piece of work, as a multiple of what that cost.
    ratio: u32,
    shortest_pause: Duration,
    /// With a high ratio, one freak cost would put the work off for minutes. So it must repeat.
    most_believed: Option<Duration>,
    next: Instant,
}

impl Budget {
    pub fn new(ratio: u32, shortest_pause: Duration) -> Self {
        Self { ratio, shortest_pause, most_believed: None, next: Instant::now() }
    }

    /// For finding the changes that no event shows: 0.05% of a core.
    pub fn for_healing() -> Self {
        let budget = Self::new(2000, Duration::from_secs(5));
        let mut budget = Self { most_believed: Some(ALWAYS_BELIEVED), ..budget };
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
        let believed = self.most_believed.map_or(cost, |most| cost.min(most));
        self.most_believed = self.most_believed.map(|_| cost.max(ALWAYS_BELIEVED));
        self.next = Instant::now() + (believed * self.ratio).max(self.shortest_pause);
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

#[cfg(test)]
mod tests {
    use super::{Budget, Duration, Instant};

    #[test]
    fn healing_is_put_off_for_long_only_by_a_cost_that_repeats() {
        let mut budget = Budget::for_healing();
        for (milliseconds, pause) in [(1, 5), (100, 20), (100, 200), (4, 8), (100, 20)] {
            let before = Instant::now();
            budget.spend(Duration::from_millis(milliseconds));
            let spent_at = budget.next() - Duration::from_secs(pause);
            assert!((before..=Instant::now()).contains(&spent_at), "{milliseconds} ms");
        }
    }
}
