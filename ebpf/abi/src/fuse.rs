//! How the probes count the requests that each FUSE server completes, and describe the servers.

use bytemuck::{Pod, Zeroable};

use crate::Task;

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

/// Indexes of the `FUSE_SERVER_STATE` array.
#[derive(Clone, Copy, strum::EnumCount)]
#[repr(u32)]
pub enum FuseServerState {
    /// Non-zero if a server has exited since the agent has cleared it.
    HasNews,
    /// Non-zero once the agent has filled in the offsets below.
    HasOffsets,
    /// These lead from the private data of an open /dev/fuse to the device number of its connection. The second is
    /// `u64::MAX` on a kernel where the first leads to the connection itself.
    DeviceOwner,
    OwnerConnection,
    ConnectionDev,
}

pub const FUSE_SERVER_STATE_SLOTS: u32 = <FuseServerState as strum::EnumCount>::COUNT as u32;

/// A process that has /dev/fuse open for a connection. The iterator over files writes these. With the rest filled
/// in, it is the value of the `FUSE_EXITS` map, whose key is a global pid.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct FuseServer {
    /// Its first thread.
    pub task: Task,
    /// This is zero in the exit of a process that the agent had asked about.
    pub dev: u32,
    /// As `wait4` would return it.
    pub status: u32,
    pub is_oom_victim: u64,
}
