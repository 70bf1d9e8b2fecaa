//! `mountscope status`: prints the open findings and the calls in flight, and then the daemon's own state.

use std::fmt::Write;

use anyhow::Result;
use mountscope_model::{answers::Status, units};
use mountscope_terminal::{
    findings,
    output::{Json, Paint, columns, harmless, or_dash},
};

use super::Client;

pub async fn run(json: Json, client: &Client) -> Result<()> {
    json.print(&client.get("/v1/status").await?, render)
}

fn render(status: Status) -> String {
    let mut text = list_findings(&status)
        + &findings::unchecked(&status.unchecked)
        + &calls_in_flight(&status);
    let _ = writeln!(
        text,
        "\nmountscope {} on {}, pid {}",
        status.version,
        harmless(&status.node),
        status.pid
    );
    let stale = if status.loading {
        " (still being loaded, and other commands wait for that)"
    } else if status.position.stale {
        " (stale: it may have missed a change, and will be reloaded)"
    } else {
        ""
    };
    let _ = writeln!(
        text,
        "Table    {} mounts, from {}{stale}",
        units::count(status.mounts as u64),
        status.table_source
    );
    let _ = writeln!(text, "Calls    {}", status.call_source);
    let _ = writeln!(text, "Reads    {} of mountinfo", units::count(status.mountinfo_reads));
    let _ = writeln!(text, "Lost     {}", units::counted(status.lost, "event"));
    if let Some(history) = status.history {
        let _ = writeln!(text, "History  {}, {history}", units::counted(history.events, "event"));
    }
    let on: Vec<&str> =
        status.features.iter().filter(|feature| feature.on).map(|feature| &*feature.name).collect();
    if !on.is_empty() {
        let _ = writeln!(text, "On       {}", on.join(", "));
    }
    for feature in status.features.iter().filter(|feature| !feature.on) {
        let _ = writeln!(
            text,
            "Off      {}: {}",
            feature.name,
            harmless(&or_dash(feature.reason.as_ref()))
        );
        let _ = writeln!(text, "         To get it, {}.", or_dash(feature.remedy.as_ref()));
    }
    text
}

fn list_findings(status: &Status) -> String {
    let mut entries: Vec<String> = status
        .findings
        .iter()
        .map(|finding| findings::finding(finding, Paint::for_stdout()))
        .collect();
    // An older daemon has alerts only.
    let alerts = status.alerts.iter().filter(|open| open.alert.facts.finding.is_none());
    entries
        .extend(alerts.map(|open| format!("{}: {}\n", open.alert.kind, harmless(&open.message))));
    match entries.len() {
        0 if status.loading => "Nothing has been checked yet.\n".to_owned(),
        0 => "No findings are open.\n".to_owned(),
        _ => entries.join("\n"),
    }
}

fn calls_in_flight(status: &Status) -> String {
    if status.in_flight.is_empty() {
        return String::new();
    }
    let rows = status.in_flight.iter().map(|call| {
        [
            units::duration(call.age_ns),
            call.syscall.to_string(),
            call.phase.clone(),
            call.process.to_string(),
            or_dash(call.target.as_ref()),
        ]
    });
    format!("\nCalls in flight\n{}", columns([">AGE", "CALL", "PHASE", "PROCESS", "TARGET"], rows))
}
