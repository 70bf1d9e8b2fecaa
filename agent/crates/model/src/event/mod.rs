//! The events that mountscope publishes, and their form as JSON.
//!
//! The types here and their serde attributes define the format. Their doc comments become the
//! descriptions in the JSON Schema, so they are written for readers of the stream. Nothing here
//! imports the rest of the agent.

mod alert;
mod call;
mod errno;
mod finding;
mod fix;
mod flag;
mod health;
mod helper;
mod io_error;
mod layer;
mod line;
mod mount;
mod named;
mod nfs;
mod operation;
mod phase;
mod process;
mod setup;
mod step;
mod text;
mod time;
mod workload;

use std::sync::{Arc, LazyLock};

pub use alert::{Alert, AlertCause, AlertKind, Facts, TheftCause};
pub use call::{Call, CallId, DurationBound};
pub use errno::{CallError, Errno, error_hint};
pub use finding::FindingKind;
pub use fix::{DeadFile, FixAction, FixKind, FixResult};
pub use flag::{CallFlag, Flag};
pub use health::Health;
pub use helper::Helper;
pub use io_error::IoError;
pub use layer::{Layer, LayerKind};
pub use line::{LineWriter, Origin};
pub use mount::{Mount, MountEvent};
pub use mountscope_abi::{Monotonic, Phase, Syscall};
pub use named::{Named, WireName};
pub use nfs::{NfsTimeout, TimeoutStage};
pub use operation::{Operation, OperationError, OperationKind, OperationState};
pub use phase::{CurrentPhase, PhaseTimes};
pub use process::{Caller, Parent, Process, WORKER_NAME};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
pub use setup::ContainerSetup;
pub use step::{StepKind, VolumeStep};
pub use text::{Text, harmless, push_octal, unescape};
pub use time::{Time, TimeError};
pub use workload::{Claim, Container, ContainerMount, Pod, Volume, Workload};

/// The value of `v`. It changes only if a reader of earlier streams would break.
pub const FORMAT_VERSION: u32 = 1;

/// One line of mountscope's event stream.
#[derive(Serialize, JsonSchema)]
#[schemars(title = "mountscope event")]
pub struct Envelope<'a> {
    /// The format's version.
    pub v: u32,
    pub time: Time,
    pub level: Level,
    pub node: &'a str,
    /// Identifies one run of the daemon. It is new at each start.
    pub instance: &'a str,
    /// The event's sequence number, which rises within an instance. Gaps are normal: only a `lost`
    /// event means that something was lost.
    pub seq: u64,
    #[serde(flatten)]
    pub body: &'a Body,
}

/// An event before it is numbered and published, or as it is read back from a stream.
#[derive(Clone, Debug, Deserialize)]
pub struct Event {
    pub time: Time,
    pub level: Level,
    #[serde(flatten)]
    pub body: Body,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Body {
    /// Says what happened and what to do about it. Every event above the level `info` has one. Its
    /// wording may change.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
    #[serde(flatten)]
    pub payload: Payload,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub process: Option<Arc<Process>>,
    /// For the executor's work and for a `fix`: the process that asked for it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub requested_by: Option<Arc<Process>>,
    #[serde(flatten)]
    pub workload: Arc<Workload>,
}

impl Event {
    pub fn new(time: Time, payload: Payload) -> Self {
        static NONE: LazyLock<Arc<Workload>> = LazyLock::new(Arc::default);
        let workload = NONE.clone();
        let body = Body { message: None, payload, process: None, requested_by: None, workload };
        Self { time, level: Level::Info, body }
    }

    pub fn now(payload: Payload) -> Self {
        Self::new(Time::now(), payload)
    }

    /// Names the process that caused the event.
    pub fn by(mut self, process: Option<Arc<Process>>) -> Self {
        self.body.process = process;
        self
    }

    pub fn at_level(mut self, level: Level, message: String) -> Self {
        self.level = level;
        self.body.message = Some(message);
        self
    }

    pub fn warning(self, message: String) -> Self {
        self.at_level(Level::Warn, message)
    }
}

#[derive(Clone, Copy, Debug, Eq, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Info,
    Warn,
    Error,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "type")]
pub enum Payload {
    /// The first line: the probes are attached and the table is loaded.
    #[serde(rename = "ready")]
    Ready { ready: Ready },
    /// A mount syscall returned.
    #[serde(rename = "call")]
    Call { call: Call },
    /// The routine calls that have set up a container, or any other new mount namespace. `time` is when the last one
    /// returned. A stream of all calls has those calls instead.
    #[serde(rename = "container.setup")]
    ContainerSetup { setup: ContainerSetup },
    #[serde(rename = "mount.added")]
    MountAdded(MountEvent),
    #[serde(rename = "mount.removed")]
    MountRemoved(MountEvent),
    #[serde(rename = "mount.changed")]
    MountChanged(MountEvent),
    /// One mount in a snapshot of the table, which a subscriber can ask to begin with.
    #[serde(rename = "mount.present")]
    MountPresent(MountEvent),
    /// The end of a snapshot.
    #[serde(rename = "synced")]
    Synced { synced: Synced },
    /// One of the executor's operations changed state.
    #[serde(rename = "operation")]
    Operation { operation: Operation },
    /// A mount helper ended. `process` is its parent.
    #[serde(rename = "helper")]
    Helper { helper: Helper },
    #[serde(rename = "nfs.timeout")]
    NfsTimeout { nfs: NfsTimeout },
    /// A file call or a writeback has failed with a storage error.
    #[serde(rename = "io.error")]
    IoError { io_error: Box<IoError> },
    /// A step in the set-up of a volume has ended. `time` is its end, and `process` has carried it out.
    #[serde(rename = "volume.step")]
    VolumeStep { step: VolumeStep },
    /// `mountscope fix` or `--auto-fix` has carried out an action, or has failed or refused to. `requested_by` is who
    /// asked.
    #[serde(rename = "fix")]
    Fix { fix: Box<FixAction> },
    #[serde(rename = "alert")]
    Alert { alert: Box<Alert> },
    #[serde(rename = "alert.cleared")]
    AlertCleared { alert: Box<Alert> },
    /// Events were dropped.
    #[serde(rename = "lost")]
    Lost { lost: Lost },
    /// The whole table is being read again. The differences follow as `mount.*` events.
    #[serde(rename = "resync")]
    Resync { resync: Resync },
}

impl Payload {
    /// Every value of `type`.
    pub const TYPES: &[&str] = &[
        "ready",
        "call",
        "container.setup",
        "mount.added",
        "mount.removed",
        "mount.changed",
        "mount.present",
        "synced",
        "operation",
        "helper",
        "nfs.timeout",
        "io.error",
        "volume.step",
        "fix",
        "alert",
        "alert.cleared",
        "lost",
        "resync",
    ];

    /// The path that a call, a change or an operation worked on, or the mount on which something has failed.
    pub fn target(&self) -> Option<&Text> {
        match self {
            Self::Call { call } => call.place(),
            Self::Operation { operation } => Some(&operation.target),
            Self::IoError { io_error } => io_error.target.as_ref(),
            Self::VolumeStep { step } => step.target.as_ref(),
            Self::Fix { fix } => fix.targets.first(),
            _ => self.change().map(|change| &change.mount.target),
        }
    }

    /// What any of the `mount.*` events says.
    pub fn change(&self) -> Option<&MountEvent> {
        match self {
            Self::MountAdded(change)
            | Self::MountRemoved(change)
            | Self::MountChanged(change)
            | Self::MountPresent(change) => Some(change),
            _ => None,
        }
    }

    /// The value of `type`.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Ready { .. } => "ready",
            Self::Call { .. } => "call",
            Self::ContainerSetup { .. } => "container.setup",
            Self::MountAdded(_) => "mount.added",
            Self::MountRemoved(_) => "mount.removed",
            Self::MountChanged(_) => "mount.changed",
            Self::MountPresent(_) => "mount.present",
            Self::Synced { .. } => "synced",
            Self::Operation { .. } => "operation",
            Self::Helper { .. } => "helper",
            Self::NfsTimeout { .. } => "nfs.timeout",
            Self::IoError { .. } => "io.error",
            Self::VolumeStep { .. } => "volume.step",
            Self::Fix { .. } => "fix",
            Self::Alert { .. } => "alert",
            Self::AlertCleared { .. } => "alert.cleared",
            Self::Lost { .. } => "lost",
            Self::Resync { .. } => "resync",
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Ready {
    pub version: String,
    pub boot_id: Option<String>,
    pub table_source: TableSource,
    pub call_source: CallSource,
    /// How many mounts the table starts with.
    pub mounts: usize,
    /// Which calls this stream holds.
    pub calls: CallFilter,
    /// The inode number of the home namespace: the mount namespace whose table the daemon keeps.
    pub mnt_ns: u32,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq, Serialize, Deserialize, JsonSchema, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum TableSource {
    Fanotify,
    Hooks,
    Rescan,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq, Serialize, Deserialize, JsonSchema, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum CallSource {
    Fentry,
    Kprobe,
    Tracepoint,
    None,
}

/// Which calls a stream holds. Each value includes the calls of the value before it.
#[derive(
    Clone,
    Copy,
    Debug,
    Eq,
    Ord,
    PartialEq,
    PartialOrd,
    Serialize,
    Deserialize,
    JsonSchema,
    clap::ValueEnum,
)]
#[serde(rename_all = "lowercase")]
pub enum CallFilter {
    /// Calls that failed unexpectedly or were slow
    Notable,
    /// Those, and all others but routine work. A container's set-up is one event
    Home,
    /// Every call
    All,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Synced {
    /// How many `mount.present` events came before.
    pub mounts: usize,
    /// True if the snapshot may be behind the kernel's table. The differences then follow as
    /// `mount.*` events. Absent if false.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub stale: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Lost {
    /// How many events were dropped. Null if the kernel says only that it dropped some.
    pub count: Option<u64>,
    /// Where they were dropped: `kernel`, or the name of a sink, such as `stdout`. With `flood`,
    /// `repeats` and `container`, they were left out on purpose, and `process` names who caused them.
    pub r#where: String,
    /// For a loss in the kernel: how many of `count` were calls. The rest were changes to the table.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub calls: Option<u64>,
    /// For a loss in a sink: the `seq` of the first event that may be missing.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub first_seq: Option<u64>,
    /// For a loss in a sink: the `seq` of the last event that may be missing.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_seq: Option<u64>,
}

/// Why events were left out on purpose. Its name is the `where` of the `lost` event that counts them.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq, strum::EnumString, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum Suppression {
    /// Their caller has failed more often than it is allowed to.
    Flood,
    /// The same call has failed in the same way many times over.
    Repeats,
    /// A running container makes more calls than the default log takes from it.
    Container,
}

impl Suppression {
    /// Whether a stream with this filter would otherwise have had the events.
    pub fn affects(self, calls: CallFilter) -> bool {
        match self {
            Self::Flood => true,
            Self::Repeats => calls != CallFilter::All,
            Self::Container => calls == CallFilter::Home,
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Resync {
    pub reason: String,
}

/// The JSON Schema of one line of the stream.
pub fn schema() -> schemars::Schema {
    schemars::generate::SchemaSettings::draft2020_12()
        .for_serialize()
        .into_generator()
        .into_root_schema_for::<Envelope<'_>>()
}
