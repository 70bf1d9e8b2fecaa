//! The types that the eBPF probes and the agent share: the settings that the agent passes in, and
//! the records that the probes send back.
//!
//! Both sides read these structs as raw bytes. So each is `repr(C)` and derives `Pod`, which
//! refuses implicit padding.

#![no_std]

mod children;
mod fields;
mod nfs;
mod records;
mod settings;
mod syscall;

pub use children::{HELPER_PATH_BYTES, HelperRecord, RunningHelper, WaitRecord};
pub use fields::{ABSENT, Family, Field, Offsets};
pub use nfs::{
    LATENCY_BUCKETS, Latency, LatencyKey, Rpc, Server, ServerState, Stage, TimeoutRecord,
};
pub use records::{
    BaseRecord, CGROUP_PATH_BYTES, CallRecord, CgroupPath, Counter, InFlight, Lookup, MASTERS,
    MountRecord, PHASES, Phase, RECORD_BYTES, Reader, RecordKind, ReturnRecord, Shed, ShedKey,
    Task, Timed, TimedWork, call_bits, mount_bits,
};
pub use settings::{FUNCTION_ARGUMENTS, SYSCALL_NUMBERS, Settings, WORDS_AT_ONCE, WatchedSyscalls};
pub use syscall::Syscall;
