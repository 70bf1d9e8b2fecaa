//! How the probes count the requests that each FUSE server completes.

use bytemuck::{Pod, Zeroable};

/// Indexes of the `FUSE_STATE` array. The offsets are here since FUSE may be a module that is loaded late.
#[derive(Clone, Copy, strum::EnumCount)]
#[repr(u32)]
pub enum FuseState {
    /// Non-zero if a request has ended since the agent has cleared it.
    HasNews,
    /// These three lead from a request to the device number of its connection.
    RequestOwner,
    OwnerConnection,
    ConnectionDev,
    RequestHeader,
    ReplyHeader,
}

pub const FUSE_STATE_SLOTS: u32 = <FuseState as strum::EnumCount>::COUNT as u32;

/// The value of the `FUSE_COUNTS` map, whose key is a device number.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct FuseCounts {
    /// Requests of every kind.
    pub completed: u64,
    /// Those that work on files or on names, with the time that they have taken and the data that they have moved.
    pub operations: u64,
    pub nanoseconds: u64,
    pub bytes: u64,
}
