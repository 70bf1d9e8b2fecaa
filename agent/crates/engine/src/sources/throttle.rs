//! Spaces out work so that it takes a fixed share of a CPU, however large the table.

use std::time::{Duration, Instant};

/// A cost up to this one always counts in full. See `Throttle::max_counted` for higher ones.
const ALWAYS_COUNTED: Duration = Duration::from_millis(10);

/// Says when a recurring piece of work may run next, from the CPU time that it last took.
#[derive(Clone, Copy)]
pub struct Throttle {
    /// The pause after a piece of work, as a multiple of the CPU time that the work took.
    ratio: u32,
    min_pause: Duration,
    /// If set, the highest cost from which the next pause is computed. With a high ratio, one
    /// unusually slow run would put the work off for minutes. This limit follows the previous cost,
    /// so a high cost counts in full only when it comes twice in a row.
    max_counted: Option<Duration>,
    next: Instant,
}

impl Throttle {
    pub fn new(ratio: u32, min_pause: Duration) -> Self {
        Self { ratio, min_pause, max_counted: None, next: Instant::now() }
    }

    /// The throttle for *reconciliation*, which checks every mount to find the changes that no event shows.
    /// It allows 0.05% of a core.
    pub fn for_reconciliation() -> Self {
        let throttle = Self::new(2000, Duration::from_secs(5));
        let mut throttle = Self { max_counted: Some(ALWAYS_COUNTED), ..throttle };
        throttle.spend(Duration::ZERO);
        throttle
    }

    pub fn next(&self) -> Instant {
        self.next
    }

    pub fn is_due(&self) -> bool {
        Instant::now() >= self.next
    }

    pub fn spend(&mut self, cost: Duration) {
        let counted = self.max_counted.map_or(cost, |max| cost.min(max));
        self.max_counted = self.max_counted.map(|_| cost.max(ALWAYS_COUNTED));
        self.next = Instant::now() + (counted * self.ratio).max(self.min_pause);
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

/// Calls `step` until it returns false, which means that no work is left. Returns false if the time
/// `limit` ran out first.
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
    use super::{Duration, Instant, Throttle};

    #[test]
    fn reconciliation_is_put_off_for_long_only_by_a_cost_that_repeats() {
        let mut throttle = Throttle::for_reconciliation();
        for (milliseconds, pause) in [(1, 5), (100, 20), (100, 200), (4, 8), (100, 20)] {
            let before = Instant::now();
            throttle.spend(Duration::from_millis(milliseconds));
            let spent_at = throttle.next() - Duration::from_secs(pause);
            assert!((before..=Instant::now()).contains(&spent_at), "{milliseconds} ms");
        }
    }
}
