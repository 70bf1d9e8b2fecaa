//! Records in the ring buffer, and the values of maps that the agent reads.
//!
//! A record starts with its [`RecordKind`] as a `u32`. Strings follow the struct, each ending
//! in a NUL. Times are `CLOCK_MONOTONIC` nanoseconds.

use bytemuck::{Pod, Zeroable};

/// The most that a record and its strings can take.
pub const RECORD_BYTES: usize = 16 * 1024;
pub const CGROUP_PATH_BYTES: usize = 1024;
/// How far up a chain of propagation masters is followed.
pub const MASTERS: usize = 8;
pub const PHASES: usize = 4;

/// Where a call spends its time. Phases do not overlap: the outermost one gets the time.
#[derive(
    Clone, Copy, Debug, Eq, PartialEq, strum::EnumString, strum::FromRepr, strum::IntoStaticStr,
)]
#[strum(serialize_all = "snake_case")]
pub enum Phase {
    LockWait,
    FsSetup,
    RcuWait,
    Teardown,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq, strum::FromRepr)]
#[repr(u32)]
pub enum RecordKind {
    /// A [`CallRecord`].
    Call = 1,
    /// A [`ReturnRecord`].
    Return,
    /// A [`MountRecord`]: the mount joined the home namespace, or moved in it.
    Attached,
    /// A [`MountRecord`] with only the cause and the identity filled in.
    Detached,
    /// A [`MountRecord`] that reports no change, only how the mount looked.
    Described,
    /// A [`MountRecord`]: a mount that is already in the namespace moved, or changed its propagation.
    Changed,
    /// A [`MountRecord`]: the mount has a new parent, whose own move may be yet to be reported.
    Reparented,
    /// A [`MountRecord`] with only `group`: that peer group lost its last member.
    GroupEnded,
    /// A [`MountRecord`] with only `dev`: that superblock was reconfigured.
    Reconfigured,
    /// A [`MountRecord`] with only `address`: that dentry was renamed or deleted.
    DentryChanged,
    /// A [`MountRecord`] with only the cause: the home namespace has a new root.
    Pivoted,
    /// A [`HelperRecord`](crate::HelperRecord).
    HelperExited,
    /// A [`WaitRecord`](crate::WaitRecord).
    HelperReaped,
    /// A [`WaitRecord`](crate::WaitRecord).
    HelperMissed,
    /// A [`TimeoutRecord`](crate::TimeoutRecord).
    NfsTimeout,
}

/// Indexes of the `COUNTERS` map.
#[derive(Clone, Copy)]
#[repr(u32)]
pub enum Counter {
    LostCalls,
    LostChanges,
    /// Of helpers and NFS timeouts.
    LostOthers,
    /// The agent wants a signal once this many bytes wait in the ring. It asks anew each time.
    WakeAt,
}

#[derive(Clone, Copy, Debug, Default, Eq, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Task {
    /// Zero if the agent's pid namespace does not contain the task.
    pub pid: u32,
    pub tid: u32,
    pub uid: u32,
    /// The thread's id in the initial pid namespace.
    pub global_tid: u32,
    /// A key of the `CGROUP_PATHS` map, or zero.
    pub cgroup: u64,
    pub comm: [u8; 16],
    /// Non-zero if it is in the `FOLLOWED` map.
    pub followed: u64,
}

/// A process that reads a list of mounts in procfs, keyed by its global pid.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Reader {
    pub task: Task,
    /// How often it has read one from the start.
    pub reads: u64,
}

/// A cgroup's path: its components from the leaf up, then an empty one.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct CgroupPath(pub [u8; CGROUP_PATH_BYTES]);

/// A call that has begun, keyed by its thread's global id.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct InFlight {
    pub started: u64,
    pub arguments: [u64; 5],
    pub task: Task,
    pub syscall: u32,
    pub mount_ns: u32,
    /// Non-zero once the syscall has exited and only its teardown is left.
    pub exited: u64,
    /// The `task_struct`, and its user time at `exited`.
    pub thread: u64,
    pub user_time: u64,
    pub phases: [u64; PHASES],
    /// The current [`Phase`], if `phase_depth` is not zero.
    pub phase: u32,
    pub phase_depth: u32,
    pub phase_started: u64,
    /// The task work after the teardown that is running.
    pub next_work: u64,
    /// The start of the target path. Empty if its page was not in memory.
    pub target: [u8; 256],
}

pub mod call_bits {
    /// One bit for each string that the call has and that could be read, in their order.
    pub const SOURCE: u32 = 1;
    pub const TARGET: u32 = 1 << 1;
    pub const FSTYPE: u32 = 1 << 2;
    pub const OPTIONS: u32 = 1 << 3;
    /// The value of an `fsconfig` call, whose key is in `OPTIONS`.
    pub const VALUE: u32 = 1 << 4;
    /// Teardown is still to run: a `Return` record follows.
    pub const DEFERRED: u32 = 1 << 8;
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct CallRecord {
    pub kind: u32,
    pub syscall: u32,
    pub started: u64,
    pub exited: u64,
    pub result: i64,
    pub arguments: [u64; 5],
    /// The caller's `struct mount_attr`: set, clear and propagation.
    pub attributes: [u64; 3],
    pub phases: [u64; PHASES],
    pub task: Task,
    pub mount_ns: u32,
    pub bits: u32,
    /// The mount at whose root the walk to the target began; zero if it began elsewhere.
    pub anchor: u32,
    /// The device of the superblock that `fsconfig` worked on, or zero.
    pub dev: u32,
    /// How many mounts the caller's namespace has after the call, or zero.
    pub mounts: u64,
}

/// The caller is back from a deferred teardown.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct ReturnRecord {
    pub kind: u32,
    pub global_tid: u32,
    pub started: u64,
    pub returned: u64,
    pub phases: [u64; PHASES],
}

pub mod mount_bits {
    pub const UNBINDABLE: u32 = 1;
    pub const IDMAPPED: u32 = 1 << 1;
    pub const ROOT_DELETED: u32 = 1 << 2;
    /// The filesystem prints the mount's root itself.
    pub const OWN_ROOT: u32 = 1 << 3;
    /// The filesystem prints the mount's source itself.
    pub const OWN_SOURCE: u32 = 1 << 4;
    /// The strings are all there.
    pub const COMPLETE: u32 = 1 << 5;
}

/// The state of a mount.
///
/// Its strings are the type, the subtype and the source. Two chains follow: from the mount's
/// root up to its filesystem's, and from its mount point up to its parent's root. A link of a
/// chain is a dentry's address and its name; a zero address ends the chain.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct MountRecord {
    pub kind: u32,
    pub bits: u32,
    pub time: u64,
    /// When the traced call that caused this began, or zero.
    pub call_started: u64,
    pub task: Task,
    /// The `struct mount`.
    pub address: u64,
    /// Zero before Linux 6.8.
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
