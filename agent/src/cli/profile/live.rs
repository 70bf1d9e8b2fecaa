//! Profiles events as they happen, for a period or for as long as a command runs.

use std::{
    io::{self, IsTerminal, Write},
    process::ExitCode,
    time::Instant,
};

use anyhow::Result;
use mountscope_model::{
    answers::{Counters, InFlight},
    event::{Process, Time},
    requests::StreamRequest,
    units,
};
use mountscope_profile::Profile;
use mountscope_terminal::output::{self, Format};

use super::Arguments;
use crate::cli::{
    Client,
    live::{Live, Step, Traced, records},
};

pub async fn run(arguments: &Arguments, client: &Client) -> Result<ExitCode> {
    let has_command = !arguments.command.is_empty();
    let with_readers = StreamRequest { counts_readers: true, ..StreamRequest::default() };
    let traced = if has_command { Traced::Command } else { Traced::Node };
    let mut live = Live::start(client, traced, with_readers).await?;
    let before = live.backend.counters().await?;
    let mut profile = Profile::new(arguments.by);
    let started = Instant::now();
    profile.cover(Time::now(), &live.status.node);
    if !has_command {
        profile.add_open_alerts(&live.status);
        output::warn(format_args!("profiling {}; Ctrl-C reports", live.describe()));
    }
    live.end_after(arguments.period);
    if let Err(code) = live.spawn(&arguments.command, Format::from_json_flag(arguments.json)) {
        return Ok(code);
    }
    let progress = |text: &str| {
        if !has_command && io::stderr().is_terminal() {
            let _ = write!(io::stderr(), "\r{text:60}\r");
        }
    };
    let whole = arguments.period.map(|period| format!(" of {period:?}")).unwrap_or_default();
    loop {
        match live.next().await? {
            Step::Lines(lines) => records(&lines).for_each(|(_, record)| profile.add(&record)),
            Step::Tick => {
                let calls = units::counted(profile.calls(), "call");
                progress(&format!("  {}s{whole}, {calls}", started.elapsed().as_secs()));
            }
            Step::Over => break,
        }
    }
    progress("");
    profile.cover(Time::now(), &live.status.node);
    match final_counters(&live, traced).await {
        Ok((after, in_flight)) => profile.close(&before, &after, in_flight),
        Err(_) => live.daemon_left = true,
    }
    while let Some(lines) = live.rest().await {
        records(&lines).for_each(|(_, record)| profile.add(&record));
    }
    let mut report = profile.finish(None);
    if live.daemon_left {
        report.notes.push(
            "The daemon stopped, so the period is cut short, and calls in flight, NFS latency \
             and the table's cost may be missing."
                .to_owned(),
        );
    }
    super::publish(&report, arguments)?;
    live.exit_code()
}

/// Fetches the counters and the calls in flight at the end of the period. If a command is profiled,
/// only its readers and calls are kept.
async fn final_counters(live: &Live, traced: Traced) -> Result<(Counters, Vec<InFlight>)> {
    let mut counters = live.backend.counters().await?;
    let mut in_flight = live.backend.status().await?.in_flight;
    // Those answers are for the whole node. Only the engine knows which processes are descendants.
    let descendants = live
        .backend
        .engine()
        .filter(|_| traced == Traced::Command)
        .map(|engine| engine.calls().descendant_pids());
    let counts =
        |process: &Process| descendants.as_ref().is_none_or(|pids| pids.contains(&process.pid));
    in_flight.retain(|call| counts(&call.process));
    counters
        .readers
        .retain(|reader| counts(&reader.process) && reader.process.pid != Some(live.status.pid));
    Ok((counters, in_flight))
}
