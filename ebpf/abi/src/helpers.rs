//! Records about mount helpers, and about the waits by which their parents collect them.
//!
//! A *helper* is a program such as `mount`, `umount.nfs` or `fusermount`.

use bytemuck::{Pod, Zeroable};

use crate::Task;

pub const HELPER_PATH_BYTES: usize = 128;

/// What the probes remember about a helper from its exec until its exit.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct RunningHelper {
    pub started: u64,
    pub comm: [u8; 16],
    /// The path that was executed, cut short if it does not fit.
    pub path: [u8; HELPER_PATH_BYTES],
}

/// A helper has exited.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct HelperRecord {
    pub kind: u32,
    /// The exit status, encoded as `wait4` would return it.
    pub status: u32,
    pub exited: u64,
    /// Identifies the helper, to match its exit with a wait. The upper half is the parent's global
    /// pid, and the lower half is the helper's pid as the parent sees it.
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
    /// Non-zero if the wait asked for one particular child, and not for any child or for a process
    /// group.
    pub by_name: u32,
    pub child: u64,
    pub task: Task,
}
