//! The `alert` and `alert.cleared` events. An alert says that something is wrong, and it stays open
//! until it is cleared.
//!
//! The doc comments on the types and fields here are published in the JSON Schema of the events.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use strum::VariantArray;

use super::{
    CallError, Claim, ContainerMount, CurrentPhase, FindingKind, Health, Helper, Layer, Named, Pod,
    Process, Syscall, Text, named::one_of_names,
};

/// Most alerts have the name of their finding. The others are older than findings, and keep their own.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub enum AlertKind {
    NfsUnresponsive,
    FuseUnresponsive,
    SmbUnresponsive,
    FilesystemFailed,
    FilesystemStalled,
    FuseDisconnected,
    MountPileup,
    MountLeak,
    Of(FindingKind),
}

impl AlertKind {
    pub fn all() -> Vec<Self> {
        let mut all = vec![Self::NfsUnresponsive, Self::FuseUnresponsive, Self::SmbUnresponsive];
        all.extend(FindingKind::VARIANTS.iter().map(|kind| kind.alert()));
        all.dedup();
        all
    }

    pub fn as_str(self) -> &'static str {
        match self {
            Self::NfsUnresponsive => "nfs_unresponsive",
            Self::FuseUnresponsive => "fuse_unresponsive",
            Self::SmbUnresponsive => "smb_unresponsive",
            Self::FilesystemFailed => "filesystem_failed",
            Self::FilesystemStalled => "filesystem_stalled",
            Self::FuseDisconnected => "fuse_disconnected",
            Self::MountPileup => "mount_pileup",
            Self::MountLeak => "mount_leak",
            Self::Of(kind) => kind.into(),
        }
    }
}

one_of_names!(AlertKind);

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Alert {
    /// The same when it is raised and when it is cleared.
    pub id: String,
    pub kind: AlertKind,
    #[serde(flatten)]
    pub facts: Facts,
}

/// Every alert has `finding`, `targets`, `pods`, `claims` and `containers`. Each kind has some of the others.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Facts {
    /// The kind of the finding that the alert is for.
    pub finding: Option<FindingKind>,
    pub syscall: Option<Syscall>,
    pub target: Option<Text>,
    /// Where a stuck call is: the name of a phase, or `syscall`.
    pub phase: Option<Named<CurrentPhase>>,
    /// For how long the fault has lasted.
    pub age_ns: Option<u64>,
    pub server: Option<String>,
    pub port: Option<u16>,
    /// The mounts that are affected, in the home namespace.
    pub targets: Option<Vec<Text>>,
    /// The pods that those, or the containers, belong to.
    pub pods: Option<Vec<Pod>>,
    pub claims: Option<Vec<Claim>>,
    /// The mounts that are affected in other namespaces.
    pub containers: Option<Vec<ContainerMount>>,
    /// Some of the processes that wait for it.
    pub waiters: Option<Vec<Process>>,
    /// How many requests wait.
    pub waiting: Option<u32>,
    pub helper: Option<Helper>,
    /// The lowest layer of its filesystem that is not `ok`. For `child_stolen`, this is how the status was lost.
    pub cause: Option<AlertCause>,
    pub error: Option<CallError>,
    pub count: Option<u64>,
    pub interval_ns: Option<u64>,
    /// How long the requests of a slow filesystem take.
    pub latency_ns: Option<u64>,
    /// The value of fs.mount-max, when a namespace nears it.
    pub limit: Option<u64>,
    pub mnt_ns: Option<u32>,
    pub health: Option<Health>,
    /// The path of the filesystem's block device.
    pub device: Option<String>,
    /// What a mount that keeps failing was to be made from.
    pub source: Option<Text>,
    /// Why the filesystem or the mount has failed, in the words of the kernel's log.
    pub reason: Option<String>,
    /// The path that the leaked mounts have in common, with `*` for each part that varies.
    pub pattern: Option<Text>,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum TheftCause {
    /// Another wait in the same process took the status.
    CompetingWait,
    /// The kernel threw it away, because of `SIG_IGN` or `SA_NOCLDWAIT`.
    SigchldIgnored,
}

#[derive(Clone, Debug, Eq, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(untagged)]
pub enum AlertCause {
    Theft(TheftCause),
    Layer(Box<Layer>),
}

impl Facts {
    /// The lowest broken layer, if one is known.
    pub fn layer(&self) -> Option<&Layer> {
        match self.cause.as_ref()? {
            AlertCause::Layer(layer) => Some(layer),
            AlertCause::Theft(_) => None,
        }
    }
}
