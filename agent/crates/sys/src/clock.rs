//! The monotonic clock, which eBPF programs stamp their records with, and its relation to the
//! wall clock.

use std::{
    sync::LazyLock,
    time::{Duration, SystemTime},
};

pub use mountscope_abi::Monotonic;
use mountscope_abi::nanoseconds;
use nix::time::{ClockId, clock_gettime};

use super::procfs::Procfs;

/// How many nanoseconds this process's time namespace adds to the kernel's monotonic clock.
static OFFSET: LazyLock<i64> = LazyLock::new(|| {
    let offsets =
        Procfs::open().and_then(|procfs| procfs.line("self/timens_offsets")).unwrap_or_default();
    let line = offsets.lines().find_map(|line| line.strip_prefix("monotonic")).unwrap_or_default();
    let parts = line.split_whitespace().filter_map(|number| number.parse::<i64>().ok());
    parts.zip([1_000_000_000, 1]).map(|(number, unit)| number.saturating_mul(unit)).sum()
});

/// The kernel's own `CLOCK_MONOTONIC`, as the probes see it.
pub fn monotonic() -> Monotonic {
    let ours = clock_gettime(ClockId::CLOCK_MONOTONIC).map_or(Duration::ZERO, Duration::from);
    Monotonic::from_nanos(nanoseconds(ours).saturating_add_signed(-*OFFSET))
}

/// Converts a time on this process's `CLOCK_BOOTTIME`, which procfs uses, to the clock of [`monotonic`].
pub fn from_boot_time(since_boot: Duration) -> Monotonic {
    let now = clock_gettime(ClockId::CLOCK_BOOTTIME).map_or(Duration::ZERO, Duration::from);
    monotonic() - now.saturating_sub(since_boot)
}

/// A reading of both clocks at one moment, for converting monotonic times to wall-clock times.
/// Take a new one often, because the wall clock can be set.
#[derive(Clone, Copy)]
pub struct Now {
    pub monotonic: Monotonic,
    pub wall: SystemTime,
}

impl Now {
    pub fn read() -> Self {
        Self { monotonic: monotonic(), wall: SystemTime::now() }
    }

    /// What the wall clock shows when the monotonic clock shows `monotonic`.
    pub fn wall_time_of(self, monotonic: Monotonic) -> SystemTime {
        if monotonic < self.monotonic {
            self.wall - (self.monotonic - monotonic)
        } else {
            self.wall + (monotonic - self.monotonic)
        }
    }
}
