//! The record of a mount, which the probes of `hooks` and of `sightings` both send.

use bytemuck::{Pod, Zeroable};

use crate::Task;

/// How far up a chain of propagation masters is followed.
pub const MASTERS: usize = 8;

/// The bits of [`MountRecord::bits`].
pub mod mount_bits {
    pub const UNBINDABLE: u32 = 1;
    pub const IDMAPPED: u32 = 1 << 1;
    pub const ROOT_DELETED: u32 = 1 << 2;
    /// The filesystem has its own `show_path`, so mountinfo may show another root than this record.
    pub const OWN_ROOT: u32 = 1 << 3;
    /// The filesystem has its own `show_devname`, so mountinfo may show another source than this
    /// record.
    pub const OWN_SOURCE: u32 = 1 << 4;
    /// All of the strings and both chains fitted into the record.
    pub const COMPLETE: u32 = 1 << 5;
}

/// The state of a mount, or a change to it. Its *cause* is `task` and `call_started`.
///
/// Its strings are the type, the subtype and the source. Two paths follow, each as a *chain* of
/// dentries. The first leads from the mount's root up to the root of its filesystem, and the second
/// from its mount point up to the root of its parent. Each link of a chain is a dentry's address
/// and its name, and a zero address ends the chain.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct MountRecord {
    pub kind: u32,
    pub bits: u32,
    pub time: u64,
    /// When the traced call that caused this began, or zero.
    pub call_started: u64,
    pub task: Task,
    /// The kernel address of the `struct mount`.
    pub address: u64,
    /// The mount's 64-bit id, which is never reused. It is zero before Linux 6.8, which has none.
    pub unique_id: u64,
    pub parent_address: u64,
    pub parent_unique_id: u64,
    pub id: u32,
    pub parent: u32,
    pub dev: u32,
    pub flags: u32,
    pub super_flags: u32,
    pub group: u32,
    /// The peer groups of its master, that one's master, and so on; zero ends the list.
    pub masters: [u32; MASTERS],
}
