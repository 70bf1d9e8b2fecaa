//! `mountscope profile`, which reports how long mounts took and where the time went.
//!
//! The events come from `live` or from saved files, and `mountscope_profile` adds them up. `text` and `html`
//! then render the report, from the tables that `sections` builds.

mod charts;
mod findings;
mod html;
mod live;
mod sections;
mod table_cost;
mod text;
mod timeline;

use std::{
    ffi::OsString,
    fs,
    path::{Path, PathBuf},
    process::ExitCode,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use mountscope_model::answers;
use mountscope_profile::{By, Profile, Report};
use mountscope_terminal::output::{self, Closed, Paint};

use super::{Client, block_on, saved, values};

#[derive(clap::Args)]
#[command(after_help = "With no period, file or command, it runs until Ctrl-C.

Examples:
  mountscope profile --for 30s --by pod            Which pods wait for mounts?
  mountscope profile -- podman run alpine true     What do one command's mounts cost?
  journalctl -u mountscope | mountscope profile --from -
  mountscope profile --from node-*.log.gz --by node --html incident.html")]
pub struct Arguments {
    /// Profile for this long; Ctrl-C reports sooner
    #[arg(long = "for", group = "what", value_name = "DURATION", value_parser = values::positive_duration)]
    period: Option<Duration>,
    /// Read saved events, plain or gzipped, also inside a container's log, the journal or a bundle;
    /// `-` is stdin
    #[arg(long, group = "what", value_name = "FILE", num_args = 1..)]
    from: Vec<PathBuf>,
    /// Add a table of latency for each process, pod or node
    #[arg(long)]
    by: Option<By>,
    /// Also write the report as one self-contained page
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Print the report as JSON; COMMAND's output goes to stderr
    #[arg(long)]
    json: bool,
    /// Run this, follow only it and its descendants, and exit with its code
    #[arg(last = true, group = "what", value_hint = clap::ValueHint::CommandWithArguments)]
    command: Vec<OsString>,
}

pub fn run(arguments: Arguments, client: &Client) -> Result<ExitCode> {
    if let Some(page) = &arguments.html {
        check_page(page, &arguments.from)?;
    }
    if arguments.from.is_empty() {
        return block_on(live::run(&arguments, client))?;
    }
    let mut profile = Profile::new(arguments.by);
    let input = saved::read_in_order("profile", &arguments.from)?.for_each(|_, record| {
        profile.add(&record);
        Ok(())
    })?;
    let mut report = profile.finish(Some(input.tally));
    report.notes.extend(input.notes);
    publish(&report, &arguments)?;
    Ok(ExitCode::SUCCESS)
}

/// Checks the path given to `--html` before profiling begins, so that a mistake in it does not
/// waste the whole period.
fn check_page(page: &Path, inputs: &[PathBuf]) -> Result<()> {
    let problem = || format!("cannot write {}", page.display());
    let Ok(existing) = page.canonicalize() else {
        return fs::File::create_new(page)
            .and_then(|_| fs::remove_file(page))
            .with_context(problem);
    };
    ensure!(!existing.is_dir(), "{}: it is a directory", problem());
    let is_input = |input: &PathBuf| input.canonicalize().is_ok_and(|input| input == existing);
    ensure!(!inputs.iter().any(is_input), "{}: it is also the input", problem());
    Ok(())
}

/// Writes the HTML page, if one was asked for, and prints the report. Each is attempted even if the
/// other fails.
fn publish(report: &Report, arguments: &Arguments) -> Result<()> {
    let written = arguments.html.as_ref().map_or(Ok(()), |page| {
        fs::write(page, html::render(report))
            .with_context(|| format!("cannot write {}", page.display()))
    });
    let printed = if arguments.json {
        output::print(answers::json(report))
    } else {
        output::print(text::render(report, Paint::for_stdout()))
    };
    written.and(printed.or_else(|error| error.downcast::<Closed>().map(drop)))
}
