//! Records about mount helpers, and the waits for them.

use bytemuck::{Pod, Zeroable};

use crate::Task;

pub const HELPER_PATH_BYTES: usize = 128;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct RunningHelper {
    pub started: u64,
    pub comm: [u8; 16],
    /// The start of the path that was executed.
    pub path: [u8; HELPER_PATH_BYTES],
}

/// A helper has exited.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct HelperRecord {
    pub kind: u32,
    /// As wait4 would give it.
    pub status: u32,
    pub exited: u64,
    /// The parent's global pid, then the helper's pid as the parent sees it.
    pub child: u64,
    /// Non-zero if the parent has asked the kernel to reap its children.
    pub auto_reaped: u32,
    pub mount_ns: u32,
    pub task: Task,
    pub parent: Task,
    pub helper: RunningHelper,
}

/// A wait took a helper's status, or failed with ECHILD when it asked for that helper.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct WaitRecord {
    pub kind: u32,
    /// Non-zero if the wait named this child, not any child or a group.
    pub by_name: u32,
    pub child: u64,
    pub task: Task,
}
