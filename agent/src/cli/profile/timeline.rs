//! Draws the findings of the HTML page as bars on the axis of time that the heat map has too.

use std::fmt::Write;

use mountscope_model::event::Level;
use mountscope_profile::{Report, report::FindingRow};
use mountscope_terminal::output::joined;

use super::{
    charts::{self, TimeAxis, escaped},
    findings,
};

/// The findings after these are folded away.
const MAX_UNFOLDED: usize = 12;

pub fn render(report: &Report) -> String {
    if report.findings.is_empty() {
        return String::new();
    }
    let axis = TimeAxis::of(&report.heat_map);
    let lanes = |rows: &[FindingRow]| {
        let lanes = String::from_iter(rows.iter().map(|row| lane(report, row, &axis)));
        format!("<div class=\"timed\">\n{lanes}{}</div>\n", axis.labels())
    };
    let (first, rest) = report.findings.split_at(report.findings.len().min(MAX_UNFOLDED));
    let mut html = format!("<h2>{}</h2>\n{}", findings::TITLE, lanes(first));
    if !rest.is_empty() {
        let _ = writeln!(
            html,
            "<details><summary>{} more</summary>{}</details>",
            rest.len(),
            lanes(rest)
        );
    }
    html
}

fn lane(report: &Report, row: &FindingRow, axis: &TimeAxis) -> String {
    let level = if row.level == Level::Error { "error" } else { "warning" };
    let node = if report.nodes.len() > 1 { format!(" on {}", row.node) } else { String::new() };
    let names = [("claim", &row.claims), ("pod", &row.pods)]
        .into_iter()
        .filter(|(_, names)| !names.is_empty());
    let names = names.map(|(what, names)| {
        format!(", {what}{} {}", if names.len() > 1 { "s" } else { "" }, joined(names, ", "))
    });
    let end = row.until.map_or(1.0, |until| axis.share(until));
    let title =
        format!("<b>{}</b>{}", escaped(&row.kind), escaped(&(node + &String::from_iter(names))));
    let period = format!(
        "{level} for {} from {}, {}",
        findings::lasted(report, row),
        findings::began(report, row),
        findings::state(row)
    );
    let track = charts::track(axis.share(row.since), end);
    let message = escaped(row.message.as_deref().unwrap_or_default());
    format!(
        "<div class=\"lane {level}\"><p>{title} <span class=\"soft\">{period}</span></p>{track}\
         <p class=\"soft\">{message}</p></div>\n"
    )
}
