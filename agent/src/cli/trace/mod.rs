//! `mountscope trace`, which prints a line for each mount action as it happens, either on the whole
//! node or by one command. It also prints those that the daemon remembers, or that a saved stream has.

mod filter;
mod headings;
mod line;
mod past;
mod tracer;

use std::{ffi::OsString, path::PathBuf, process::ExitCode, time::Duration};

use anyhow::{Result, bail};
use mountscope_model::{event::Time, requests::StreamRequest};
use mountscope_terminal::output::{self, Closed, Format, Paint};

use self::{filter::Filter, line::Layout, tracer::Tracer};
use super::{
    Client, block_on,
    live::{Live, Step, Traced},
    values,
};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  mountscope trace                            Everything on this node, until Ctrl-C
  mountscope trace --since 1h --for 0         What the daemon remembers of the last hour
  mountscope trace --from node.log.gz         A saved stream
  mountscope trace --failed                   Only what fails
  mountscope trace --type nfs --slower 50ms   Slow NFS mounts and unmounts
  mountscope trace -- podman run alpine true  What one command does, in any namespace")]
pub struct Arguments {
    /// Stop after this long
    #[arg(long = "for", value_name = "DURATION", value_parser = values::duration, conflicts_with = "command")]
    period: Option<Duration>,
    /// Begin with the past events since then: a duration such as 1h, the latest 19:00 in UTC, or a time in RFC 3339
    #[arg(long, value_name = "DURATION|TIME", value_parser = values::past_time, conflicts_with = "command")]
    since: Option<Time>,
    /// Read saved events, plain or gzipped, also inside a container's log, the journal or a bundle;
    /// `-` is stdin
    #[arg(long, value_name = "FILE", num_args = 1.., conflicts_with_all = ["command", "period"])]
    from: Vec<PathBuf>,
    /// With --from, print the events as they come, unsorted and with any repeats, for a pipe that does not end
    #[arg(long, requires = "from")]
    follow: bool,
    /// Print the events as JSON lines, a line for each call; COMMAND's output goes to stderr
    #[arg(long)]
    json: bool,
    /// Run this, follow only it and its descendants, and exit with its code
    #[arg(last = true, value_hint = clap::ValueHint::CommandWithArguments)]
    command: Vec<OsString>,
    #[command(flatten, next_help_heading = "Filters (all must match)")]
    filter: Filter,
}

pub fn run(arguments: Arguments, client: &Client) -> Result<ExitCode> {
    if arguments.from.is_empty() {
        return block_on(follow(arguments, client))?;
    }
    past::run(arguments)?;
    Ok(ExitCode::SUCCESS)
}

async fn follow(arguments: Arguments, client: &Client) -> Result<ExitCode> {
    let has_command = !arguments.command.is_empty();
    let wanted = StreamRequest { since: arguments.since, ..StreamRequest::default() };
    let traced = if has_command { Traced::Command } else { Traced::Node };
    let mut live = Live::start(client, traced, wanted).await?;
    match live.status.history.filter(|_| live.backend.engine().is_none()) {
        _ if arguments.since.is_none() => {}
        Some(reach) => output::warn(format_args!("the daemon's history reaches {reach}")),
        None => bail!("--since needs a running daemon: without one, use --from with its saved log"),
    }
    let format = Format::from_json_flag(arguments.json);
    let layout = Layout {
        paint: Paint::for_stdout(),
        is_of_the_past: arguments.since.is_some(),
        node_width: None,
    };
    let mut tracer = Tracer::new(arguments.filter, format, layout);
    if !has_command && arguments.period != Some(Duration::ZERO) {
        output::warn(format_args!("tracing {}; Ctrl-C stops", live.describe()));
    }
    live.end_after(arguments.period);
    if let Err(code) = live.spawn(&arguments.command, format) {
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
