//! The question that `why` is asked, and its answer.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{
    Finding, Position, Reach, Unchecked,
    holders::{Holder, MountElsewhere},
    set_up::{FailedMount, TimedStep},
    symptoms::BlockedTask,
};
use crate::event::{CallId, Claim, Health, Layer, Mount, Pod, Process, Text, Time, Workload};

/// Long enough to tell a stalled device from a busy one, with the default of `--stuck-after`.
pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Eq, Hash, PartialEq)]
pub struct Question {
    pub path: Text,
    /// The process whose view of the path is wanted, unless it is ours.
    pub pid: Option<u32>,
    /// Whether the filesystem may be asked something.
    pub may_ask: bool,
    pub timeout: Duration,
}

/// A member that has `serde(default)` is missing from the answers of an older daemon.
#[derive(Clone, Serialize, Deserialize)]
pub struct Why {
    pub path: Text,
    /// Where the path leads, once its symlinks are followed.
    #[serde(default)]
    pub resolved: Option<Text>,
    /// This is null if the path could not be looked up safely.
    #[serde(default)]
    pub exists: Option<bool>,
    /// The number of the block device, if the path is one.
    #[serde(default)]
    pub device: Option<String>,
    /// The mount on the path, the one that contains it, or the first one of the device.
    pub mount: Option<Mount>,
    /// All the mounts of the device.
    #[serde(default)]
    pub mounts: Vec<Mount>,
    /// The mounts on the path that others hide.
    #[serde(default)]
    pub covered: Vec<Mount>,
    /// Who made the mount. This is null for a mount that is older than the daemon.
    pub mounted_by: Option<MountedBy>,
    /// The recent changes to the path, oldest first, also if it is no longer mounted.
    #[serde(default)]
    pub history: Vec<Step>,
    /// How far back those are known. This is null if no daemon has been watching.
    #[serde(default)]
    pub history_reach: Option<Reach>,
    pub health: Health,
    /// What is wrong, or why that is not known.
    #[serde(default)]
    pub health_detail: Option<String>,
    #[serde(default)]
    pub remedy: Option<String>,
    /// The open findings that concern the path, here or in the containers that were given it.
    #[serde(default)]
    pub findings: Vec<Finding>,
    /// The threads that have waited for its filesystem for a second or more, the longest first.
    #[serde(default)]
    pub blocked: Vec<BlockedTask>,
    /// What the mount rests on, from the top down.
    #[serde(default)]
    pub stack: Vec<Layer>,
    /// The steps in which the volume was set up, in order.
    #[serde(default)]
    pub timeline: Vec<TimedStep>,
    /// The mounts on the path, or of the device, whose latest attempts have failed.
    #[serde(default)]
    pub failed_mounts: Vec<FailedMount>,
    /// For a volume's mount point on which nothing is mounted, how many files lie in it, up to 1,000.
    #[serde(default)]
    pub files_in_mount_point: Option<u64>,
    /// Whether an unmount would fail with EBUSY, by the kernel's own count of references.
    #[serde(default)]
    pub busy: Option<bool>,
    /// For a device, whether anything has it claimed, open or bound.
    #[serde(default)]
    pub in_use: Option<bool>,
    pub holders: Vec<InWorkload<Holder>>,
    pub elsewhere: Vec<InWorkload<MountElsewhere>>,
    /// Whether the answer is whole. If it is not, `unchecked` says what is missing.
    pub complete: bool,
    #[serde(default)]
    pub unchecked: Vec<Unchecked>,
    #[serde(flatten)]
    pub position: Position,
    #[serde(flatten)]
    pub workload: Workload,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct MountedBy {
    pub time: Option<Time>,
    pub call_id: Option<CallId>,
    #[serde(flatten)]
    pub process: Process,
}

/// Something with the pod and the container that it belongs to.
#[derive(Clone, Serialize, Deserialize)]
pub struct InWorkload<T> {
    #[serde(flatten)]
    pub item: T,
    #[serde(flatten)]
    pub workload: Workload,
}

/// One thing that has happened to a path. It has the fields of the event that reported it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Step {
    pub time: Time,
    pub r#type: String,
    pub change: Change,
    pub target: Text,
    /// Where a mount that was moved had been before.
    pub from: Option<Text>,
    /// This is null in another namespace than the daemon's, where only calls are known.
    pub mount: Option<Mount>,
    pub call_id: Option<CallId>,
    pub process: Option<Process>,
    pub requested_by: Option<Process>,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "lowercase")]
pub enum Change {
    Mounted,
    Unmounted,
    Moved,
    #[strum(serialize = "made read-only")]
    ReadOnly,
    #[strum(serialize = "made writable")]
    Writable,
    Covered,
    Uncovered,
    #[serde(other)]
    Changed,
}

/// The answer of `why --pod` and `why --pvc`.
#[derive(Default, Serialize, Deserialize)]
pub struct WorkloadWhy {
    /// The pod that was asked about.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pod: Option<Pod>,
    /// The claim that was asked about.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub claim: Option<Claim>,
    /// The pods on this node that use that claim.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub pods: Vec<Pod>,
    pub volumes: Vec<Why>,
    /// The steps in which all its volumes were set up, in order, and then the start of its container.
    #[serde(default)]
    pub timeline: Vec<TimedStep>,
    /// The step that is under way, in words.
    #[serde(default)]
    pub waits_for: Option<String>,
    #[serde(default)]
    pub failed_mounts: Vec<FailedMount>,
    /// The findings that concern it.
    pub findings: Vec<Finding>,
    pub unchecked: Vec<Unchecked>,
    pub complete: bool,
}
