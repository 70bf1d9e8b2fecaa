//! Sums up durations in two ways: [`Latency`] gives their percentiles and a histogram, and [`Heat`]
//! gives a histogram for each slice of time, from which the heat map is drawn.

use std::collections::BTreeMap;

use hdrhistogram::Histogram;
use mountscope_model::event::Time;
use serde::Serialize;

use super::{
    Action,
    bounded::{LARGEST, add},
};

/// Where each bucket of a histogram ends: 10µs, 20µs, 50µs and so on to 100s. One more bucket holds
/// all longer durations.
pub const EDGES_NS: [u64; 22] = {
    let mut edges = [0; 22];
    let mut index = 0;
    while index < edges.len() {
        edges[index] = [1, 2, 5][index % 3] * 10_u64.pow(4 + index as u32 / 3);
        index += 1;
    }
    edges
};
const MAX_COLUMNS: i64 = 120;
/// The width with which the heat map's columns start. Nine doublings make it exactly one second.
const NARROWEST_COLUMN_NS: i64 = 1_000_000_000 / 512;

pub type Buckets = [u64; EDGES_NS.len() + 1];

fn bucket(duration_ns: u64) -> usize {
    EDGES_NS.partition_point(|edge| *edge <= duration_ns)
}

#[derive(Clone, Copy, Eq, PartialEq)]
pub enum Outcome {
    Done,
    Failure,
    /// A failure that is part of normal work.
    RoutineFailure,
}

#[derive(Clone, Default, Serialize)]
pub struct Summary {
    pub count: u64,
    pub errors: u64,
    /// The failures that are part of normal work, which `errors` leaves out.
    pub routine_errors: u64,
    pub total_ns: u64,
    pub p50_ns: u64,
    pub p90_ns: u64,
    pub p99_ns: u64,
    pub max_ns: u64,
    /// How many durations fell into each bucket. The report's `bucket_edges_ns` has the bounds.
    pub histogram: Buckets,
}

pub struct Latency {
    sums: Summary,
    fine: Histogram<u32>,
}

impl Default for Latency {
    fn default() -> Self {
        let fine = Histogram::new(2).expect("two significant digits are within its range");
        Self { sums: Summary::default(), fine }
    }
}

impl Latency {
    pub fn record(&mut self, duration_ns: u64, outcome: Outcome) {
        let sums = &mut self.sums;
        let duration_ns = duration_ns.min(LARGEST);
        sums.count += 1;
        sums.errors += u64::from(outcome == Outcome::Failure);
        sums.routine_errors += u64::from(outcome == Outcome::RoutineFailure);
        add(&mut sums.total_ns, duration_ns);
        sums.max_ns = sums.max_ns.max(duration_ns);
        sums.histogram[bucket(duration_ns)] += 1;
        // This cannot fail, because the histogram grows to fit any value up to `LARGEST`.
        let _ = self.fine.record(duration_ns);
    }

    pub fn record_action(&mut self, action: &Action) {
        self.record(action.duration_ns, action.outcome());
        add(&mut self.sums.routine_errors, action.expected_failures);
    }

    /// The sums with their percentiles, which use the nearest-rank method and are less than 1% too
    /// high.
    pub fn summary(&self) -> Summary {
        let at = |quantile| self.fine.value_at_quantile(quantile).min(self.sums.max_ns);
        Summary { p50_ns: at(0.5), p90_ns: at(0.9), p99_ns: at(0.99), ..self.sums.clone() }
    }
}

#[derive(Serialize)]
pub struct HeatMap {
    pub start: Time,
    pub column_ms: f64,
    pub columns: Vec<Buckets>,
}

/// Builds a [`HeatMap`] without knowing the period in advance. Whenever there would be too many
/// columns, their width doubles and neighbours are merged. Times may come in any order.
#[derive(Default)]
pub struct Heat {
    doublings: u32,
    columns: BTreeMap<i64, Buckets>,
}

impl Heat {
    fn column(&self, time: Time) -> i64 {
        time.0.div_euclid(NARROWEST_COLUMN_NS) >> self.doublings
    }

    fn span(&self) -> Option<(i64, i64)> {
        Some((*self.columns.first_key_value()?.0, *self.columns.last_key_value()?.0))
    }

    /// Extends the map to include `time`.
    pub fn cover(&mut self, time: Time) {
        self.columns.entry(self.column(time)).or_default();
        while self.span().is_some_and(|(first, last)| last - first >= MAX_COLUMNS) {
            self.doublings += 1;
            for (column, counts) in std::mem::take(&mut self.columns) {
                let merged = self.columns.entry(column >> 1).or_default();
                merged.iter_mut().zip(counts).for_each(|(sum, count)| *sum += count);
            }
        }
    }

    pub fn record(&mut self, time: Time, duration_ns: u64) {
        self.cover(time);
        self.columns.entry(self.column(time)).or_default()[bucket(duration_ns)] += 1;
    }

    pub fn into_map(self) -> HeatMap {
        let (first, last) = self.span().unwrap_or_default();
        let width = NARROWEST_COLUMN_NS << self.doublings;
        HeatMap {
            start: Time(first.saturating_mul(width)),
            column_ms: width as f64 / 1e6,
            columns: (first..=last)
                .map(|column| self.columns.get(&column).copied().unwrap_or_default())
                .collect(),
        }
    }
}
