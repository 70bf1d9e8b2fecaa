//! The one type for an instant on the clock with which the probes stamp their records.
//!
//! It is in this crate because both the agent's model and its wrappers of syscalls need it, and neither of
//! those may use the other.

use core::{
    ops::{Add, Sub},
    time::Duration,
};

/// An instant on the kernel's own `CLOCK_MONOTONIC`, which no time namespace has shifted.
///
/// Its arithmetic saturates. Two CPUs can stamp their records out of order, so a difference that would be
/// negative is zero.
#[derive(Clone, Copy, Debug, Default, Eq, Hash, Ord, PartialEq, PartialOrd)]
#[cfg_attr(feature = "wire", derive(serde::Serialize, serde::Deserialize), serde(transparent))]
pub struct Monotonic(u64);

impl Monotonic {
    /// The earliest instant, at which the kernel booted.
    pub const ZERO: Self = Self(0);
    pub const MAX: Self = Self(u64::MAX);

    #[inline]
    pub const fn from_nanos(nanoseconds: u64) -> Self {
        Self(nanoseconds)
    }

    #[inline]
    pub const fn as_nanos(self) -> u64 {
        self.0
    }
}

/// The length of a duration as records and events give it. One of more than 584 years is cut short.
#[inline]
pub fn nanoseconds(duration: Duration) -> u64 {
    duration.as_nanos().try_into().unwrap_or(u64::MAX)
}

impl Add<Duration> for Monotonic {
    type Output = Self;

    #[inline]
    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(nanoseconds(duration)))
    }
}

impl Sub<Duration> for Monotonic {
    type Output = Self;

    #[inline]
    fn sub(self, duration: Duration) -> Self {
        Self(self.0.saturating_sub(nanoseconds(duration)))
    }
}

impl Sub for Monotonic {
    type Output = Duration;

    #[inline]
    fn sub(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }
}

#[cfg(test)]
mod tests {
    use super::{Duration, Monotonic};

    #[test]
    fn arithmetic_saturates_at_both_ends() {
        let early = Monotonic::from_nanos(5);
        let late = early + Duration::from_secs(1);
        assert_eq!(late - early, Duration::from_secs(1));
        assert_eq!(early - late, Duration::ZERO);
        assert_eq!(early - Duration::from_secs(1), Monotonic::ZERO);
        assert_eq!(early + Duration::MAX, Monotonic::MAX);
    }
}
