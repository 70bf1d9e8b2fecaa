//! Exponential backoff with jitter, for everything that is tried again after a failure.

use std::time::Duration;

/// A server's `Retry-After` is followed only up to this.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(600);

/// Counts failures in a row, and gives the delay after each. The delay doubles up to a limit.
#[derive(Clone, Copy)]
pub struct Backoff {
    first: Duration,
    max: Duration,
    /// The largest share by which a delay is shortened at random. Jitter never makes a delay longer, so
    /// that `max` holds.
    jitter: f64,
    failures: u32,
}

impl Backoff {
    pub const fn new(first: Duration, max: Duration) -> Self {
        Self { first, max, jitter: 0.2, failures: 0 }
    }

    /// Sets the largest share, from 0 to 1, by which a delay is shortened at random.
    pub const fn with_jitter(self, jitter: f64) -> Self {
        Self { jitter, ..self }
    }

    pub fn failures(&self) -> u32 {
        self.failures
    }

    pub fn reset(&mut self) {
        self.failures = 0;
    }

    /// Counts a failure, and gives the delay before the next try.
    pub fn next_delay(&mut self) -> Duration {
        self.next_delay_from(&mut fastrand::Rng::new())
    }

    /// Like [`Self::next_delay`], with random numbers that a test can repeat.
    pub fn next_delay_from(&mut self, random: &mut fastrand::Rng) -> Duration {
        let doubled = self.first.saturating_mul(2_u32.saturating_pow(self.failures));
        self.failures = self.failures.saturating_add(1);
        doubled.min(self.max).mul_f64(1.0 - self.jitter * random.f64())
    }

    /// Like [`Self::next_delay`], for a server that may have said how long to wait. It can only make the
    /// delay longer, since a server that keeps saying 0 would otherwise be asked without a pause.
    pub fn next_delay_at_least(&mut self, retry_after: Option<Duration>) -> Duration {
        self.next_delay().max(retry_after.unwrap_or_default().min(MAX_RETRY_AFTER))
    }
}

/// Parses a `Retry-After` header, which holds either a number of seconds or a date.
pub fn parse_retry_after(value: &str) -> Option<Duration> {
    let until = |date: jiff::Timestamp| {
        Duration::try_from(date.duration_since(jiff::Timestamp::now())).unwrap_or_default()
    };
    value.trim().parse().ok().map(Duration::from_secs).or_else(|| {
        jiff::fmt::rfc2822::DateTimeParser::new().parse_timestamp(value).ok().map(until)
    })
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::Backoff;

    const BACKOFF: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(10));

    #[test]
    fn the_delay_doubles_up_to_its_limit_and_starts_again_after_a_reset() {
        let mut backoff = BACKOFF.with_jitter(0.0);
        let delays: Vec<u64> = (0..100).map(|_| backoff.next_delay().as_secs()).collect();
        assert_eq!(delays[..5], [1, 2, 4, 8, 10]);
        assert_eq!(delays[99], 10);
        backoff.reset();
        assert_eq!(backoff.next_delay().as_secs(), 1);
    }

    #[test]
    fn jitter_spreads_the_delays_and_only_shortens_them() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut first_delay = || BACKOFF.with_jitter(0.5).next_delay_from(&mut random).as_millis();
        let delays: Vec<u128> = (0..100).map(|_| first_delay()).collect();
        assert!(matches!(delays.iter().min(), Some(500..600)), "{delays:?}");
        assert!(matches!(delays.iter().max(), Some(900..=1000)), "{delays:?}");
    }

    #[test]
    fn a_server_can_lengthen_the_delay_up_to_a_limit_but_cannot_shorten_it() {
        for (asked, delay) in [(None, 1), (Some(0), 1), (Some(30), 30), (Some(u64::MAX), 600)] {
            let given =
                BACKOFF.with_jitter(0.0).next_delay_at_least(asked.map(Duration::from_secs));
            assert_eq!(given.as_secs(), delay, "{asked:?}");
        }
    }
}
