//! Draws the charts of the HTML page as SVG. Only the waterfall holds any text from the stream, which it escapes.

use std::{fmt::Write, ops::Range};

use mountscope_model::{
    event::Time,
    units::{count, counted, duration},
};
use mountscope_profile::{Buckets, HeatMap, report::StartStep};

use super::sections::{bucket_name, bucket_start};
use crate::cli::describe;

const TIME_LABELS: usize = 6;

fn label(x: f64, y: f64, anchor: &str, text: &str) -> String {
    format!(r#"<text x="{x:.1}" y="{y:.1}" text-anchor="{anchor}">{text}</text>"#)
}

fn block([x, y, width, height]: [f64; 4], paint: &str, tip: &str) -> String {
    format!(
        r#"<rect x="{x:.1}" y="{y:.1}" width="{width:.1}" height="{height:.1}" {paint}><title>{tip}</title></rect>"#
    )
}

/// The colour of a cell of the heat map. The scale is logarithmic, so that one slow action still
/// shows beside a million quick ones.
fn shade(actions: u64, max: u64) -> String {
    let depth = (actions as f64).ln() / (max.max(2) as f64).ln();
    format!(r#"fill="hsl({:.0} 85% {:.0}%)""#, 42.0 - 46.0 * depth, 64.0 - 34.0 * depth)
}

pub fn heat_map(map: &HeatMap, buckets: Range<usize>) -> String {
    let left = 52.0;
    let top = 10.0;
    let width = 1040.0;
    let row = 16.0;
    let height = row * buckets.len() as f64;
    let step = width / map.columns.len().max(1) as f64;
    let y_of = |bucket: usize| top + row * (buckets.end - bucket) as f64;
    let time_of = |column: usize| {
        let time = Time(map.start.0.saturating_add((map.column_ms * 1e6 * column as f64) as i64));
        match map.column_ms * map.columns.len() as f64 {
            ..20e3 => time.time_of_day(),
            ..86_400e3 => time.time_of_day().chars().take(8).collect(),
            _ => describe::date(time),
        }
    };
    let max = map.columns.iter().flatten().copied().max().unwrap_or(0);
    let mut svg = format!(
        r#"<svg viewBox="0 0 1100 {}" role="img" aria-label="Actions by time and latency">"#,
        top + height + 48.0
    );
    svg += &block([left, top, width, height], r#"class="ground""#, "No actions");
    for bucket in buckets.clone() {
        svg += &label(left - 6.0, y_of(bucket) + 4.0, "end", &bucket_start(bucket));
    }
    for (column, counts) in map.columns.iter().enumerate() {
        let x = left + step * column as f64;
        for bucket in buckets.clone().filter(|bucket| counts[*bucket] > 0) {
            let actions = counted(counts[bucket], "action");
            let tip = format!("{}: {actions}, {}", time_of(column), bucket_name(bucket));
            let place = [x, y_of(bucket + 1), step - 0.5, row - 0.5];
            svg += &block(place, &shade(counts[bucket], max), &tip);
        }
        if column % map.columns.len().div_ceil(TIME_LABELS) == 0 {
            let _ = write!(svg, r#"<path d="M{x:.1} {}v14"/>"#, top + height);
            svg += &label(x + 4.0, top + height + 14.0, "start", &time_of(column));
        }
    }
    let y = top + height + 40.0;
    let column = duration((map.column_ms * 1e6) as u64);
    svg += &label(left, y, "start", &format!("Each column is {column}, by when actions ended."));
    let mut scale = vec![1, max.isqrt(), max];
    scale.dedup();
    for (index, actions) in scale.into_iter().rev().enumerate() {
        let x = left + width - 120.0 * (index + 1) as f64;
        svg += &block([x, y - 10.0, 12.0, 12.0], &shade(actions, max), "");
        svg += &label(x + 16.0, y, "start", &counted(actions, "action"));
    }
    svg + "</svg>"
}

pub fn histogram(counts: &Buckets, buckets: Range<usize>) -> String {
    let left = 18.0;
    let width = 304.0;
    let floor = 86.0;
    let height = 70.0;
    let step = width / buckets.len().max(1) as f64;
    let max = counts.iter().copied().max().unwrap_or(0).max(1);
    let mut svg = format!(
        r#"<svg viewBox="0 0 340 104" role="img" aria-label="Actions by latency"><path d="M{left} {floor}h{width}"/>"#
    );
    let tallest = counts.iter().position(|actions| *actions == max);
    for (place, bucket) in buckets.clone().enumerate() {
        let x = left + step * place as f64;
        let actions = counts[bucket];
        if actions > 0 {
            let bar = (height * actions as f64 / max as f64).max(2.0);
            let tip = format!("{}: {}", bucket_name(bucket), counted(actions, "action"));
            svg += &block([x, floor - bar, step - 1.0, bar], r#"class="bar""#, &tip);
        }
        if Some(bucket) == tallest {
            svg += &label(x + step / 2.0, floor - height - 4.0, "middle", &count(max));
        }
        if bucket % 3 == 1 || buckets.len() <= 6 {
            svg += &label(x, floor + 14.0, "middle", &bucket_start(bucket));
        }
    }
    svg + "</svg>"
}

/// One bar for each step of a pod's start, on a common axis of time.
pub fn waterfall(steps: &[StartStep], escaped: fn(&str) -> String) -> String {
    /// A longer name of a device or a mount keeps its end.
    const MAX_NAME: usize = 32;
    let left = 290.0;
    let width = 660.0;
    let row = 18.0;
    let first = steps.first().map_or(0, |step| step.start.0);
    let offset = |step: &StartStep| step.start.0.abs_diff(first);
    let span = steps
        .iter()
        .map(|step| offset(step).saturating_add(step.duration_ns))
        .max()
        .unwrap_or(0)
        .max(1);
    let height = row * steps.len() as f64;
    let mut svg = format!(
        r#"<svg viewBox="0 0 1100 {}" role="img" aria-label="The steps of a start">"#,
        height + 20.0
    );
    svg += &block([left, 0.0, width, height], r#"class="ground""#, "Between the steps");
    for (index, step) in steps.iter().enumerate() {
        let y = row * index as f64;
        let x = left + width * offset(step) as f64 / span as f64;
        let length = (width * step.duration_ns as f64 / span as f64).max(2.0);
        let on = step.on.as_ref().map(ToString::to_string).unwrap_or_default();
        let skipped = on.chars().count().saturating_sub(MAX_NAME);
        let short = String::from_iter(
            (skipped > 0).then_some('…').into_iter().chain(on.chars().skip(skipped)),
        );
        let files =
            step.files.map(|files| format!(", {}", counted(files, "file"))).unwrap_or_default();
        let took =
            if step.duration_ns == 0 { String::new() } else { duration(step.duration_ns) + &files };
        svg += &label(0.0, y + 13.0, "start", &escaped(&format!("{} {short}", step.kind)));
        svg += &block(
            [x, y + 2.0, length, row - 4.0],
            r#"class="bar""#,
            &escaped(&format!("{} {on}", step.kind)),
        );
        svg += &label(x + length + 5.0, y + 13.0, "start", &took);
    }
    svg += &label(left, height + 14.0, "start", &format!("{} UTC", Time(first).time_of_day()));
    svg += &label(left + width, height + 14.0, "end", &format!("+{}", duration(span)));
    svg + "</svg>"
}
