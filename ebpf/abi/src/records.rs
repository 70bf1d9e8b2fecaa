//! Records in the ring buffer, and the values of maps that the agent reads.
//!
//! A record starts with its [`RecordKind`] as a `u32`. Strings follow the struct, each ending in a
//! NUL. Times are `CLOCK_MONOTONIC` nanoseconds. A *global* pid or thread id is the one in the
//! initial pid namespace. The *home* namespace is the mount namespace whose table the agent keeps.

use bytemuck::{Pod, Zeroable};

/// The most bytes that a record and its strings can take.
pub const RECORD_BYTES: usize = 16 * 1024;
pub const CGROUP_PATH_BYTES: usize = 1024;
/// How far up a chain of propagation masters is followed.
pub const MASTERS: usize = 8;
pub const PHASES: usize = 4;

/// A part of a call that is timed separately. If one phase begins inside another, the outer one
/// gets all of the time, so no time is counted twice.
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
    /// A [`MountRecord`]: the mount left the home namespace. Only its cause and either `address` or
    /// `unique_id` are filled in.
    Detached,
    /// A [`MountRecord`] that reports no change, only how the mount looked.
    Described,
    /// A [`MountRecord`]: a mount that is already in the namespace moved, or changed its
    /// propagation.
    Changed,
    /// A [`MountRecord`]: the mount has a new parent. If that parent has moved too, its record may
    /// come later.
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
    /// A [`BaseRecord`].
    Base,
    /// A [`MountRecord`] with only the cause: a hook gave up before it had reported all of a tree.
    TreeTooLarge,
}

/// Indexes of the `COUNTERS` map.
#[derive(Clone, Copy)]
#[repr(u32)]
pub enum Counter {
    LostCalls,
    LostChanges,
    /// Lost reports that have no bearing on the table, such as of helpers and NFS timeouts.
    LostOthers,
    /// This is not a count. The agent stores a number of bytes here, and the probes wake it once
    /// that many are waiting in the ring. They wake it only once, until it stores a number again.
    WakeAt,
    /// Calls that were added to the `SHED` map instead of being sent.
    Shed,
    /// Records of changes about which the agent must ask the kernel before they are undone.
    Urgent,
    /// This is not a count. While the agent has it non-zero, an urgent record wakes the agent.
    WakeIfUrgent,
}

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
    /// Non-zero if the process is in the `FOLLOWED` map, which holds the processes of a command
    /// that is being traced.
    pub followed: u32,
    /// The parent's pid in the agent's pid namespace, or zero if it is not visible there.
    pub parent_pid: u32,
    pub parent_comm: [u8; 16],
}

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

/// The key of the `SHED` map, which counts the calls that were left out of a flood.
#[derive(Clone, Copy, Eq, Hash, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct ShedKey {
    /// Identifies the thread, or the group of processes, whose allowance had run out.
    pub caller: u64,
    pub syscall: u32,
    /// The calls' errno, or zero if they succeeded.
    pub errno: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Shed {
    /// The thread that made the first of these calls.
    pub task: Task,
    pub count: u64,
    pub total_ns: u64,
}

/// A cgroup's path, as NUL-terminated components from the leaf up. An empty component ends it.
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
    /// When the syscall exited, if the caller still has a teardown to wait for. Until then it is
    /// zero.
    pub exited: u64,
    /// The address of the caller's `task_struct`. It is set together with `exited`.
    pub thread: u64,
    /// The CPU time that the caller had spent in user space as of `exited`. Once its user time is
    /// higher than this, the teardown must be over.
    pub user_time: u64,
    pub phases: [u64; PHASES],
    /// The current [`Phase`], if `phase_depth` is not zero.
    pub phase: u32,
    pub phase_depth: u32,
    pub phase_started: u64,
    /// The task work that is queued behind the teardown in progress. It may be another teardown.
    pub next_work: u64,
    /// For a bind outside the home namespace: how many mounts the namespace had when the call began,
    /// and the address and the unique id of the newest. Otherwise these are zero.
    pub mounts_before: u64,
    pub newest_before: [u64; 2],
    /// Working space for finding the base of one of the call's paths.
    pub lookup: Lookup,
    /// The target path, cut short if it does not fit. It is empty if the caller's page was not in
    /// memory, because a probe cannot fault a page in.
    pub target: [u8; 256],
}

/// A path whose base is being looked for. The verifier does not track the values in a map, so keeping
/// them here spares it from checking each later step once for every way through the earlier ones.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Lookup {
    /// The path's address in the caller's memory, or zero once it is known to have no base.
    pub path: u64,
    /// The descriptor at which the lookup begins, and how many bytes of the path name it.
    pub descriptor: u64,
    pub named_by: u64,
    /// The number that was last read from the path, and its count of digits.
    pub number: u64,
    pub digits: u64,
}

/// The bits of [`CallRecord::bits`]. Those from `SOURCE` to `BOUND_TYPE` each say that a string follows
/// the record, and the strings come in that order. A bit is clear if the call has no such string,
/// or if it could not be read.
pub mod call_bits {
    /// The path or device that is to be mounted or moved.
    pub const SOURCE: u32 = 1;
    pub const TARGET: u32 = 1 << 1;
    pub const FSTYPE: u32 = 1 << 2;
    pub const OPTIONS: u32 = 1 << 3;
    /// The value of an `fsconfig` call, whose key is in `OPTIONS`.
    pub const VALUE: u32 = 1 << 4;
    /// The type of the filesystem that the call has bound or copied.
    pub const BOUND_TYPE: u32 = 1 << 5;
    /// The caller has yet to tear a mount down, so a [`ReturnRecord`](super::ReturnRecord) will
    /// follow.
    pub const DEFERRED: u32 = 1 << 8;
}

/// A traced syscall has exited.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct CallRecord {
    pub kind: u32,
    pub syscall: u32,
    pub started: u64,
    pub exited: u64,
    pub result: i64,
    pub arguments: [u64; 5],
    /// The `attr_set`, `attr_clr` and `propagation` members of the caller's `struct mount_attr`.
    pub attributes: [u64; 3],
    pub phases: [u64; PHASES],
    pub task: Task,
    pub mount_ns: u32,
    pub bits: u32,
    /// The id of the mount at whose root the lookup of the target path began, or zero if it did not
    /// begin at the root of a mount. The agent uses it to make the target an absolute path.
    pub anchor: u32,
    /// The device of the superblock that `fsconfig` worked on, or zero.
    pub dev: u32,
    /// How many mounts the caller's namespace has after the call, or zero.
    pub mounts: u64,
    /// When the caller's namespace was created, or zero if the probes did not see that.
    pub ns_born: u64,
}

/// The *base* of a path that a call was given: the descriptor or the working directory at which its
/// lookup begins. This is sent when the call begins, and `global_tid` and `started` say which it is.
///
/// Its strings are the type of the base's filesystem, and then the names from the base up to the
/// caller's root.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct BaseRecord {
    pub kind: u32,
    pub global_tid: u32,
    pub started: u64,
    /// Which path this is of: [`call_bits::SOURCE`] or [`call_bits::TARGET`].
    pub path: u32,
    /// How many bytes at the start of that path name the base, as `/proc/self/fd/7` does.
    pub named_by: u32,
    /// The id of the mount whose root is the caller's root, or zero if there is none.
    pub anchor: u64,
}

/// The teardown that followed a syscall's exit is over, so the caller has stopped waiting.
/// `global_tid` and `started` say which call this was.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct ReturnRecord {
    pub kind: u32,
    pub global_tid: u32,
    pub started: u64,
    pub returned: u64,
    pub phases: [u64; PHASES],
}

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
