//! The report's words on its findings, which both the text and the HTML page show.

use std::collections::BTreeSet;

use mountscope_model::units::{counted, duration};
use mountscope_profile::{
    Report,
    report::{Ending, FindingRow, OTHERS},
};
use mountscope_terminal::output::{harmless, joined};

use super::sections::Section;
use crate::cli::describe;

pub const TITLE: &str = "Findings";
const MAX_NODES_NAMED: usize = 6;

/// Says how many findings there are, and which nodes have them and which do not.
pub fn summary(report: &Report) -> Option<String> {
    let count = Some(report.findings.len()).filter(|count| *count > 0)?;
    let open = report.findings.iter().filter(|row| row.until.is_none()).count();
    let mut text = counted(count as u64, "finding");
    let sick = BTreeSet::from_iter(report.findings.iter().map(|row| &row.node));
    let others =
        Vec::from_iter(report.nodes.iter().filter(|node| !sick.contains(node) && *node != OTHERS));
    if report.nodes.len() > 1 {
        text += &format!(" on {}", nodes(&Vec::from_iter(sick)));
    }
    text += &if open == 0 {
        "; none is still open.".to_owned()
    } else {
        format!("; {open} still open.")
    };
    if !others.is_empty() && report.findings_left_out == 0 {
        text += &format!(" No alert came from {}.", nodes(&others));
    }
    Some(harmless(&text))
}

fn nodes(names: &[&String]) -> String {
    if names.len() > MAX_NODES_NAMED {
        counted(names.len() as u64, "node")
    } else {
        joined(names, ", ")
    }
}

/// It has the date too if the time of day could be that of another day.
pub fn began(report: &Report, row: &FindingRow) -> String {
    let date = describe::date(row.since);
    let is_of_one_day = [report.start, report.end]
        .iter()
        .all(|time| describe::date(*time).get(..10) == date.get(..10));
    date.get(11..).filter(|_| is_of_one_day).unwrap_or(&date).to_owned()
}

pub fn lasted(report: &Report, row: &FindingRow) -> String {
    duration(row.until.unwrap_or(report.end).0.abs_diff(row.since.0))
}

pub fn state(row: &FindingRow) -> &'static str {
    match row.ending {
        None => "still open",
        Some(Ending::Cleared) => "cleared",
        Some(Ending::Restart) => "until the daemon restarted",
    }
}

pub fn section(report: &Report) -> Section {
    let rows = report.findings.iter().map(|row| {
        vec![
            began(report, row),
            lasted(report, row),
            state(row).to_owned(),
            if report.nodes.len() > 1 { row.node.clone() } else { String::new() },
            row.kind.clone(),
            row.message.clone().unwrap_or_default(),
        ]
    });
    Section::new(TITLE, &["BEGAN", ">LASTED", "STATE", "NODE", "KIND", "WHAT"], rows)
}
