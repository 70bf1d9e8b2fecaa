//! `mountscope trace`, which prints a line for each mount action as it happens, either on the whole
//! node or by one command.

mod filter;
mod line;
mod tracer;

use std::{ffi::OsString, process::ExitCode, time::Duration};

use anyhow::Result;

use self::{filter::Filter, tracer::Tracer};
use super::{
    Client,
    live::{Live, Step},
    output::{self, Closed, Paint},
    values,
};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  mountscope trace                            Everything on this node, until Ctrl-C
  mountscope trace --failed                   Only what fails
  mountscope trace --type nfs --slower 50ms   Slow NFS mounts and unmounts
  mountscope trace -- podman run alpine true  What one command does, in any namespace")]
pub struct Arguments {
    /// Stop after this long
    #[arg(long = "for", value_name = "DURATION", value_parser = values::duration, conflicts_with = "command")]
    period: Option<Duration>,
    /// Print the events as JSON lines, a line for each call; COMMAND's output goes to stderr
    #[arg(long)]
    json: bool,
    /// Run this, follow only it and its descendants, and exit with its code
    #[arg(last = true, value_hint = clap::ValueHint::CommandWithArguments)]
    command: Vec<OsString>,
    #[command(flatten, next_help_heading = "Filters (all must match)")]
    filter: Filter,
}

pub async fn run(arguments: Arguments, client: &Client) -> Result<ExitCode> {
    let has_command = !arguments.command.is_empty();
    let mut live = Live::start(client, has_command, Default::default()).await?;
    let mut tracer = Tracer::new(arguments.filter, arguments.json, Paint::for_stdout());
    if !has_command {
        output::warn(format_args!("tracing {}; Ctrl-C stops", live.describe()));
    }
    live.end_after(arguments.period);
    if let Err(code) = live.spawn(&arguments.command, arguments.json) {
        return Ok(code);
    }
    // If stdout is closed while a command is being traced, the trace goes on, so that the command
    // runs to its end.
    let print =
        async |live: &mut Live, tracer: &mut Tracer| match live.print(tracer.take_output()).await {
            Err(error) if has_command && error.is::<Closed>() => Ok(()),
            result => result,
        };
    loop {
        match live.next().await? {
            Step::Lines(lines) => tracer.add(&lines),
            Step::Tick => {
                let abandoned = live.abandoned(&mut tracer.joiner).await;
                tracer.show_unfinished(abandoned);
            }
            Step::Over => break,
        }
        print(&mut live, &mut tracer).await?;
    }
    while let Some(lines) = live.rest().await {
        tracer.add(&lines);
        print(&mut live, &mut tracer).await?;
    }
    let abandoned = live.abandoned(&mut tracer.joiner).await;
    tracer.show_unfinished(abandoned);
    print(&mut live, &mut tracer).await?;
    live.exit_code()
}
