//! `mountscope status`: prints the daemon's features, counters, open alerts and calls in flight.

use std::fmt::{Display, Write};

use anyhow::Result;
use mountscope_model::{answers::Status, units};

use super::{
    Client,
    output::{Json, columns, harmless, or_dash},
};

/// How many of an alert's mounts or waiting processes are printed. `--json` shows more.
const MAX_SHOWN: usize = 8;

pub async fn run(json: Json, client: &Client) -> Result<()> {
    json.print(&client.get("/v1/status").await?, render)
}

/// Formats a labelled line with the first few items of a list, or nothing if the list is empty.
fn some_of(label: &str, all: Option<&[impl Display]>) -> String {
    let Some(all @ [_, ..]) = all else { return String::new() };
    let mut names: Vec<String> = all.iter().take(MAX_SHOWN).map(ToString::to_string).collect();
    names.extend((all.len() > MAX_SHOWN).then(|| format!("and {} more", all.len() - MAX_SHOWN)));
    format!("  {label:<8} {}\n", harmless(&names.join(", ")))
}

fn render(status: Status) -> String {
    let mut text = format!(
        "mountscope {} on {}, pid {}\n\n",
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
    text.push_str(if status.alerts.is_empty() { "\nNo alerts are open.\n" } else { "\nAlerts\n" });
    for open in &status.alerts {
        let _ = writeln!(
            text,
            "{}, since {}\n  {}",
            open.alert.kind,
            open.since,
            harmless(&open.message)
        );
        let facts = &open.alert.facts;
        text.push_str(&some_of("Mounts", facts.targets.as_deref()));
        let pods: Vec<String> =
            facts.pods.iter().flatten().map(super::findings::pod_name).collect();
        text.push_str(&some_of("Pods", Some(&pods)));
        text.push_str(&some_of("Waiting", facts.waiters.as_deref()));
    }
    text.push_str(&super::findings::unchecked(&status.unchecked));
    if !status.in_flight.is_empty() {
        let rows = status.in_flight.iter().map(|call| {
            [
                units::duration(call.age_ns),
                call.syscall.to_string(),
                call.phase.clone(),
                call.process.to_string(),
                or_dash(call.target.as_ref()),
            ]
        });
        let _ = write!(
            text,
            "\nCalls in flight\n{}",
            columns([">AGE", "CALL", "PHASE", "PROCESS", "TARGET"], rows)
        );
    }
    text
}
