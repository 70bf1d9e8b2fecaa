//! The records and the maps of the probes that trace mount calls.

use bytemuck::{Pod, Zeroable};

use crate::Task;

pub const PHASES: usize = 4;
/// A container's start is taken to be over this long after its namespace was created.
pub const START_LASTS_NS: u64 = 5_000_000_000;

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

/// A call that has begun, keyed by its thread's global id.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct InFlight {
    pub started: u64,
    /// The address of the caller's saved registers, which hold the number of the syscall that it is in.
    pub registers: u64,
    pub arguments: [u64; 5],
    pub task: Task,
    pub syscall: u32,
    pub mount_ns: u32,
    /// Non-zero if it looks like routine work, so that its records wake nobody.
    pub may_wait: u64,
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
    /// The call looks like routine work, so its records have woken nobody.
    pub const MAY_WAIT: u32 = 1 << 9;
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

/// The key of the `DROPPED_CALLS` map, which counts the calls that the rate limit has dropped.
#[derive(Clone, Copy, Eq, Hash, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct DroppedKey {
    /// Identifies the thread, or the group of processes, that was over its rate limit.
    pub caller: u64,
    pub syscall: u32,
    /// The calls' errno, or zero if they succeeded.
    pub errno: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Dropped {
    /// The thread that made the first of these calls.
    pub task: Task,
    pub count: u64,
    pub total_ns: u64,
}
