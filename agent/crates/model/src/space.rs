//! How much room a filesystem has, in the terms of `statfs`.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, Eq, PartialEq, Serialize, Deserialize)]
pub struct Space {
    pub block_bytes: u64,
    /// Whether it was all zeros, as when the kernel answers in the place of a FUSE server.
    pub is_blank: bool,
    pub bytes: Usage,
    pub inodes: Usage,
}

/// A total of zero means that there is no limit.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq, Serialize, Deserialize)]
pub struct Usage {
    pub total: u64,
    pub used: u64,
    /// What a plain user can still take. Some of the rest may be reserved for root.
    pub available: u64,
}

impl Usage {
    /// The counts are in units of this many bytes.
    pub fn of(unit: u64, total: u64, free: u64, available: u64) -> Self {
        Self {
            total: total.saturating_mul(unit),
            used: total.saturating_sub(free).saturating_mul(unit),
            available: available.saturating_mul(unit),
        }
    }
}
