//! The monotonic clock, which eBPF programs stamp their records with, and its relation to the
//! wall clock.

use std::{
    sync::LazyLock,
    time::{Duration, SystemTime},
};

use nix::time::{ClockId, clock_gettime};

use super::procfs::Procfs;

/// How many nanoseconds this process's time namespace adds to the kernel's monotonic clock.
static OFFSET: LazyLock<i64> = LazyLock::new(|| {
    let offsets = Procfs::open().and_then(|it| it.line("self/timens_offsets")).unwrap_or_default();
    let line = offsets.lines().find_map(|line| line.strip_prefix("monotonic")).unwrap_or_default();
    let parts = line.split_whitespace().filter_map(|number| number.parse::<i64>().ok());
    parts.zip([1_000_000_000, 1]).map(|(number, unit)| number.saturating_mul(unit)).sum()
});

/// The kernel's own `CLOCK_MONOTONIC` in nanoseconds, as the probes see it.
pub fn monotonic() -> u64 {
    let ours = clock_gettime(ClockId::CLOCK_MONOTONIC).map_or(Duration::ZERO, Duration::from);
    (ours.as_nanos() as u64).saturating_add_signed(-*OFFSET)
}

/// Converts a time on this process's `CLOCK_BOOTTIME`, which procfs uses, to the clock of [`monotonic`].
pub fn from_boot_time(time: u64) -> u64 {
    let now = clock_gettime(ClockId::CLOCK_BOOTTIME).map_or(Duration::ZERO, Duration::from);
    monotonic().saturating_sub((now.as_nanos() as u64).saturating_sub(time))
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
