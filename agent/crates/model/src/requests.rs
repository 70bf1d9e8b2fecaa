//! What a client can ask of the daemon: which mounts to list and in which format, which events to stream,
//! and what to mount or unmount. The bodies of the last two are plain data, which the executor checks.

use serde::{Deserialize, Serialize};

use crate::{
    answers::{Mounts, Position, json},
    event::{CallFilter, Text, Time},
    table::{Entry, Table, mountinfo},
};

/// Which mounts to list.
pub enum Selection {
    All,
    /// The mounts at or below a path.
    Under(Text),
    /// The other mounts of the data that a path shows.
    Refs(Text),
}

impl Selection {
    pub fn apply(&self, table: &Table) -> Vec<Entry> {
        match self {
            Self::All => table.select(|_| true),
            Self::Under(path) => table.under(path),
            Self::Refs(path) => table.refs(path),
        }
    }
}

/// A pod or a claim, as a person has written it: as `NAMESPACE/NAME`, as a bare name, or for a pod as its uid.
#[derive(Clone)]
pub enum WorkloadName {
    Pod(Text),
    Claim(Text),
}

/// What `blocked` or `volumes` is asked about. With neither part, that is the whole node.
#[derive(Clone, Default)]
pub struct Subject {
    pub path: Option<Text>,
    pub workload: Option<WorkloadName>,
}

/// The format of a list of mounts.
#[derive(Clone, Copy, Eq, PartialEq)]
pub enum Encoding {
    Json,
    Mountinfo,
}

impl Encoding {
    pub fn encode(self, entries: &[Entry], position: Position) -> Vec<u8> {
        match self {
            Self::Json => {
                json(&Mounts { mounts: entries.iter().map(Entry::to_event).collect(), position })
            }
            // A mount still lacks fields only if it had gone before its filesystem could print them.
            Self::Mountinfo => entries.iter().filter(|entry| entry.mount.is_complete()).fold(
                Vec::new(),
                |mut lines, entry| {
                    mountinfo::print_line(&entry.mount, &mut lines);
                    lines
                },
            ),
        }
    }
}

/// What a subscriber wants to get.
#[derive(Default)]
pub struct StreamRequest {
    /// Which calls it gets. `None` stands for those that the daemon's own log has.
    pub calls: Option<CallFilter>,
    /// The types of event that it gets. `None` stands for all of them.
    pub types: Option<Vec<&'static str>>,
    /// Whether to leave out what was done by processes that do not descend from this one.
    pub descendants_only: bool,
    /// Whether the stream begins with a `mount.present` event for each mount.
    pub snapshot: bool,
    /// Whether the readers of mountinfo are to be counted for as long as the stream lasts.
    pub counts_readers: bool,
    /// The stream begins with the remembered events from this time on.
    pub since: Option<Time>,
}

/// Asks for a mount or a remount.
#[derive(Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct MountBody {
    pub source: Option<Text>,
    pub target: Text,
    pub fstype: Option<String>,
    pub options: Option<Vec<Text>>,
    pub secret_options: Option<Vec<Text>>,
    pub propagation: Option<String>,
    pub volume: Option<Text>,
    pub timeout_ms: Option<u64>,
    pub retry_for_ms: Option<u64>,
}

/// Asks for an unmount.
#[derive(Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct UnmountBody {
    pub target: Text,
    pub mount_uid: Option<String>,
    pub lazy: Option<bool>,
    pub force: Option<bool>,
    /// This is left out of the JSON when it is unset, so that an older daemon, which does not know
    /// the field, still accepts the request.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub recursive: Option<bool>,
    pub remove: Option<bool>,
    pub volume: Option<Text>,
    pub timeout_ms: Option<u64>,
    pub retry_for_ms: Option<u64>,
}
