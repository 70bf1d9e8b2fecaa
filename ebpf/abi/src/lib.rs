//! What the probes and the agent share: settings going in, records coming out.
//!
//! Every type is `repr(C)` and derives `Pod`, which refuses implicit padding.

#![no_std]

mod fields;
mod records;
mod settings;

pub use fields::{ABSENT, Family, Field, Offsets};
pub use records::{
    CGROUP_PATH_BYTES, CallRecord, CgroupPath, Counter, InFlight, MASTERS, MountRecord, PHASES,
    Phase, RECORD_BYTES, RecordKind, ReturnRecord, Task, call_bits, mount_bits,
};
pub use settings::{SYSCALL_NUMBERS, Settings, Syscall};
