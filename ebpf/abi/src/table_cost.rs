//! The maps in which the probes time the work that grows with the size of a mount table.

use bytemuck::{Pod, Zeroable};

use crate::Task;

/// What a process has spent on the size of a mount table, keyed by its global pid.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Reader {
    pub task: Task,
    /// How many times the process has begun to read a list of mounts in procfs from its start.
    pub reads: u64,
    pub read_ns: u64,
    /// When its latest read of such a list returned.
    pub last_read: u64,
    /// How many mount namespaces it has copied or destroyed.
    pub copies: u64,
    pub copy_ns: u64,
}

/// Work that is being timed for a [`Reader`], keyed by its thread's global id.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Timed {
    pub task: Task,
    pub started: u64,
    /// The address and the inode of the thread's mount namespace when the work began.
    pub mount_ns: u64,
    pub inode: u32,
    /// A [`TimedWork`].
    pub work: u32,
}

#[derive(Clone, Copy)]
#[repr(u32)]
pub enum TimedWork {
    Read,
    Copy,
    Exit,
}
