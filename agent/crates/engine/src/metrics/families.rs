//! Every family of metrics. The daemon builds its metrics from these, and `schema --metrics` prints them
//! for the reference, since a scrape leaves out each family that has no series yet.

use prometheus::{
    Counter, CounterVec, Gauge, GaugeVec, HistogramOpts, HistogramVec, IntCounterVec, Opts,
    Registry, core::Collector,
};
use serde::Serialize;

#[derive(Serialize)]
pub struct Family {
    pub name: &'static str,
    pub r#type: MetricType,
    pub labels: &'static [&'static str],
    pub help: &'static str,
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
pub enum MetricType {
    Counter,
    Gauge,
    Histogram,
}

/// The buckets of the histograms of durations, in seconds: from 10 µs to 100 s.
const BUCKETS: [f64; 15] =
    [1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0];

/// Each of these makes the family, without any series yet, and adds it to a registry.
impl Family {
    pub(super) fn counters(&self, registry: &Registry) -> prometheus::Result<IntCounterVec> {
        register(registry, IntCounterVec::new(self.opts(), self.labels)?)
    }

    pub(super) fn fractional_counters(
        &self,
        registry: &Registry,
    ) -> prometheus::Result<CounterVec> {
        register(registry, CounterVec::new(self.opts(), self.labels)?)
    }

    pub(super) fn gauges(&self, registry: &Registry) -> prometheus::Result<GaugeVec> {
        register(registry, GaugeVec::new(self.opts(), self.labels)?)
    }

    pub(super) fn histograms(&self, registry: &Registry) -> prometheus::Result<HistogramVec> {
        let opts = HistogramOpts::from(self.opts()).buckets(BUCKETS.to_vec());
        register(registry, HistogramVec::new(opts, self.labels)?)
    }

    /// Makes a family that has no labels, with its one value.
    pub(super) fn single(&self, registry: &Registry, value: f64) -> prometheus::Result<()> {
        match self.r#type {
            MetricType::Counter => {
                register(registry, Counter::with_opts(self.opts())?)?.inc_by(value)
            }
            _ => register(registry, Gauge::with_opts(self.opts())?)?.set(value),
        }
        Ok(())
    }

    fn opts(&self) -> Opts {
        Opts::new(self.name, self.help)
    }
}

fn register<C: Collector + Clone + 'static>(
    registry: &Registry,
    collector: C,
) -> prometheus::Result<C> {
    registry.register(Box::new(collector.clone())).map(|()| collector)
}

/// Defines a constant for each family, and the list of them all, so that the list cannot miss one.
macro_rules! families {
    ($($constant:ident: $type:ident $name:literal $labels:tt $help:literal;)*) => {
        $(pub(super) const $constant: Family =
            Family { name: $name, r#type: MetricType::$type, labels: &$labels, help: $help };)*
        pub const FAMILIES: &[Family] = &[$($constant),*];
    };
}

families! {
    CALL_DURATION_SECONDS: Histogram "mountscope_call_duration_seconds" ["syscall", "fstype"]
        "How long callers waited for mount syscalls, including an unmount's teardown.";
    CALL_ERRORS_TOTAL: Counter "mountscope_call_errors_total" ["syscall", "error"]
        "Mount syscalls that failed, other than as part of normal work.";
    CALLS_IN_FLIGHT: Gauge "mountscope_calls_in_flight" []
        "Mount syscalls that have not returned.";
    HELPER_DURATION_SECONDS: Histogram "mountscope_helper_duration_seconds" ["helper", "outcome"]
        "How long mount helpers ran. The outcome is done, failed or expected_failure.";
    MOUNTS: Gauge "mountscope_mounts" []
        "Mounts in the table.";
    MOUNTS_LIMIT: Gauge "mountscope_mounts_limit" []
        "The value of fs.mount-max.";
    TABLE_CHANGES_TOTAL: Counter "mountscope_table_changes_total" ["change"]
        "Changes to the mount table.";
    TABLE_STALE: Gauge "mountscope_table_stale" []
        "Whether the daemon's mount table may be behind the kernel's.";
    RESYNCS_TOTAL: Counter "mountscope_resyncs_total" []
        "Times that the whole mount table was read again.";
    MOUNTINFO_READS_TOTAL: Counter "mountscope_mountinfo_reads_total" []
        "The daemon's reads of its mountinfo.";
    NFS_RPC_DURATION_SECONDS: Histogram "mountscope_nfs_rpc_duration_seconds" ["server", "procedure"]
        "The time from an NFS RPC's start to its reply.";
    NFS_TIMEOUTS_TOTAL: Counter "mountscope_nfs_timeouts_total" ["server", "stage"]
        "NFS RPCs that timed out.";
    ALERTS_TOTAL: Counter "mountscope_alerts_total" ["kind"]
        "Alerts raised.";
    ALERTS_OPEN: Gauge "mountscope_alerts_open" ["kind"]
        "Alerts that are open.";
    FINDINGS: Gauge "mountscope_findings" ["kind", "level", "namespace", "pod", "persistentvolumeclaim"]
        "Findings that are open. One that concerns several pods or claims is counted for each.";
    OPERATIONS_TOTAL: Counter "mountscope_operations_total" ["kind", "outcome"]
        "Operations that the executor finished.";
    OPERATIONS_UNFINISHED: Gauge "mountscope_operations_unfinished" ["state"]
        "The executor's unfinished operations.";
    CSI_CALLS_TOTAL: Counter "mountscope_csi_calls_total" ["method", "code", "namespace", "persistentvolumeclaim"]
        "Calls of the CSI plugin that concern a volume, by their status code.";
    CSI_OPERATIONS_UNFINISHED: Gauge "mountscope_csi_operations_unfinished"
        ["kind", "state", "namespace", "pod", "persistentvolumeclaim"]
        "The executor's unfinished operations for kubelet.";
    LOST_EVENTS_TOTAL: Counter "mountscope_lost_events_total" ["where"]
        "Events that were dropped.";
    // The first two labels are those of kubelet's own `kubelet_volume_stats_*`.
    VOLUME_HEALTH: Gauge "mountscope_volume_health" ["namespace", "persistentvolumeclaim", "health"]
        "Always 1. The label `health` is the worst that the claim has on this node, in any container.";
    VOLUME_INFO: Gauge "mountscope_volume_info"
        ["namespace", "persistentvolumeclaim", "persistentvolume", "driver", "fstype", "device"]
        "Always 1. `device` is the kernel's name for the claim's disk, as in node_exporter's metrics of disks.";
    VOLUME_BLOCKED_TASKS: Gauge "mountscope_volume_blocked_tasks" ["namespace", "persistentvolumeclaim"]
        "Threads that have waited for the claim for a second or more.";
    VOLUME_OLDEST_WAIT_SECONDS: Gauge "mountscope_volume_oldest_wait_seconds" ["namespace", "persistentvolumeclaim"]
        "The longest of those waits.";
    VOLUME_ERRORS_TOTAL: Counter "mountscope_volume_errors_total" ["namespace", "persistentvolumeclaim", "error"]
        "File calls and writebacks that failed with a storage error.";
    VOLUME_OPERATIONS_TOTAL: Counter "mountscope_volume_operations_total" ["namespace", "persistentvolumeclaim"]
        "Requests that the claim's device or server has completed. Claims on one filesystem share this count.";
    VOLUME_BYTES_TOTAL: Counter "mountscope_volume_bytes_total" ["namespace", "persistentvolumeclaim"]
        "The bytes that those requests have moved.";
    VOLUME_OPERATION_SECONDS_TOTAL: Counter "mountscope_volume_operation_seconds_total"
        ["namespace", "persistentvolumeclaim"]
        "The time that those requests have taken.";
    VOLUMES_OMITTED: Gauge "mountscope_volumes_omitted" []
        "Claims that are over the limit of the metrics by claim.";
    KUBERNETES_EVENTS_WAITING: Gauge "mountscope_kubernetes_events_waiting" []
        "Kubernetes Events that wait for the rate limit or for the API server.";
    KUBERNETES_EVENTS_TOTAL: Counter "mountscope_kubernetes_events_total" ["outcome"]
        "Kubernetes Events that were written or given up.";
    FEATURE_ON: Gauge "mountscope_feature_on" ["feature"]
        "Whether a feature is on.";
    INFO: Gauge "mountscope_info" ["version", "table_source", "call_source"]
        "The version, and the sources in use.";
    PROCESS_CPU_SECONDS_TOTAL: Counter "process_cpu_seconds_total" []
        "The daemon's CPU time.";
    PROCESS_RESIDENT_MEMORY_BYTES: Gauge "process_resident_memory_bytes" []
        "The daemon's resident memory.";
}
