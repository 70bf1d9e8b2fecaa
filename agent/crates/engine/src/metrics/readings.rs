//! The metrics that describe the daemon's present state. They are read at each scrape, whereas the
//! others are counted from events.

use std::{collections::BTreeSet, net::SocketAddr};

use mountscope_abi::Latency;
use mountscope_model::{
    event::{AlertKind, CallSource, Level, OperationState, TableSource},
    features::Feature,
};
use prometheus::{Registry, proto::MetricFamily};

use super::families;
use crate::{findings::FindingReport, workload::Owner};

/// The most series that the findings get. The worst come first.
const MAX_FINDING_SERIES: usize = 2000;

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
    pub findings: Vec<FindingReport>,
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
        let table = self.table_source.to_string();
        let calls = self.call_source.to_string();
        families::INFO
            .gauges(&registry)?
            .with_label_values(&[env!("CARGO_PKG_VERSION"), &table, &calls])
            .set(1.0);

        let features = families::FEATURE_ON.gauges(&registry)?;
        for feature in &self.features {
            features.with_label_values(&[&feature.name]).set(feature.on.into());
        }

        let alerts = families::ALERTS_OPEN.gauges(&registry)?;
        for kind in AlertKind::all() {
            alerts.with_label_values(&[kind.as_str()]).set(count(&self.open_alerts, &kind));
        }

        let findings = families::FINDINGS.gauges(&registry)?;
        for labels in self.findings.iter().flat_map(labels_of).take(MAX_FINDING_SERIES) {
            findings.with_label_values(&labels).inc();
        }

        let operations = families::OPERATIONS_UNFINISHED.gauges(&registry)?;
        for state in &UNFINISHED {
            operations
                .with_label_values::<&str>(&[state.into()])
                .set(count(&self.operations, state));
        }

        families::MOUNTS.single(&registry, self.mounts as f64)?;
        families::MOUNTS_LIMIT.single(&registry, self.mount_max as f64)?;
        families::TABLE_STALE.single(&registry, self.stale.into())?;
        families::MOUNTINFO_READS_TOTAL.single(&registry, self.mountinfo_reads as f64)?;
        families::CALLS_IN_FLIGHT.single(&registry, self.calls_in_flight as f64)?;
        families::PROCESS_CPU_SECONDS_TOTAL.single(&registry, self.cpu_seconds)?;
        families::PROCESS_RESIDENT_MEMORY_BYTES.single(&registry, self.resident_bytes as f64)?;
        Ok(registry.gather())
    }
}

/// A finding has a series for each pod and claim that it concerns, or one without those labels.
fn labels_of(FindingReport { finding, owners, .. }: &FindingReport) -> BTreeSet<[&str; 5]> {
    let kind = finding.kind.into();
    let level = if finding.level == Level::Error { "error" } else { "warn" };
    let mut labels = BTreeSet::new();
    for Owner { pod, claim, .. } in owners {
        let namespace = pod.namespace.as_deref().unwrap_or_default();
        let claim = claim.as_ref().map_or("", |claim| &claim.name);
        labels.insert([kind, level, namespace, pod.name.as_ref().unwrap_or(&pod.uid), claim]);
    }
    if labels.is_empty() {
        labels.insert([kind, level, "", "", ""]);
    }
    labels
}

fn count<T: PartialEq>(items: &[T], wanted: &T) -> f64 {
    items.iter().filter(|item| *item == wanted).count() as f64
}
