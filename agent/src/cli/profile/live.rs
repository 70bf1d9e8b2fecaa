//! Profiles events as they happen, for a period or for as long as a command runs.

use std::{
    io::{self, IsTerminal, Write},
    process::ExitCode,
    time::Instant,
};

use anyhow::Result;

use super::Arguments;
use crate::{
    answers::{Counters, InFlight},
    cli::{
        Client,
        live::{Live, Step, records},
        output,
    },
    engine::Handle,
    event::{Process, Time},
    profile::Profile,
    services::StreamRequest,
    units,
};

pub async fn run(arguments: &Arguments, client: &Client) -> Result<ExitCode> {
    let has_command = !arguments.command.is_empty();
    let with_readers = StreamRequest { counts_readers: true, ..StreamRequest::default() };
    let mut live = Live::start(client, has_command, with_readers).await?;
    let before = live.backend.counters().await?;
    let (mut profile, started) = (Profile::new(arguments.by), Instant::now());
    profile.cover(Time::now(), &live.status.node);
    if !has_command {
        output::warn(format_args!("profiling {}; Ctrl-C reports", live.describe()));
    }
    live.end_after(arguments.period);
    if let Err(code) = live.spawn(&arguments.command, arguments.json) {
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
    match last_look(&live, has_command).await {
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

/// Fetches the counters and the calls in flight at the end of the period. With `only_followed`,
/// readers and calls are kept only if they belong to the profiled command.
async fn last_look(live: &Live, only_followed: bool) -> Result<(Counters, Vec<InFlight>)> {
    let mut counters = live.backend.counters().await?;
    let mut in_flight = live.backend.status().await?.in_flight;
    // Those answers are for the whole node. Only the engine knows which processes are followed.
    let followed = live.backend.engine().filter(|_| only_followed).map(Handle::followed_pids);
    let counts = |process: &Process| followed.as_ref().is_none_or(|it| it.contains(&process.pid));
    in_flight.retain(|call| counts(&call.process));
    counters.readers.retain(|it| counts(&it.process) && it.process.pid != Some(live.status.pid));
    Ok((counters, in_flight))
}
