//! The histogram of NFS latencies, which the probes count in the kernel.
//!
//! The `Histogram` of the prometheus crate takes one observation at a time, and cannot be set from
//! buckets that are counted already. So this one metric is built from the crate's data model.

use std::{collections::BTreeMap, net::SocketAddr};

use mountscope_abi::{LATENCY_BUCKETS, Latency};
use prometheus::proto::{Bucket, Histogram, LabelPair, Metric, MetricFamily, MetricType};

use super::families::NFS_RPC_DURATION_SECONDS as FAMILY;

/// Returns `None` if no RPC has been seen. Servers that share a label are added together.
pub(super) fn family(
    latencies: &[(SocketAddr, String, Latency)],
    mut server_label: impl FnMut(&str, u16) -> String,
) -> Option<MetricFamily> {
    let mut sums: BTreeMap<(String, &str), Latency> = BTreeMap::new();
    for (server, procedure, latency) in latencies {
        let sum = sums
            .entry((server_label(&server.ip().to_string(), server.port()), procedure))
            .or_insert_with(bytemuck::Zeroable::zeroed);
        sum.total_ns += latency.total_ns;
        sum.buckets.iter_mut().zip(latency.buckets).for_each(|(sum, count)| *sum += count);
    }
    let series = sums.iter().map(|((server, procedure), latency)| {
        let labels = FAMILY.labels.iter().zip([server.as_str(), procedure]);
        let mut metric =
            Metric::from_label(labels.map(|(name, value)| label(name, value)).collect());
        metric.set_histogram(histogram(latency));
        metric
    });
    let mut family = MetricFamily::default();
    family.set_name(FAMILY.name.to_owned());
    family.set_help(FAMILY.help.to_owned());
    family.set_field_type(MetricType::HISTOGRAM);
    family.set_metric(series.collect());
    (!sums.is_empty()).then_some(family)
}

fn label(name: &str, value: &str) -> LabelPair {
    let mut pair = LabelPair::default();
    pair.set_name(name.to_owned());
    pair.set_value(value.to_owned());
    pair
}

fn histogram(latency: &Latency) -> Histogram {
    let bucket = |index: usize| {
        let mut bucket = Bucket::default();
        bucket.set_upper_bound(f64::from(1 << index) / 1e6);
        bucket.set_cumulative_count(latency.buckets[..=index].iter().sum());
        bucket
    };
    let mut histogram = Histogram::default();
    // The probes' buckets double from 1 µs. Every other one, from 64 µs, is enough for a dashboard.
    histogram.set_bucket((6..LATENCY_BUCKETS - 1).step_by(2).map(bucket).collect());
    histogram.set_sample_count(latency.buckets.iter().sum());
    histogram.set_sample_sum(latency.total_ns as f64 / 1e9);
    histogram
}
