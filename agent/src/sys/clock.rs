//! The monotonic clock, which eBPF programs stamp their records with, and its relation to the
//! wall clock.

use std::time::{Duration, SystemTime};

use nix::time::{ClockId, clock_gettime};

/// `CLOCK_MONOTONIC` in nanoseconds.
pub fn monotonic() -> u64 {
    clock_gettime(ClockId::CLOCK_MONOTONIC).map_or(0, |time| Duration::from(time).as_nanos() as u64)
}

/// A reading of both clocks at one moment, for converting monotonic times to wall-clock times.
/// Take a new one often, because the wall clock can be set.
#[derive(Clone, Copy)]
pub struct Now {
    pub monotonic: u64,
    pub wall: SystemTime,
}

impl Now {
    pub fn read() -> Self {
        Self { monotonic: monotonic(), wall: SystemTime::now() }
    }

    /// What the wall clock shows when the monotonic clock shows `monotonic`.
    pub fn wall_time_of(self, monotonic: u64) -> SystemTime {
        let distance = Duration::from_nanos(monotonic.abs_diff(self.monotonic));
        if monotonic < self.monotonic { self.wall - distance } else { self.wall + distance }
    }
}
