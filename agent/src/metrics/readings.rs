//! The metrics that are read off at each scrape, not counted from events.

use std::{collections::BTreeMap, net::SocketAddr};

use mountscope_abi::{LATENCY_BUCKETS, Latency};
use prometheus::proto::{
    Bucket, Counter, Gauge, Histogram, LabelPair, Metric, MetricFamily, MetricType,
};
use strum::VariantArray;

use crate::{
    engine::Feature,
    event::{AlertKind, CallSource, OperationState, TableSource},
};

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
    pub operations: Vec<OperationState>,
    pub lost_by_sink: Vec<(&'static str, u64)>,
    pub nfs: Vec<(SocketAddr, String, Latency)>,
    pub cpu_seconds: f64,
    pub resident_bytes: u64,
}

fn series(labels: &[(&str, &str)]) -> Metric {
    let pair = |(name, value): &(&str, &str)| {
        let mut pair = LabelPair::default();
        pair.set_name((*name).to_owned());
        pair.set_value((*value).to_owned());
        pair
    };
    Metric::from_label(labels.iter().map(pair).collect())
}

/// The family's type picks which of the two is printed.
fn sample(labels: &[(&str, &str)], value: f64) -> Metric {
    let (mut metric, mut gauge, mut counter) =
        (series(labels), Gauge::default(), Counter::default());
    gauge.set_value(value);
    counter.set_value(value);
    metric.set_gauge(gauge);
    metric.set_counter(counter);
    metric
}

fn family(name: &str, help: &str, kind: MetricType, metrics: Vec<Metric>) -> MetricFamily {
    let mut family = MetricFamily::default();
    family.set_name(name.to_owned());
    family.set_help(help.to_owned());
    family.set_field_type(kind);
    family.set_metric(metrics);
    family
}

impl Readings {
    pub(super) fn families(
        &self,
        server_label: impl FnMut(&str, u16) -> String,
    ) -> Vec<MetricFamily> {
        let gauges = |name, help, metrics| family(name, help, MetricType::GAUGE, metrics);
        let gauge = |name, help, value: f64| gauges(name, help, vec![sample(&[], value)]);
        let counter = |name, help, value: f64| {
            family(name, help, MetricType::COUNTER, vec![sample(&[], value)])
        };
        let sources = [
            ("version", env!("CARGO_PKG_VERSION")),
            ("table_source", &self.table_source.to_string()),
            ("call_source", &self.call_source.to_string()),
        ];
        let alerts = AlertKind::VARIANTS.iter().map(|kind| {
            sample(
                &[("kind", kind.into())],
                self.open_alerts.iter().filter(|open| *open == kind).count() as f64,
            )
        });
        let states = [
            OperationState::Waiting,
            OperationState::Running,
            OperationState::Backoff,
            OperationState::Stuck,
        ];
        let operations = states.map(|state| {
            sample(
                &[("state", state.into())],
                self.operations.iter().filter(|other| **other == state).count() as f64,
            )
        });
        let mut families = vec![
            gauges(
                "mountscope_info",
                "The version, and the sources in use.",
                vec![sample(&sources, 1.0)],
            ),
            gauges(
                "mountscope_feature_on",
                "Whether a feature is on.",
                self.features
                    .iter()
                    .map(|feature| sample(&[("feature", &feature.name)], feature.on.into()))
                    .collect(),
            ),
            gauge("mountscope_mounts", "Mounts in the table.", self.mounts as f64),
            gauge("mountscope_mounts_limit", "The value of fs.mount-max.", self.mount_max as f64),
            gauge("mountscope_table_stale", "Whether a resync is due.", self.stale.into()),
            counter(
                "mountscope_mountinfo_reads_total",
                "The daemon's reads of its mountinfo.",
                self.mountinfo_reads as f64,
            ),
            gauge(
                "mountscope_calls_in_flight",
                "Mount syscalls that have not returned.",
                self.calls_in_flight as f64,
            ),
            gauges("mountscope_alerts_open", "Alerts that are open.", alerts.collect()),
            gauges(
                "mountscope_operations_unfinished",
                "The executor's unfinished operations.",
                operations.to_vec(),
            ),
            counter("process_cpu_seconds_total", "The daemon's CPU time.", self.cpu_seconds),
            gauge(
                "process_resident_memory_bytes",
                "The daemon's resident memory.",
                self.resident_bytes as f64,
            ),
            family(
                "mountscope_nfs_rpc_duration_seconds",
                "The time from an NFS RPC's start to its reply.",
                MetricType::HISTOGRAM,
                self.nfs_histograms(server_label),
            ),
        ];
        families.retain(|family| !family.get_metric().is_empty());
        families
    }

    fn nfs_histograms(&self, mut server_label: impl FnMut(&str, u16) -> String) -> Vec<Metric> {
        let mut sums: BTreeMap<(String, &str), Latency> = BTreeMap::new();
        for (server, procedure, latency) in &self.nfs {
            let sum = sums
                .entry((server_label(&server.ip().to_string(), server.port()), procedure))
                .or_insert_with(bytemuck::Zeroable::zeroed);
            sum.total_ns += latency.total_ns;
            sum.buckets.iter_mut().zip(latency.buckets).for_each(|(sum, count)| *sum += count);
        }
        let histogram = |((server, procedure), latency): ((String, &str), Latency)| {
            // Every other one of the kernel's buckets, from 64 µs, is enough for a dashboard.
            let bucket = |index: usize| {
                let mut bucket = Bucket::default();
                bucket.set_upper_bound(f64::from(1 << index) / 1e6);
                bucket.set_cumulative_count(latency.buckets[..=index].iter().sum());
                bucket
            };
            let (mut metric, mut histogram) =
                (series(&[("server", &server), ("procedure", procedure)]), Histogram::default());
            histogram.set_bucket((6..LATENCY_BUCKETS - 1).step_by(2).map(bucket).collect());
            histogram.set_sample_count(latency.buckets.iter().sum());
            histogram.set_sample_sum(latency.total_ns as f64 / 1e9);
            metric.set_histogram(histogram);
            metric
        };
        sums.into_iter().map(histogram).collect()
    }
}
