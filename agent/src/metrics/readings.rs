//! The metrics that describe the daemon's present state. They are read at each scrape, whereas the
//! others are counted from events.

use std::net::SocketAddr;

use mountscope_abi::Latency;
use prometheus::{Counter, GaugeVec, Opts, Registry, proto::MetricFamily};
use strum::VariantArray;

use crate::{
    event::{AlertKind, CallSource, OperationState, TableSource},
    features::Feature,
};

/// The daemon's state at the moment of a scrape.
pub struct Readings {
    pub table_source: TableSource,
    pub call_source: CallSource,
    pub features: Vec<Feature>,
    pub mounts: usize,
    pub mount_max: u64,
    pub stale: bool,
    pub mountinfo_reads: u64,
    pub calls_in_flight: usize,
    pub open_alerts: Vec<AlertKind>,
    /// The state of each of the executor's unfinished operations.
    pub operations: Vec<OperationState>,
    pub lost_by_sink: Vec<(&'static str, u64)>,
    /// The latency of RPCs, for each server and procedure.
    pub nfs: Vec<(SocketAddr, String, Latency)>,
    pub cpu_seconds: f64,
    pub resident_bytes: u64,
}

const UNFINISHED: [OperationState; 4] = [
    OperationState::Waiting,
    OperationState::Running,
    OperationState::Backoff,
    OperationState::Stuck,
];

impl Readings {
    /// The gauges and counters. They go through a new registry at each scrape, so that a series
    /// whose labels no longer apply, such as that of an earlier table source, disappears.
    pub(super) fn families(&self) -> prometheus::Result<Vec<MetricFamily>> {
        let registry = Registry::new();
        let gauges = |name: &str, help: &str, labels: &[&str]| {
            let gauges = GaugeVec::new(Opts::new(name, help), labels)?;
            registry.register(Box::new(gauges.clone())).map(|()| gauges)
        };
        let gauge = |name, help, value: f64| {
            gauges(name, help, &[]).map(|gauges| gauges.with_label_values::<&str>(&[]).set(value))
        };
        let counter = |name: &str, help: &str, value: f64| {
            let counter = Counter::new(name, help)?;
            counter.inc_by(value);
            registry.register(Box::new(counter))
        };

        let labels = ["version", "table_source", "call_source"];
        let (table, calls) = (self.table_source.to_string(), self.call_source.to_string());
        gauges("mountscope_info", "The version, and the sources in use.", &labels)?
            .with_label_values(&[env!("CARGO_PKG_VERSION"), &table, &calls])
            .set(1.0);

        let features = gauges("mountscope_feature_on", "Whether a feature is on.", &["feature"])?;
        for feature in &self.features {
            features.with_label_values(&[&feature.name]).set(feature.on.into());
        }

        let alerts = gauges("mountscope_alerts_open", "Alerts that are open.", &["kind"])?;
        for kind in AlertKind::VARIANTS {
            alerts.with_label_values::<&str>(&[kind.into()]).set(count(&self.open_alerts, kind));
        }

        let help = "The executor's unfinished operations.";
        let operations = gauges("mountscope_operations_unfinished", help, &["state"])?;
        for state in &UNFINISHED {
            operations
                .with_label_values::<&str>(&[state.into()])
                .set(count(&self.operations, state));
        }

        gauge("mountscope_mounts", "Mounts in the table.", self.mounts as f64)?;
        gauge("mountscope_mounts_limit", "The value of fs.mount-max.", self.mount_max as f64)?;
        gauge(
            "mountscope_table_stale",
            "Whether the daemon's mount table may be behind the kernel's.",
            self.stale.into(),
        )?;
        counter(
            "mountscope_mountinfo_reads_total",
            "The daemon's reads of its mountinfo.",
            self.mountinfo_reads as f64,
        )?;
        gauge(
            "mountscope_calls_in_flight",
            "Mount syscalls that have not returned.",
            self.calls_in_flight as f64,
        )?;
        counter("process_cpu_seconds_total", "The daemon's CPU time.", self.cpu_seconds)?;
        gauge(
            "process_resident_memory_bytes",
            "The daemon's resident memory.",
            self.resident_bytes as f64,
        )?;
        Ok(registry.gather())
    }
}

fn count<T: PartialEq>(items: &[T], wanted: &T) -> f64 {
    items.iter().filter(|item| *item == wanted).count() as f64
}
