//! Builds the report's sentences and tables, which both the text and the HTML page show.

use std::ops::Range;

use mountscope_model::units::{count, counted, duration, rate};
use mountscope_profile::{
    Action, Buckets, EDGES_NS, Report, Summary,
    report::{OTHERS, Start},
};
use mountscope_terminal::output::{harmless, or_dash};

use super::{findings, table_cost};
use crate::cli::describe;

const LATENCY: [&str; 7] = [">COUNT", ">ERRORS", ">P50", ">P90", ">P99", ">MAX", ">TOTAL"];
/// The title of the table that the HTML page follows with waterfalls.
pub const STARTS: &str = "Slowest starts of pods";
/// The title of the table that the text follows with histograms.
pub const OPERATIONS: &str = "By operation";
const MAX_NODES_NAMED: usize = 4;

/// One table of the report. Control characters in its cells are already escaped. A column whose
/// header begins with `>` is aligned to the right.
pub struct Section {
    pub title: String,
    pub header: Vec<&'static str>,
    pub rows: Vec<Vec<String>>,
}

impl Section {
    /// Builds a table, and leaves out the columns that are empty in every row.
    pub fn new(
        title: &str,
        header: &[&'static str],
        rows: impl Iterator<Item = Vec<String>>,
    ) -> Self {
        let rows: Vec<Vec<String>> = rows.collect();
        let used: Vec<usize> = (0..header.len())
            .filter(|column| rows.iter().any(|row| !row[*column].is_empty()))
            .collect();
        let cell = |text: &str| if text.is_empty() { "-".to_owned() } else { harmless(text) };
        Self {
            title: title.to_owned(),
            header: used.iter().map(|column| header[*column]).collect(),
            rows: rows
                .iter()
                .map(|row| used.iter().map(|column| cell(&row[*column])).collect())
                .collect(),
        }
    }
}

pub fn heading(report: &Report) -> String {
    let nodes = match report.nodes.len() {
        0 => String::new(),
        1..=MAX_NODES_NAMED => format!(" on {}", report.nodes.join(", ")),
        many if report.nodes.iter().any(|node| node == OTHERS) => {
            format!(" on more than {} nodes", count(many as u64 - 1))
        }
        many => format!(" on {many} nodes"),
    };
    let period = duration(report.period_ns());
    let start = describe::date(report.start);
    harmless(&format!("Mount latency{nodes}: {period} from {start} UTC"))
}

/// The report's opening sentences, from which a reader can tell whether mounts are what is slow.
pub fn verdict(report: &Report) -> Vec<String> {
    let total = &report.total;
    let routine = match total.routine_errors {
        0 => String::new(),
        errors => format!(", not counting {} of normal work", counted(errors, "failure")),
    };
    let mut lines = Vec::from_iter(findings::summary(report));
    lines.push(match report.slowest.first() {
        None => "No mount call returned.".to_owned(),
        Some(slowest) => format!(
            "Callers waited {} in all for {} ({}); {} failed{routine}. The slowest took {}.",
            duration(total.total_ns),
            counted(total.count, "action"),
            counted(report.calls, "call"),
            if total.errors == 0 { "none".to_owned() } else { count(total.errors) },
            duration(slowest.duration_ns),
        ),
    });
    if let Some(costliest) = report.volume_steps.first() {
        let total = report
            .volume_steps
            .iter()
            .fold(0, |sum: u64, row| sum.saturating_add(row.latency.total_ns));
        lines.push(harmless(&format!(
            "Setting volumes up took {} besides, of which {} was {}.",
            duration(total),
            duration(costliest.latency.total_ns),
            costliest.kind
        )));
    }
    lines.extend(table_cost::largest(report));
    if let Some(oldest) = report.in_flight.iter().map(|call| call.age_ns).max() {
        let calls = counted(report.in_flight.len() as u64, "call");
        lines.push(format!("{calls} had not returned, after up to {}.", duration(oldest)));
    }
    if report.abandoned > 0 {
        let sequences = counted(report.abandoned, "sequence");
        lines.push(format!("{sequences} of the new mount API began and did not finish."));
    }
    lines
}

/// The report's tables, without the empty ones. What has gone wrong comes first.
pub fn sections(report: &Report) -> Vec<Section> {
    let all = [
        findings::section,
        in_flight,
        failures,
        groups,
        slowest_starts,
        volume_steps,
        slowest,
        nfs,
        operations,
        helpers,
        readers,
        table_cost::callers,
        table_cost::groups,
    ];
    all.iter().map(|section| section(report)).filter(|section| !section.rows.is_empty()).collect()
}

/// The duration at which a bucket begins, such as `1ms`.
pub fn bucket_start(index: usize) -> String {
    match index.checked_sub(1).map(|index| EDGES_NS[index]) {
        None => "0".to_owned(),
        Some(edge @ 1_000_000_000..) => format!("{}s", edge / 1_000_000_000),
        Some(edge @ 1_000_000..) => format!("{}ms", edge / 1_000_000),
        Some(edge) => format!("{}µs", edge / 1000),
    }
}

pub fn bucket_name(index: usize) -> String {
    match index {
        0 => format!("under {}", bucket_start(1)),
        _ if index == EDGES_NS.len() => format!("{} and up", bucket_start(index)),
        _ => format!("{} to {}", bucket_start(index), bucket_start(index + 1)),
    }
}

/// The range from the first bucket that is not empty to the last such bucket.
pub fn used_buckets(buckets: &Buckets) -> Range<usize> {
    let is_used = |count: &u64| *count > 0;
    let end = buckets.iter().rposition(is_used).map_or(0, |last| last + 1);
    buckets.iter().position(is_used).unwrap_or(0)..end
}

fn shown(value: Option<impl ToString>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}

fn with_latency(mut cells: Vec<String>, latency: &Summary) -> Vec<String> {
    cells.extend([latency.count, latency.errors].map(count));
    cells.extend(
        [latency.p50_ns, latency.p90_ns, latency.p99_ns, latency.max_ns, latency.total_ns]
            .map(duration),
    );
    cells
}

fn operations(report: &Report) -> Section {
    let rows = report.operations.iter().map(|row| {
        with_latency(vec![describe::operation(row), or_dash(row.fstype.as_ref())], &row.latency)
    });
    Section::new(OPERATIONS, &[&["OPERATION", "TYPE"][..], &LATENCY].concat(), rows)
}

fn volume_steps(report: &Report) -> Section {
    let rows =
        report.volume_steps.iter().map(|row| with_latency(vec![row.kind.clone()], &row.latency));
    Section::new("Steps in the set-up of volumes", &[&["STEP"][..], &LATENCY].concat(), rows)
}

fn slowest_starts(report: &Report) -> Section {
    let row = |start: &Start| {
        let mut steps = Vec::from_iter(start.steps.iter().filter(|step| step.duration_ns > 0));
        steps.sort_by_key(|step| std::cmp::Reverse(step.duration_ns));
        let longest = steps
            .iter()
            .take(3)
            .map(|step| format!("{} {}", step.kind, duration(step.duration_ns)));
        vec![duration(start.total_ns), start.pod.to_string(), Vec::from_iter(longest).join(", ")]
    };
    Section::new(STARTS, &[">TOOK", "POD", "LONGEST STEPS"], report.slowest_starts.iter().map(row))
}

fn groups(report: &Report) -> Section {
    let rows = report
        .groups
        .iter()
        .map(|group| with_latency(vec![group.name.to_string()], &group.latency));
    Section::new(&format!("By {}", shown(report.by)), &[&["NAME"][..], &LATENCY].concat(), rows)
}

fn slowest(report: &Report) -> Section {
    let is_long = report.period_ns() > 86_400_000_000_000;
    let row = |action: &Action| {
        vec![
            describe::took(action),
            if is_long { describe::date(action.time) } else { action.time.time_of_day() },
            shown(Some(&action.node).filter(|_| report.nodes.len() > 1)),
            action.operation.to_string(),
            shown(action.fstype.as_ref()),
            shown(Some(describe::result(action)).filter(|result| *result != "ok")),
            shown(action.process.as_ref()),
            shown(action.pod.as_ref().map(ToString::to_string)),
            shown(action.target.as_ref().or(action.source.as_ref())),
            describe::phases(action),
        ]
    };
    let header = [
        ">TOOK",
        "ENDED",
        "NODE",
        "OPERATION",
        "TYPE",
        "ERROR",
        "PROCESS",
        "POD",
        "TARGET",
        "PHASES",
    ];
    Section::new("Slowest", &header, report.slowest.iter().map(row))
}

fn in_flight(report: &Report) -> Section {
    let rows = report.in_flight.iter().map(|call| {
        vec![
            duration(call.age_ns),
            call.syscall.to_string(),
            call.phase.clone(),
            call.process.to_string(),
            shown(call.target.as_ref()),
        ]
    });
    Section::new("Still in flight", &[">AGE", "CALL", "PHASE", "PROCESS", "TARGET"], rows)
}

fn helpers(report: &Report) -> Section {
    let rows = report.helpers.iter().map(|row| {
        let mut cells = with_latency(vec![row.name.to_string()], &row.latency);
        let total = row.latency.total_ns;
        let share = 100.0 * total.saturating_sub(row.syscall_ns) as f64 / total.max(1) as f64;
        // In a filtered stream these cells are left empty, because the filter may have kept a
        // helper and dropped its calls.
        let shown = |cell| if report.filtered == Some(true) { String::new() } else { cell };
        cells.extend([duration(row.syscall_ns), format!("{share:.0}%")].map(shown));
        cells
    });
    let header = [&["HELPER"][..], &LATENCY, &[">IN CALLS", ">OVERHEAD"]].concat();
    Section::new("Helpers, from exec to exit", &header, rows)
}

fn failures(report: &Report) -> Section {
    let rows = report.failures.iter().map(|row| {
        let first = row.first.as_ref();
        vec![
            count(row.count),
            row.error.clone(),
            shown(row.syscall),
            shown(row.fstype.as_ref()),
            shown(first.map(|first| &first.node).filter(|_| report.nodes.len() > 1)),
            shown(first.and_then(|first| first.process.as_ref())),
            shown(first.and_then(|first| first.target.as_ref().or(first.source.as_ref()))),
            shown(row.hint),
        ]
    });
    let header =
        [">COUNT", "ERROR", "CALL", "TYPE", "FIRST NODE", "FIRST BY", "FIRST ON", "LIKELY CAUSE"];
    Section::new("Failures", &header, rows)
}

fn nfs(report: &Report) -> Section {
    let below = |bound: Option<u64>| shown(bound.map(|bound| format!("<{}", duration(bound))));
    let rows = report.nfs.iter().map(|row| {
        vec![
            row.server.clone(),
            row.port.to_string(),
            shown((row.replies > 0).then(|| count(row.replies))),
            below(row.p50_ns),
            below(row.p99_ns),
            below(row.max_ns),
            shown(row.costliest.as_ref()),
            count(row.minor_timeouts),
            count(row.major_timeouts),
            count(row.gave_up),
        ]
    });
    let header = [
        "SERVER", ">PORT", ">REPLIES", ">P50", ">P99", ">MAX", "MOSTLY", ">MINOR", ">MAJOR",
        ">GAVE UP",
    ];
    Section::new("NFS latency and timeouts", &header, rows)
}

fn readers(report: &Report) -> Section {
    let rows = report.readers.iter().map(|row| {
        vec![
            count(row.reads),
            rate(row.per_second),
            count(row.processes),
            or_dash(row.name.as_ref()) + &shown(row.pid.map(|pid| format!("[{pid}]"))),
        ]
    });
    let header = [">READS", ">PER SECOND", ">PROCESSES", "NAME"];
    Section::new("Readers of /proc/mounts and mountinfo", &header, rows)
}
