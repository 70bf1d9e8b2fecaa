//! What all records in the ring buffer have in common, and the counters that go with the ring.
//!
//! A record starts with its [`RecordKind`] as a `u32`. Strings follow the struct, each ending in a NUL.

/// The most bytes that a record and its strings can take.
pub const RECORD_BYTES: usize = 16 * 1024;

#[derive(Clone, Copy, Debug, Eq, PartialEq, strum::FromRepr)]
#[repr(u32)]
pub enum RecordKind {
    /// A `CallRecord`.
    Call = 1,
    /// A `ReturnRecord`.
    Return,
    /// A `MountRecord`: the mount joined the home namespace, or moved in it.
    Attached,
    /// A `MountRecord`: the mount left the home namespace. Only its cause and either `address` or
    /// `unique_id` are filled in.
    Detached,
    /// A `MountRecord` that reports no change, only how the mount looked.
    Described,
    /// A `MountRecord`: a mount that is already in the namespace moved, or changed its
    /// propagation.
    Changed,
    /// A `MountRecord`: the mount has a new parent. If that parent has moved too, its record may
    /// come later.
    Reparented,
    /// A `MountRecord` with only `group`: that peer group lost its last member.
    GroupEnded,
    /// A `MountRecord` with only `dev`: that superblock was reconfigured.
    Reconfigured,
    /// A `MountRecord` with only `address`: that dentry was renamed or deleted.
    DentryChanged,
    /// A `MountRecord` with only the cause: the home namespace has a new root.
    Pivoted,
    /// A `HelperRecord`.
    HelperExited,
    /// A `WaitRecord`.
    HelperReaped,
    /// A `WaitRecord`.
    HelperMissed,
    /// A `TimeoutRecord`.
    NfsTimeout,
    /// A `BaseRecord`.
    Base,
    /// A `MountRecord` with only the cause: a hook gave up before it had reported all of a tree.
    TreeTooLarge,
    /// A `ToolRecord`.
    ToolExited,
}

/// A batch of records is large enough to wake the agent once it fills one part in this many of the ring. The rest of
/// the ring is a reserve for an agent that has to wait for a CPU.
pub const BATCHES_IN_RING: u64 = 16;

/// Indexes of the `COUNTERS` map.
#[derive(Clone, Copy, strum::EnumCount)]
#[repr(u32)]
pub enum Counter {
    LostCalls,
    LostChanges,
    /// Lost reports that have no bearing on the table, such as of helpers and NFS timeouts.
    LostOthers,
    /// This is not a count. The agent stores a number of bytes here, and the probes wake it once
    /// that many are waiting in the ring. They wake it only once, until it stores a number again.
    WakeAt,
    /// Calls that were added to the `DROPPED_CALLS` map instead of being sent.
    Dropped,
    /// Records of changes about which the agent must ask the kernel before they are undone.
    Urgent,
    /// This is not a count. While the agent has it non-zero, an urgent record wakes the agent.
    WakeIfUrgent,
    /// This is not a count. While the agent has it non-zero, routine work wakes the agent as any other does.
    WakeForRoutine,
}

/// The size of the `COUNTERS` map.
pub const COUNTER_SLOTS: u32 = <Counter as strum::EnumCount>::COUNT as u32;
