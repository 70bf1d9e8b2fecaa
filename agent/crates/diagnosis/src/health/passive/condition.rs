//! What a passive check of a filesystem has found.

use mountscope_bpf::kernel::SuperblockState;
use mountscope_model::{event::Text, fstype::FsType, table::Dev};
use mountscope_sys::clock::Monotonic;

use crate::health::{Fault, Shortage};

/// Why a filesystem that shows no fault still cannot be called healthy.
#[derive(Clone, Copy, Debug, Eq, PartialEq, thiserror::Error)]
pub enum UnknownReason {
    #[error("requests wait for its device, and it is too early to say whether that is stuck")]
    Waiting,
    #[error(
        "a frozen or failed filesystem shows only to the probes, which need root and a kernel with BTF"
    )]
    NoProbes,
    #[error("it was not found among the kernel's filesystems, so it may just have been unmounted")]
    NotFound,
    #[error("mountscope cannot tell on this kernel whether a filesystem of this type has failed")]
    NotUnderstood,
    #[error("the state of its device cannot be read in /sys")]
    NoSysfs,
}

/// Whether a filesystem can take more, as far as its counters tell.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub enum Room {
    #[default]
    Unknown,
    Enough,
    Lacking(Shortage),
}

#[derive(Clone, Debug, Default)]
pub struct Condition {
    /// The filesystem that this is about. For an overlay with a sick layer, it is that layer's.
    pub dev: Dev,
    pub fs_type: Option<FsType>,
    /// Its block devices, and the path of the first.
    pub disks: Vec<Dev>,
    pub device: Option<String>,
    /// For a failure or for damage, a path that still leads to that device's data once it has been unmounted.
    pub lasting_path: Option<Text>,
    /// The gravest fault that keeps it from working.
    pub fault: Option<Fault>,
    /// Whether it goes on working after it has met damage.
    pub is_damaged: bool,
    pub room: Room,
    /// For a stall, since when something has been seen to wait.
    pub waiting_since: Option<Monotonic>,
    /// For a failure or for damage, what the kernel has logged.
    pub logged: Option<String>,
    /// For FUSE, how many requests wait for its server.
    pub waiting_requests: Option<u32>,
    pub unknown_reason: Option<UnknownReason>,
    pub superblock_state: Option<SuperblockState>,
}
