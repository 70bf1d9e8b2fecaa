//! What a look at a filesystem has found, and how to say that to an operator.

use std::time::Duration;

use mountscope_bpf::kernel::SuperblockState;
use mountscope_model::{
    event::{Health, Text},
    table::Dev,
    units,
};

/// These are in the order of their gravity, the gravest first.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Fault {
    DeviceGone,
    ShutDown,
    ReadOnly,
    /// The device mapper has suspended the device with this name.
    Suspended(String),
    /// Requests wait for the device, and it has finished none for `--stuck-after`.
    NoProgress,
    Frozen,
    Disconnected,
}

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

#[derive(Clone, Debug, Default)]
pub struct Condition {
    /// The filesystem that this is about. For an overlay with a sick layer, it is that layer's.
    pub dev: Dev,
    /// The path of its block device.
    pub device: Option<String>,
    pub fault: Option<Fault>,
    /// For a stall, how long something has been seen to wait.
    pub waited: Option<Duration>,
    /// For a failure, what the kernel has logged.
    pub cause: Option<String>,
    pub unknown_reason: Option<UnknownReason>,
    pub superblock_state: Option<SuperblockState>,
}

impl Fault {
    pub fn health(&self) -> Health {
        match self {
            Self::DeviceGone | Self::ShutDown => Health::Failed,
            Self::ReadOnly => Health::ReadOnly,
            Self::Suspended(_) | Self::NoProgress | Self::Frozen => Health::Stalled,
            Self::Disconnected => Health::Disconnected,
        }
    }

    /// Whether the filesystem stays like this until it is mounted afresh.
    pub fn is_failure(&self) -> bool {
        matches!(self.health(), Health::Failed | Health::ReadOnly)
    }
}

impl Condition {
    /// Says what is wrong, in a clause about "it". This is empty if nothing is.
    pub fn problem(&self) -> String {
        let device = self.device.as_deref().unwrap_or("a device");
        let problem = match &self.fault {
            None => return String::new(),
            Some(Fault::DeviceGone) => format!("its device {device} has gone"),
            Some(Fault::ShutDown) => format!("the filesystem on {device} has shut down"),
            Some(Fault::ReadOnly) => {
                format!("the kernel has made the filesystem on {device} read-only after an error")
            }
            Some(Fault::Suspended(_)) => format!("its device {device} is suspended"),
            Some(Fault::NoProgress) => {
                let time = units::elapsed(self.waited.unwrap_or_default());
                format!("its device {device} has finished nothing for {time} while requests wait")
            }
            Some(Fault::Frozen) => {
                format!("the filesystem on {device} is frozen, so writers hang")
            }
            Some(Fault::Disconnected) => "its server has exited".to_owned(),
        };
        match &self.cause {
            Some(cause) => format!("{problem} (the kernel logged \"{cause}\")"),
            None => problem,
        }
    }

    /// Says what fixes it. `target` is a path on which the filesystem is mounted.
    pub fn remedy(&self, target: &Text) -> String {
        let device = self.device.as_deref().unwrap_or("its device");
        match &self.fault {
            None => String::new(),
            Some(Fault::DeviceGone) => {
                "stop what uses it, unmount it everywhere, attach the disk again and mount it"
                    .to_owned()
            }
            Some(Fault::ShutDown | Fault::ReadOnly) => format!(
                "check {device} and `dmesg`, stop what uses it, unmount it everywhere, repair it with \
                 its type's fsck and mount it again"
            ),
            Some(Fault::Suspended(name)) => format!(
                "unless a resize or a snapshot is under way, run `dmsetup resume {}`",
                Text::from(&**name).for_shell()
            ),
            Some(Fault::NoProgress) => format!("check {device}, the path to it, and `dmesg`"),
            Some(Fault::Frozen) => format!(
                "unless a snapshot is under way, run `fsfreeze --unfreeze {}`",
                target.for_shell()
            ),
            Some(Fault::Disconnected) => {
                "unmount it and mount it again, and then restart the containers that use it"
                    .to_owned()
            }
        }
    }
}
