//! The answers that the daemon gives. The HTTP API sends them as JSON, and the commands read them back.

pub mod doctor;
mod finding;
pub mod fix;
pub mod holders;
pub mod set_up;
pub mod symptoms;
pub mod why;

pub use finding::{Finding, Findings, FixOffer, RemedyStep};
use serde::{Deserialize, Serialize};

use crate::{
    event::{
        Alert, CallId, CallSource, Mount, Operation, Pod, Process, Syscall, TableSource, Text,
        Time, Workload,
    },
    features::Feature,
    table::{Entry, Pattern, Table},
};

/// The HTTP header that every answer has. Its value is the inode of the namespace that the table is of.
pub const NAMESPACE_HEADER: &str = "mountscope-namespace";

/// Where in the stream an answer from the table belongs. Without a daemon it is zero and not stale.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Position {
    /// The answer includes every change up to the event with this number.
    pub seq: u64,
    /// Whether the table may have missed a change, so that the answer may be wrong.
    pub stale: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Status {
    pub version: String,
    pub node: String,
    pub instance: String,
    pub pid: u32,
    pub mnt_ns: u32,
    pub table_source: TableSource,
    pub call_source: CallSource,
    pub mounts: usize,
    pub mountinfo_reads: u64,
    pub lost: u64,
    /// The open findings, the worst first. An older daemon does not say.
    #[serde(default)]
    pub findings: Vec<Finding>,
    pub alerts: Vec<OpenAlert>,
    pub in_flight: Vec<InFlight>,
    pub features: Vec<Feature>,
    /// What the daemon cannot watch at present.
    #[serde(default)]
    pub unchecked: Vec<Unchecked>,
    /// This is missing from the answer of an older daemon.
    pub history: Option<Reach>,
    /// Whether the daemon is still loading its table for the first time. Other requests wait for that.
    #[serde(default)]
    pub loading: bool,
    #[serde(flatten)]
    pub position: Position,
}

/// How far back the daemon's history reaches.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Reach {
    /// Nothing is known of the time before this.
    pub since: Time,
    /// Nothing has been forgotten since this time. Before it, the busiest callers have gaps.
    pub complete_since: Time,
    pub events: u64,
    pub bytes: u64,
}

impl std::fmt::Display for Reach {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let [since, complete] = [self.since, self.complete_since].map(Time::to_the_second);
        write!(formatter, "back to {since}")?;
        if self.complete_since > self.since {
            write!(formatter, ", with gaps for the busiest callers before {complete}")?;
        }
        Ok(())
    }
}

/// Something that could not be checked, so that no news of it is not good news.
#[derive(Clone, Eq, PartialEq, Serialize, Deserialize)]
pub struct Unchecked {
    pub reason: String,
    /// The mounts that it concerns, if it concerns particular ones.
    pub targets: Vec<Text>,
}

impl Unchecked {
    pub fn because(reason: impl ToString) -> Self {
        Self { reason: reason.to_string(), targets: Vec::new() }
    }

    /// Whether a longer timeout would have had it checked. The answers of every release say that in these words.
    pub fn is_for_lack_of_time(&self) -> bool {
        ["the time ran out", "there was no time"].iter().any(|words| self.reason.contains(words))
    }

    /// Gathers the targets that have the same reason.
    pub fn grouped(reasons: impl IntoIterator<Item = (String, Text)>) -> Vec<Self> {
        let mut groups =
            std::collections::BTreeMap::<String, std::collections::BTreeSet<Text>>::new();
        for (reason, target) in reasons {
            groups.entry(reason).or_default().insert(target);
        }
        groups
            .into_iter()
            .map(|(reason, targets)| Self { reason, targets: Vec::from_iter(targets) })
            .collect()
    }
}

#[derive(Serialize, Deserialize)]
pub struct OpenAlert {
    #[serde(flatten)]
    pub alert: Alert,
    pub since: Time,
    pub message: String,
    pub process: Option<Process>,
    #[serde(flatten)]
    pub workload: Workload,
}

/// The sums that the probes keep in the kernel. Every number only grows, so the figures for a period
/// are the differences between two answers.
#[derive(Default, Serialize, Deserialize)]
pub struct Counters {
    /// Every event up to this one has been queued for the subscribers.
    pub seq: u64,
    pub nfs: Vec<NfsLatency>,
    /// The processes that have read mountinfo or copied a namespace. They are counted only while a
    /// subscriber asks for that.
    pub readers: Vec<Reader>,
    /// What the table is made of at present. An older daemon does not say.
    pub groups: Option<Vec<MountGroup>>,
}

/// The mounts of one type whose targets have the same shape.
#[derive(Clone, Serialize, Deserialize)]
pub struct MountGroup {
    /// The targets, with `*` for the names that vary. This and `fstype` are null in the last group,
    /// which has all the mounts of the smaller ones.
    pub pattern: Option<Text>,
    pub fstype: Option<Text>,
    pub mounts: u64,
}

impl MountGroup {
    const MAX_GROUPS: usize = 10;

    pub fn largest_in(table: &Table) -> Vec<Self> {
        let mut groups = foldhash::HashMap::default();
        for mount in table.uids().filter_map(|uid| table.get(uid)) {
            groups.entry(Pattern::of(mount).key()).or_insert((0, mount)).0 += 1;
        }
        let mut groups = Vec::from_iter(groups.into_values());
        groups.sort_by_key(|(mounts, first)| (std::cmp::Reverse(*mounts), &first.target));
        let rest: u64 = groups.iter().skip(Self::MAX_GROUPS).map(|(mounts, _)| mounts).sum();
        let named = groups.into_iter().take(Self::MAX_GROUPS).map(|(mounts, first)| Self {
            pattern: Some(Pattern::of(first).text()),
            fstype: Some(first.fstype.clone()),
            mounts,
        });
        named
            .chain((rest > 0).then_some(Self { pattern: None, fstype: None, mounts: rest }))
            .collect()
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct NfsLatency {
    pub server: String,
    pub port: u16,
    pub procedure: String,
    pub total_us: u64,
    /// Bucket `n` counts the replies that took less than 2^n microseconds, and not less than half that.
    pub buckets: Vec<u64>,
}

/// What a process has spent on reading /proc/mounts and its twins, and on copying or tearing down
/// mount namespaces.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Reader {
    pub process: Process,
    pub reads: u64,
    pub read_ns: u64,
    pub copies: u64,
    pub copy_ns: u64,
}

#[derive(Serialize, Deserialize)]
pub struct InFlight {
    pub id: CallId,
    pub syscall: Syscall,
    pub target: Option<Text>,
    pub phase: String,
    pub age_ns: u64,
    pub mnt_ns: u32,
    pub process: Process,
}

#[derive(Serialize, Deserialize)]
pub struct Mounts {
    pub mounts: Vec<Mount>,
    #[serde(flatten)]
    pub position: Position,
}

#[derive(Serialize, Deserialize)]
pub struct Check {
    pub path: Text,
    pub mounted: bool,
    pub mount: Option<Mount>,
    /// Why the path could not be looked up, so that it was only compared with the table.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unchecked: Option<String>,
    #[serde(flatten)]
    pub position: Position,
}

impl Check {
    /// The answer of the table alone, which matches the path by its text.
    pub fn in_table(table: &Table, path: Text, position: Position) -> Self {
        let mount = table.visible_at(&path).map(Entry::to_event);
        Self { path, mounted: mount.is_some(), mount, unchecked: None, position }
    }
}

#[derive(Serialize, Deserialize)]
pub struct Operations {
    pub operations: Vec<NamedOperation>,
}

/// An operation, with the pod and the claim that its target belongs to.
#[serde_with::skip_serializing_none]
#[derive(Clone, Serialize, Deserialize)]
pub struct NamedOperation {
    #[serde(flatten)]
    pub operation: Operation,
    pub pod: Option<Pod>,
    pub claim: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct ErrorBody {
    pub error: ErrorDetail,
}

#[derive(Serialize, Deserialize)]
pub struct ErrorDetail {
    pub code: String,
    pub message: String,
    pub operation_id: Option<String>,
}

/// An answer as one line of JSON, with its newline.
pub fn json(body: &impl Serialize) -> Vec<u8> {
    let mut bytes = serde_json::to_vec(body).unwrap_or_default();
    bytes.push(b'\n');
    bytes
}
