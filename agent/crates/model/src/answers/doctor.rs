//! What `doctor` answers.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Claim, Unchecked};
use crate::{
    event::{Container, Health, Level, Pod, Text},
    table::Dev,
};

/// How long `doctor` may take, unless its caller says otherwise.
pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);
/// The most targets, and the most mounts in containers, that one finding lists.
pub const MAX_LISTED: usize = 1000;

#[derive(Default, Serialize, Deserialize)]
pub struct Report {
    /// Whether everything could be checked. If not, `unchecked` says what was left out.
    pub complete: bool,
    pub unchecked: Vec<Unchecked>,
    /// The worst comes first.
    pub findings: Vec<Finding>,
    pub checked: Checked,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Checked {
    /// The mounts in all namespaces together.
    pub mounts: usize,
    pub filesystems: usize,
    pub namespaces: usize,
    /// Whether the namespaces are those of the whole node. From inside a pid namespace they are not.
    pub whole_node: bool,
    /// The root of the kubelet whose pods were checked, if one runs.
    pub kubelet_root: Option<Text>,
}

/// These are in the order of their severity, the most severe first.
#[derive(
    Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd, Serialize, Deserialize, strum::Display,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Kind {
    Failed,
    ReadOnly,
    Stalled,
    Unresponsive,
    Disconnected,
    Stale,
    Full,
    Unbacked,
    CallStuck,
    Replaced,
    SourceDeleted,
    Pileup,
    Leak,
    Orphaned,
}

impl Kind {
    pub fn of(health: Health) -> Option<Self> {
        Some(match health {
            Health::Failed => Self::Failed,
            Health::ReadOnly => Self::ReadOnly,
            Health::Stalled => Self::Stalled,
            Health::Full => Self::Full,
            Health::Disconnected => Self::Disconnected,
            Health::Unresponsive => Self::Unresponsive,
            Health::Stale => Self::Stale,
            Health::Unknown | Health::Ok => return None,
        })
    }
}

#[derive(Serialize, Deserialize)]
pub struct Finding {
    pub kind: Kind,
    pub level: Level,
    /// What is wrong.
    pub message: String,
    /// The command or the step that fixes it.
    pub remedy: String,
    /// The paths in the home namespace that it concerns.
    pub targets: Vec<Text>,
    /// The pods of those paths and of the containers.
    pub pods: Vec<Pod>,
    /// The claims of those paths. Only a daemon with `--kubernetes` knows them.
    #[serde(default)]
    pub claims: Vec<Claim>,
    pub containers: Vec<ContainerMount>,
    /// The filesystem whose health this is about.
    #[serde(skip)]
    pub filesystem: Option<Dev>,
}

impl Finding {
    pub fn new(kind: Kind, message: String, remedy: impl ToString) -> Self {
        let level = if kind <= Kind::Replaced { Level::Error } else { Level::Warn };
        Self {
            kind,
            level,
            message,
            remedy: remedy.to_string(),
            targets: Vec::new(),
            pods: Vec::new(),
            claims: Vec::new(),
            containers: Vec::new(),
            filesystem: None,
        }
    }

    pub fn on(self, targets: Vec<Text>, containers: Vec<ContainerMount>) -> Self {
        Self { targets, containers, ..self }
    }
}

/// A mount in another namespace than the home one, and a process there.
#[serde_with::skip_serializing_none]
#[derive(Clone, Serialize, Deserialize)]
pub struct ContainerMount {
    pub mnt_ns: u32,
    pub pid: u32,
    pub name: Option<Text>,
    pub target: Text,
    pub pod: Option<Pod>,
    pub container: Option<Container>,
}
