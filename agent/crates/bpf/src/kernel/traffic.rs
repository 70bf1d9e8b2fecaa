//! What a filesystem's requests have added up to.

use std::time::Duration;

use super::{
    layout::Layouts,
    reading::{Address, Reading},
    writes,
};

/// No version of NFS has more procedures than this.
const MAX_PROCEDURES: u32 = 128;

/// Sums that only grow, or the difference between two of them.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub struct Counts {
    /// The requests of any kind that the device or the server is known to have answered.
    pub completed: u64,
    /// The requests that are timed, and the time that they have taken together.
    pub operations: u64,
    pub time: Duration,
    pub bytes: u64,
}

impl Counts {
    /// Counters start again when a device is made anew, and that counts as nothing.
    pub fn since(self, earlier: Self) -> Self {
        if self.operations < earlier.operations || self.time < earlier.time {
            return Self::default();
        }
        Self {
            completed: self.completed.saturating_sub(earlier.completed),
            operations: self.operations - earlier.operations,
            time: self.time - earlier.time,
            bytes: self.bytes.saturating_sub(earlier.bytes),
        }
    }

    /// The mean time of an operation.
    pub fn latency(self) -> Option<Duration> {
        (self.operations > 0).then(|| self.time.div_f64(self.operations as f64))
    }
}

impl std::ops::Add for Counts {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            completed: self.completed.saturating_add(other.completed),
            operations: self.operations.saturating_add(other.operations),
            time: self.time.saturating_add(other.time),
            bytes: self.bytes.saturating_add(other.bytes),
        }
    }
}

impl std::iter::Sum for Counts {
    fn sum<All: Iterator<Item = Self>>(all: All) -> Self {
        all.fold(Self::default(), |sum, counts| sum + counts)
    }
}

/// The kernel also counts a request that has timed out or was killed, so none of these is known to be completed.
pub fn of_nfs(
    superblock: Address,
    before: Option<Counts>,
    layouts: &Layouts,
    reading: &mut Reading<'_>,
) -> Option<Counts> {
    if reading.long(superblock.plus(layouts.core.super_magic)) != writes::NFS {
        return None;
    }
    let nfs = layouts.nfs.get()?;
    let client = writes::rpc_client(superblock, layouts, reading)?;
    let first = reading.pointer(client.plus(nfs.metrics));
    let count = reading.int(client.plus(nfs.procedures)).min(MAX_PROCEDURES);
    let procedures: Vec<Address> =
        (0..count).map(|index| first.plus(u64::from(index) * nfs.metrics_size)).collect();
    let mut sum =
        |member| reading.each(&procedures, member).into_iter().fold(0, u64::saturating_add);
    let operations = sum(nfs.operations);
    before.filter(|before| before.operations == operations).or_else(|| {
        let bytes = sum(nfs.bytes_sent).saturating_add(sum(nfs.bytes_received));
        Some(Counts { completed: 0, operations, time: Duration::from_nanos(sum(nfs.time)), bytes })
    })
}
