//! The contents of a profile's report. `--json` prints these types as they are, and the text and
//! the HTML page show nothing that is not here.

use mountscope_model::{
    answers::{InFlight, MountGroup},
    event::{Level, Named, Pod, StepKind, Syscall, Text, Time},
};
use serde::Serialize;

use super::{Action, HeatMap, Kind, Summary, saved::Tally};

/// The name of the row that holds the groups beyond a limit.
pub const OTHERS: &str = "(others)";

#[derive(Clone, Copy, Eq, PartialEq, Serialize, clap::ValueEnum, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum By {
    /// The caller's name
    Process,
    /// The pod that the call was for
    Pod,
    /// The node, in a stream from several
    Node,
}

#[derive(Serialize)]
pub struct Report {
    pub start: Time,
    pub end: Time,
    pub nodes: Vec<String>,
    /// What a reader must know before trusting the numbers.
    pub notes: Vec<String>,
    pub lost: u64,
    /// Whether the stream left calls out. Null if it does not say.
    pub filtered: Option<bool>,
    /// How many lines of a saved stream were read and skipped. Null for a live profile.
    pub input: Option<Tally>,
    pub findings: Vec<FindingRow>,
    /// How many findings were beyond the limit.
    pub findings_left_out: u64,
    pub calls: u64,
    pub abandoned: u64,
    pub total: Summary,
    pub operations: Vec<OperationRow>,
    pub by: Option<By>,
    pub groups: Vec<GroupRow>,
    pub slowest: Vec<Action>,
    pub volume_steps: Vec<StepRow>,
    /// The pods whose volumes took longest to set up.
    pub slowest_starts: Vec<Start>,
    pub in_flight: Vec<InFlight>,
    pub helpers: Vec<HelperRow>,
    pub failures: Vec<FailureRow>,
    pub alerts: Vec<AlertRow>,
    pub nfs: Vec<NfsRow>,
    pub readers: Vec<ReaderRow>,
    /// Null for a saved stream, which has no such timings.
    pub table_cost: Option<TableCost>,
    pub bucket_edges_ns: &'static [u64],
    pub heat_map: HeatMap,
}

impl Report {
    pub fn period_ns(&self) -> u64 {
        self.end.0.abs_diff(self.start.0)
    }
}

#[derive(Serialize)]
pub struct FindingRow {
    pub node: String,
    pub kind: String,
    pub level: Level,
    /// When the fault began, which can be before the period.
    pub since: Time,
    /// This and `ending` are null if the finding is still open at the end of the stream.
    pub until: Option<Time>,
    pub ending: Option<Ending>,
    pub message: Option<String>,
    pub pods: Vec<Text>,
    pub claims: Vec<Text>,
    pub targets: Vec<Text>,
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Ending {
    Cleared,
    /// The daemon has started again, and raises a new alert if the fault is still there.
    Restart,
}

#[derive(Serialize)]
pub struct OperationRow {
    /// Null in the row that holds the groups beyond the limit.
    pub operation: Option<Kind>,
    pub fstype: Option<Text>,
    #[serde(flatten)]
    pub latency: Summary,
}

#[derive(Serialize)]
pub struct GroupRow {
    pub name: Text,
    pub pod_uid: Option<Text>,
    #[serde(flatten)]
    pub latency: Summary,
}

#[derive(Serialize)]
pub struct StepRow {
    pub kind: String,
    #[serde(flatten)]
    pub latency: Summary,
}

#[derive(Serialize)]
pub struct Start {
    pub pod: Pod,
    /// The sum of its steps, some of which may have run side by side.
    pub total_ns: u64,
    pub steps: Vec<StartStep>,
}

#[derive(Serialize)]
pub struct StartStep {
    pub kind: Named<StepKind>,
    pub start: Time,
    pub duration_ns: u64,
    /// Its device, or else its mount.
    pub on: Option<Text>,
    pub files: Option<u64>,
}

#[derive(Serialize)]
pub struct HelperRow {
    pub name: Text,
    #[serde(flatten)]
    pub latency: Summary,
    /// The part of `total_ns` that this helper, and any helpers that it ran, spent in mount calls.
    pub syscall_ns: u64,
}

#[derive(Serialize)]
pub struct FailureRow {
    pub operation: Option<Kind>,
    pub syscall: Option<Syscall>,
    pub fstype: Option<Text>,
    pub error: String,
    pub hint: Option<&'static str>,
    pub count: u64,
    pub first: Option<Action>,
}

#[derive(Serialize)]
pub struct AlertRow {
    pub kind: String,
    pub count: u64,
    pub first_message: Option<Text>,
}

#[derive(Default, Serialize)]
pub struct NfsRow {
    pub server: String,
    pub port: u16,
    /// How many replies were timed. It is zero for a saved stream, which has no such timings.
    pub replies: u64,
    pub total_ns: u64,
    /// This and the next two are upper bounds, because the probes count latencies in buckets whose
    /// edges are powers of two.
    pub p50_ns: Option<u64>,
    pub p99_ns: Option<u64>,
    pub max_ns: Option<u64>,
    /// The procedure that took the most time in all.
    pub costliest: Option<String>,
    pub minor_timeouts: u64,
    pub major_timeouts: u64,
    pub gave_up: u64,
}

#[derive(Default, Serialize)]
pub struct ReaderRow {
    pub name: Option<Text>,
    /// Null if several processes have this name.
    pub pid: Option<u32>,
    pub processes: u64,
    pub reads: u64,
    pub per_second: f64,
}

/// The time that was spent outside mount calls on work that grows with the number of mounts.
#[derive(Serialize)]
pub struct TableCost {
    /// The size of the home namespace's table at the end of the period.
    pub mounts: u64,
    /// Reading mountinfo, `mounts` and `mountstats`.
    pub read_ns: u64,
    /// Copying mount namespaces, and tearing them down.
    pub copy_ns: u64,
    pub callers: Vec<CostRow>,
    pub groups: Vec<MountGroup>,
}

#[derive(Default, Serialize)]
pub struct CostRow {
    pub name: Option<Text>,
    /// Null if several processes have this name.
    pub pid: Option<u32>,
    pub processes: u64,
    pub reads: u64,
    pub read_ns: u64,
    /// How many namespaces it has copied or torn down.
    pub copies: u64,
    pub copy_ns: u64,
}
