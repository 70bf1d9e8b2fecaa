//! Draws the charts of the HTML page. Their widths are shares of the page's and their text keeps its size, so they can
//! be read on a narrow screen. Red and amber are kept for findings.

use std::{fmt::Write, ops::Range};

use mountscope_model::{
    event::Time,
    units::{count, counted, duration},
};
use mountscope_profile::{Buckets, HeatMap, report::StartStep};
use mountscope_terminal::output::harmless;

use super::sections::{bucket_name, bucket_start};
use crate::cli::describe;

const TIME_LABELS: usize = 6;
/// A longer name of a device or a mount keeps its end.
const MAX_NAME_WIDTH: usize = 28;

/// Makes a user's text fit to stand between tags.
pub fn escaped(text: &str) -> String {
    harmless(text).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

/// The period of the heat map, which the findings are drawn on too.
pub struct TimeAxis {
    start: Time,
    length_ns: f64,
}

impl TimeAxis {
    pub fn of(map: &HeatMap) -> Self {
        Self { start: map.start, length_ns: map.column_ms * 1e6 * map.columns.len().max(1) as f64 }
    }

    /// How far along the axis a time is, from 0 to 1.
    pub fn share(&self, time: Time) -> f64 {
        (time.0.saturating_sub(self.start.0) as f64 / self.length_ns).clamp(0.0, 1.0)
    }

    fn name_at(&self, share: f64) -> String {
        let time = Time(self.start.0.saturating_add((self.length_ns * share) as i64));
        match self.length_ns {
            ..60e9 => time.time_of_day(),
            ..86_400e9 => time.time_of_day().chars().take(8).collect(),
            _ => describe::date(time),
        }
    }

    pub fn labels(&self) -> String {
        let label =
            |index| format!("<span>{}</span>", self.name_at(index as f64 / TIME_LABELS as f64));
        format!(r#"<div class="axis">{}</div>"#, String::from_iter((0..TIME_LABELS).map(label)))
    }
}

/// A bar between two shares of the width.
pub fn track(start: f64, end: f64) -> String {
    let left = 100.0 * start;
    let width = 100.0 * (end - start).max(0.0);
    format!(
        r#"<div class="track"><i style="left:min({left:.2}%,100% - 3px);width:{width:.2}%"></i></div>"#
    )
}

fn label(x: f64, y: f64, anchor: &str, text: &str) -> String {
    format!(r#"<text x="{x:.1}" y="{y:.1}" text-anchor="{anchor}">{text}</text>"#)
}

/// The opacity of a cell of the heat map. The scale is logarithmic, so that one slow action still
/// shows beside a million quick ones.
fn shade(actions: u64, max: u64) -> String {
    format!("{:.2}", 0.35 + 0.65 * (actions as f64).ln() / (max.max(2) as f64).ln())
}

pub fn heat_map(map: &HeatMap, buckets: Range<usize>) -> String {
    const ROW: usize = 14;
    let axis = TimeAxis::of(map);
    let step = 1.0 / map.columns.len().max(1) as f64;
    let bottom_of = |bucket: usize| ROW * (buckets.end - bucket);
    let max = map.columns.iter().flatten().copied().max().unwrap_or(0);
    let mut html = format!(
        r#"<div class="timed"><svg class="heat" height="{}" role="img" aria-label="Actions by time and latency">"#,
        ROW * buckets.len()
    );
    for bucket in buckets.clone() {
        html += &label(-6.0, bottom_of(bucket) as f64 + 3.0, "end", &bucket_start(bucket));
    }
    for (column, counts) in map.columns.iter().enumerate() {
        let share = step * column as f64;
        for bucket in buckets.clone().filter(|bucket| counts[*bucket] > 0) {
            let _ = write!(
                html,
                r#"<rect x="{:.2}%" y="{}" width="{:.2}%" height="{}" opacity="{}"><title>{}: {}, {}</title></rect>"#,
                100.0 * share,
                bottom_of(bucket + 1),
                95.0 * step,
                ROW - 1,
                shade(counts[bucket], max),
                axis.name_at(share),
                counted(counts[bucket], "action"),
                bucket_name(bucket),
            );
        }
    }
    let column = duration((map.column_ms * 1e6) as u64);
    let _ = write!(
        html,
        r#"</svg>{}<p class="soft">Each column is {column}, by when actions ended."#,
        axis.labels()
    );
    let mut scale = vec![1, max.isqrt(), max];
    scale.dedup();
    for actions in scale {
        let opacity = shade(actions, max);
        let _ = write!(
            html,
            r#" <span class="key"><i style="opacity:{opacity}"></i>{}</span>"#,
            counted(actions, "action")
        );
    }
    html + "</p></div>"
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
            let y = floor - bar;
            let width = step - 1.0;
            let _ = write!(
                svg,
                r#"<rect x="{x:.1}" y="{y:.1}" width="{width:.1}" height="{bar:.1}"><title>{tip}</title></rect>"#
            );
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
pub fn waterfall(steps: &[StartStep]) -> String {
    let first = steps.first().map_or(0, |step| step.start.0);
    let offset = |step: &StartStep| step.start.0.abs_diff(first);
    let end = |step: &StartStep| offset(step).saturating_add(step.duration_ns);
    let span = steps.iter().map(end).max().unwrap_or(0).max(1);
    let mut html =
        r#"<div class="steps" role="group" aria-label="The steps of a start">"#.to_owned();
    for step in steps {
        let on = step.on.as_ref().map(ToString::to_string).unwrap_or_default();
        let files =
            step.files.map(|files| format!(", {}", counted(files, "file"))).unwrap_or_default();
        let took =
            if step.duration_ns == 0 { String::new() } else { duration(step.duration_ns) + &files };
        let _ = write!(
            html,
            r#"<span>{} <span class="soft">{}</span></span><span class="number">{took}</span>{}"#,
            escaped(step.kind.as_str()),
            escaped(&describe::end_of(&harmless(&on), MAX_NAME_WIDTH)),
            track(offset(step) as f64 / span as f64, end(step) as f64 / span as f64),
        );
    }
    let start = Time(first).time_of_day();
    html + &format!(
        r#"<p class="ends soft"><span>{start}</span><span>+{}</span></p></div>"#,
        duration(span)
    )
}
