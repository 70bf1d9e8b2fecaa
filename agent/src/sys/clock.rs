//! The probes' clock, and its relation to the wall clock.

use nix::time::{ClockId, clock_gettime};

use crate::event::Time;

/// `CLOCK_MONOTONIC` in nanoseconds.
pub fn monotonic() -> u64 {
    clock_gettime(ClockId::CLOCK_MONOTONIC)
        .map_or(0, |time| std::time::Duration::from(time).as_nanos() as u64)
}

/// Both clocks at one moment. Take a new one often, as the wall clock can be set.
#[derive(Clone, Copy)]
pub struct Now {
    pub monotonic: u64,
    pub wall: Time,
}

impl Now {
    pub fn read() -> Self {
        Self { monotonic: monotonic(), wall: Time::now() }
    }

    pub fn wall_time_of(self, monotonic: u64) -> Time {
        Time(self.wall.0.wrapping_add(monotonic.wrapping_sub(self.monotonic) as i64))
    }
}
