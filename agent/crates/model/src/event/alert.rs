//! The `alert` and `alert.cleared` events. An alert says that something is wrong, and it stays open
//! until it is cleared.
//!
//! The doc comments on the types and fields here are published in the JSON Schema of the events.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{CallError, CurrentPhase, Health, Helper, Named, Pod, Process, Syscall, Text};

#[derive(
    Clone,
    Copy,
    Debug,
    Eq,
    Hash,
    Ord,
    PartialEq,
    PartialOrd,
    Serialize,
    Deserialize,
    JsonSchema,
    strum::Display,
    strum::EnumString,
    strum::IntoStaticStr,
    strum::VariantArray,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum AlertKind {
    CallStuck,
    NfsUnresponsive,
    FuseUnresponsive,
    ChildStolen,
    RetryStorm,
    MountPileup,
    FilesystemFailed,
    FilesystemStalled,
    FuseDisconnected,
    SmbUnresponsive,
    MountLeak,
    WritesUnflushed,
}

crate::wire_name_from_strum!(AlertKind);

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Alert {
    /// The same when it is raised and when it is cleared.
    pub id: String,
    pub kind: AlertKind,
    #[serde(flatten)]
    pub facts: Facts,
}

impl Alert {
    /// The health of the filesystems that this is about, unless it is about something else.
    pub fn health(&self) -> Option<Health> {
        use AlertKind::{FuseUnresponsive, NfsUnresponsive, SmbUnresponsive};
        match self.kind {
            NfsUnresponsive | FuseUnresponsive | SmbUnresponsive => Some(Health::Unresponsive),
            _ => self.facts.health,
        }
    }
}

/// Each kind of alert has some of these.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Facts {
    pub syscall: Option<Syscall>,
    pub target: Option<Text>,
    /// Where a stuck call is: the name of a phase, or `syscall`.
    pub phase: Option<Named<CurrentPhase>>,
    /// For how long there has been no answer.
    pub age_ns: Option<u64>,
    pub server: Option<String>,
    pub port: Option<u16>,
    /// The mounts that are affected, in the home namespace.
    pub targets: Option<Vec<Text>>,
    /// The pods that those, or the target, belong to.
    pub pods: Option<Vec<Pod>>,
    pub waiters: Option<Vec<Process>>,
    /// How many requests wait.
    pub waiting: Option<u32>,
    pub helper: Option<Helper>,
    pub cause: Option<TheftCause>,
    pub error: Option<CallError>,
    pub count: Option<u64>,
    pub interval_ns: Option<u64>,
    /// The value of fs.mount-max, when a namespace nears it.
    pub limit: Option<u64>,
    pub mnt_ns: Option<u32>,
    pub health: Option<Health>,
    /// The path of the filesystem's block device.
    pub device: Option<String>,
    /// Why the filesystem has failed, in the words of the kernel's log.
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
