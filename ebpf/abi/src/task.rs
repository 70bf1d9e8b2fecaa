//! How every kind of probe describes a thread.

use bytemuck::{Pod, Zeroable};

pub const CGROUP_PATH_BYTES: usize = 1024;

/// Identifies a thread, such as the one that made a call.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Task {
    /// The process's id in the agent's pid namespace, or zero if it is not visible there.
    pub pid: u32,
    pub tid: u32,
    pub uid: u32,
    /// The thread's id in the initial pid namespace.
    pub global_tid: u32,
    /// A key of the `CGROUP_PATHS` map, or zero.
    pub cgroup: u64,
    pub comm: [u8; 16],
    /// Non-zero if the process is in the `DESCENDANTS` map, which holds the agent and its descendants.
    pub is_descendant: u32,
    /// The parent's pid in the agent's pid namespace, or zero if it is not visible there.
    pub parent_pid: u32,
    pub parent_comm: [u8; 16],
}

/// A cgroup's path, as NUL-terminated components from the leaf up. An empty component ends it.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct CgroupPath(pub [u8; CGROUP_PATH_BYTES]);
