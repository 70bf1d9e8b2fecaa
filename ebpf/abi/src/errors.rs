//! How the probes count the file calls that fail with a storage error.

use bytemuck::{Pod, Zeroable};

use crate::Task;

/// How many bytes of a path that a caller has written are kept.
pub const ERROR_PATH_BYTES: usize = 512;
/// The value of [`ErrorKey::syscall`] for a writeback that has failed.
pub const WRITEBACK: u32 = u32::MAX;

/// Indexes of the `ERROR_STATE` array.
pub mod error_state {
    /// Non-zero if anything has been counted since the agent has cleared it.
    pub const HAS_NEWS: u32 = 0;
    /// How many errors there was no room to count.
    pub const LOST: u32 = 1;
    /// From here on, each slot has the bytes that some users' records have taken since the agent has cleared it.
    pub const FIRST_SHARE: u32 = 2;
    pub const SHARES: u32 = 32;
    pub const SLOTS: u32 = FIRST_SHARE + SHARES;
}

/// The errors that have one count in the `ERROR_COUNTS` map.
#[derive(Clone, Copy, Default, Eq, Hash, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct ErrorKey {
    /// The address of the `vfsmount` of the file or of the path's base. For a writeback, the device's number.
    pub mount: u64,
    /// Stands for the file or the path. This and `process` are zero in a flood, which shares one count.
    pub name: u64,
    pub process: u32,
    pub uid: u32,
    pub errno: u32,
    pub syscall: u32,
}

/// Describes the first error with a new key. The path that the caller has written follows it, and is empty if the
/// call names a descriptor. Then come the names from that file, or from the base of a relative path, up to the root.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct ErrorRecord {
    pub key: ErrorKey,
    /// When the error has happened, in nanoseconds on `CLOCK_MONOTONIC`.
    pub time: u64,
    pub task: Task,
    pub mount_ns: u32,
    /// The filesystem and the mount of the file or of the base.
    pub dev: u32,
    pub mount_id: u32,
    /// The id of the mount whose root is the caller's root, or zero.
    pub root_mount_id: u32,
    /// Non-zero if the names reach the caller's root. Those in a detached mount end at that mount's own.
    pub is_below_root: u64,
}
