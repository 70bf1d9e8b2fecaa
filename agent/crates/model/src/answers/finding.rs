//! A finding, as `doctor`, `why`, `status` and `/v1/findings` give it.

use serde::{Deserialize, Serialize};

use super::symptoms::{BlockedTask, FailingProgram};
use crate::event::{Claim, ContainerMount, FindingKind, FixKind, Layer, Level, Pod, Text, Time};

/// A member that has `serde(default)` is missing from the answers of an older daemon.
#[derive(Clone, Serialize, Deserialize)]
pub struct Finding {
    /// Identifies the fault for as long as it lasts.
    #[serde(default)]
    pub id: String,
    pub kind: FindingKind,
    pub level: Level,
    /// When it began, or else when it was first seen.
    #[serde(default)]
    pub since: Option<Time>,
    /// What is wrong.
    pub message: String,
    /// The lowest layer of its filesystem that is not `ok`.
    #[serde(default)]
    pub cause: Option<Layer>,
    /// What fixes it, in a sentence.
    pub remedy: String,
    /// The steps of that sentence.
    #[serde(default)]
    pub remedies: Vec<RemedyStep>,
    /// What `mountscope fix` can do about it.
    #[serde(default)]
    pub fix: Option<FixOffer>,
    /// The paths in the home namespace that it concerns.
    pub targets: Vec<Text>,
    /// The pods of those paths and of the containers.
    pub pods: Vec<Pod>,
    #[serde(default)]
    pub claims: Vec<Claim>,
    pub containers: Vec<ContainerMount>,
    /// The threads that have waited for it for a second or more, the longest first.
    #[serde(default)]
    pub blocked: Vec<BlockedTask>,
    /// The programs that have had errors from it in the last minute.
    #[serde(default)]
    pub errors: Vec<FailingProgram>,
    /// For `slow`, how long its requests take.
    #[serde(default)]
    pub latency_ns: Option<u64>,
}

impl Finding {
    /// The most targets, the most mounts in containers, and the most threads that one finding lists.
    pub const MAX_LISTED: usize = 1000;
}

#[derive(Clone, Serialize, Deserialize)]
pub struct RemedyStep {
    pub advice: String,
    /// A shell command that does it, for root on the node.
    pub command: Option<String>,
    /// What is lost by it.
    pub loses: Option<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct FixOffer {
    pub action: FixKind,
    pub needs_force: bool,
    /// The command that prints the plan. With `--yes` it carries that out.
    pub command: String,
    /// The number of the filesystem that is to be replaced or ended.
    pub dev: Option<String>,
}

/// The answer of `/v1/findings`.
#[derive(Serialize, Deserialize)]
pub struct Findings {
    pub findings: Vec<Finding>,
}
