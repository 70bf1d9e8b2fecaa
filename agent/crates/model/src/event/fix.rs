//! What `mountscope fix` and `run --auto-fix` plan and do.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Claim, ContainerMount, FindingKind, Pod, Text};

/// One repair, as it is planned or as it has ended.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct FixAction {
    pub action: FixKind,
    /// The kind of finding that it is for.
    pub finding: FindingKind,
    /// The mounts of the home namespace that it changes. For a rebind, this is the path that the container was given,
    /// which is itself changed only if it is kubelet's bind for a subPath.
    pub targets: Vec<Text>,
    /// The mounts in other namespaces that it changes.
    pub containers: Vec<ContainerMount>,
    /// Everyone who is hit by it.
    pub pods: Vec<Pod>,
    pub claims: Vec<Claim>,
    /// What is lost by it, in words.
    pub loses: Option<String>,
    /// Whether it is carried out only with `--force`, and a path, a pod or a claim that names it.
    pub needs_force: bool,
    pub result: FixResult,
    /// What it is to do or has done, or why not.
    pub message: String,
    /// After a rebind, the processes that still have a file or their working directory on the dead mount.
    pub holders: Vec<DeadFile>,
}

#[derive(
    Clone, Copy, Debug, Eq, Hash, PartialEq, Serialize, Deserialize, JsonSchema, strum::Display,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum FixKind {
    /// Gives a running container the host's healthy mount of the same volume, in place of its dead one.
    Rebind,
    /// Unmounts what a pod that has gone left behind.
    Unmount,
    /// Ends a hung FUSE connection, which frees its waiting processes.
    Abort,
    /// Shuts an NFS mount down, which frees its waiting processes and drops its unflushed writes.
    Shutdown,
}

#[derive(
    Clone, Copy, Debug, Eq, Hash, PartialEq, Serialize, Deserialize, JsonSchema, strum::Display,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum FixResult {
    Planned,
    /// It was carried out, and its result was checked.
    Done,
    /// It was tried, and has not worked.
    Failed,
    /// It would not be safe, or lacks `--force`. Nothing was changed.
    Refused,
}

#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd, Serialize, Deserialize, JsonSchema)]
pub struct DeadFile {
    pub pid: u32,
    /// The name of that process.
    pub name: Option<Text>,
    pub path: Text,
}
