//! What `doctor` answers.

use serde::{Deserialize, Serialize};

use crate::{
    answers::Unchecked,
    event::{Container, Health, Level, Pod, Text},
    workload::Claim,
};

/// The most targets, and the most mounts in containers, that one finding lists.
pub const MOST_LISTED: usize = 1000;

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

/// These are in the order of their gravity, the gravest first.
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
    /// The command or the step that mends it.
    pub remedy: String,
    /// The paths in the home namespace that it concerns.
    pub targets: Vec<Text>,
    /// The pods of those paths and of the containers.
    pub pods: Vec<Pod>,
    /// The claims of those paths. Only a daemon with `--kubernetes` knows them.
    #[serde(default)]
    pub claims: Vec<Claim>,
    pub containers: Vec<ContainerMount>,
}

impl Finding {
    pub fn new(kind: Kind, message: String, remedy: impl ToString) -> Self {
        let level = if kind <= Kind::Replaced { Level::Error } else { Level::Warn };
        let (targets, pods, claims, containers) = Default::default();
        Self { kind, level, message, remedy: remedy.to_string(), targets, pods, claims, containers }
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

/// The mounts that one fault concerns.
#[derive(Clone, Default)]
pub struct Sufferers {
    pub targets: Vec<Text>,
    pub containers: Vec<ContainerMount>,
}

impl Sufferers {
    /// Adds a mount on `target`, in a container or else in the home namespace.
    pub fn add(&mut self, target: &Text, container: Option<&ContainerMount>) {
        match container {
            None if self.targets.len() < MOST_LISTED => self.targets.push(target.clone()),
            Some(container) if self.containers.len() < MOST_LISTED => {
                self.containers
                    .push(ContainerMount { target: target.clone(), ..container.clone() });
            }
            _ => {}
        }
    }

    pub fn merge(&mut self, other: Self) {
        other.targets.iter().for_each(|target| self.add(target, None));
        other.containers.iter().for_each(|it| self.add(&it.target, Some(it)));
    }

    /// Names the first of them, for the start of a message.
    pub fn first(&self) -> String {
        match (self.targets.first(), self.containers.first()) {
            (Some(target), _) => target.to_string(),
            (None, Some(it)) => format!("{} in the namespace of process {}", it.target, it.pid),
            (None, None) => "a filesystem".to_owned(),
        }
    }

    pub fn of(self, finding: Finding) -> Finding {
        finding.on(self.targets, self.containers)
    }
}
