//! The command line: a file for each command.

mod backend;
mod blocked;
mod check;
mod client;
mod describe;
mod doctor;
mod fix;
mod input;
mod list;
mod live;
mod operations;
mod profile;
mod run;
mod saved;
mod status;
mod top;
mod trace;
mod values;
mod volumes;
mod why;
mod workload;

use std::{io, path::PathBuf, process::ExitCode};

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};
use mountscope_terminal::output;

use self::client::Client;

/// The exit code that clap gives for a command line that it cannot parse.
const WRONG_USAGE: u8 = 2;

/// What is mounted, who mounts it, how long that takes, and why a mount is stuck
#[derive(Parser)]
#[command(version, max_term_width = 100)]
struct Cli {
    /// The daemon's API socket
    #[arg(
        long,
        global = true,
        env = "MOUNTSCOPE_SOCKET",
        value_name = "PATH",
        default_value = "/run/mountscope/api.sock"
    )]
    socket: PathBuf,
    /// Enter this mount namespace first, such as /proc/1/ns/mnt
    #[arg(long, global = true, env = "MOUNTSCOPE_MOUNT_NS", value_name = "PATH")]
    mount_ns: Option<PathBuf>,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the daemon: events go to stdout as JSON lines, its own log to stderr
    Run(run::Arguments),
    /// Find every unhealthy volume on this node, also inside containers, and say how to fix it
    Doctor(doctor::Arguments),
    /// Repair dead volumes in running containers, and what pods left behind; it prints a plan first
    Fix(fix::Arguments),
    /// List the processes that wait for a mount, with their pods, their calls and for how long
    Blocked(blocked::Arguments),
    /// Show each volume's space, operations, latency and errors, by pod and claim; it never hangs
    Volumes(volumes::Arguments),
    /// Show the open findings, the calls in flight, and the daemon's features and counters
    Status(output::Json),
    /// List the mounts, or those at and under PATH
    List(list::Arguments),
    /// Say whether PATH is a mount point: exit 0 for yes, 32 for no
    Check(check::Arguments),
    /// Say who mounted PATH, whether it works, what holds it, and where else it is mounted
    Why(why::Arguments),
    /// Show mounts and unmounts as they happen, a line for each
    Trace(trace::Arguments),
    /// Report how long mounts take: over a period, for a command, or from a saved stream
    Profile(profile::Arguments),
    /// Watch the findings, the volumes, the blocked processes and the mount calls in the terminal
    Top(top::Arguments),
    /// Ask the daemon to mount something (it must run with --allow-under)
    Mount(operations::MountArguments),
    /// Ask the daemon to unmount something (it must run with --allow-under)
    Umount(operations::UnmountArguments),
    /// List the requested mounts and unmounts that have not finished, and what they wait for
    Ops(output::Json),
    /// Print the JSON Schema of the events
    Schema {
        #[command(flatten)]
        json: output::Json,
        /// List every metric instead, for the generated reference
        #[arg(long, hide = true)]
        metrics: bool,
    },
    /// Print completions for a shell
    Completions { shell: clap_complete::Shell },
    /// Write the man pages into a directory
    #[command(hide = true)]
    Man { directory: PathBuf },
    /// Serve the daemon as one of its disposable workers
    #[command(hide = true)]
    Worker {
        /// Move out of the daemon's cgroup first
        #[arg(long)]
        leave_cgroup: bool,
    },
    /// Discard the output of the processes that a mount helper leaves running
    #[command(hide = true)]
    Drain,
}

pub fn main() -> ExitCode {
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        // clap prints the help by itself only if no flag is set, not even in the environment.
        // Otherwise it gives this error, whose text lists the hidden commands too.
        Err(error) if error.kind() == clap::error::ErrorKind::MissingSubcommand => {
            let help = Cli::command().render_help().to_string();
            let _ = io::Write::write_all(&mut io::stderr(), help.as_bytes());
            return ExitCode::from(WRONG_USAGE);
        }
        Err(error) => error.exit(),
    };
    output::conclude(dispatch(cli))
}

fn dispatch(Cli { socket, mount_ns, command }: Cli) -> Result<ExitCode> {
    // `run` enters the namespace by itself, after it has opened the files that it needs from this
    // one. Workers and drains inherit the namespace from the daemon.
    if let Some(namespace) = mount_ns
        .as_ref()
        .filter(|_| !matches!(command, Command::Run(_) | Command::Worker { .. } | Command::Drain))
    {
        mountscope_server::daemon::enter_namespace(namespace)?;
    }
    let client = Client::new(socket.clone());
    match command {
        Command::Run(arguments) if arguments.is_for_an_anchor() => {
            return block_on(mountscope_server::daemon::anchor::hold())?;
        }
        Command::Run(arguments) => run::run(arguments, socket, mount_ns)?,
        Command::Doctor(arguments) => return block_on(doctor::run(arguments, &client))?,
        Command::Fix(arguments) => return block_on(fix::run(arguments, &client))?,
        Command::Blocked(arguments) => block_on(blocked::run(arguments, &client))??,
        Command::Volumes(arguments) => block_on(volumes::run(arguments, &client))??,
        Command::Status(json) => block_on(status::run(json, &client))??,
        Command::List(arguments) => return block_on(list::run(arguments, &client))?,
        Command::Check(arguments) => return block_on(check::run(arguments, &client))?,
        Command::Why(arguments) => block_on(why::run(arguments, &client))??,
        Command::Trace(arguments) => return trace::run(arguments, &client),
        Command::Profile(arguments) => return profile::run(arguments, &client),
        Command::Top(arguments) => block_on(top::run(arguments, &client))??,
        Command::Mount(arguments) => block_on(operations::mount(arguments, &client))??,
        Command::Umount(arguments) => block_on(operations::unmount(arguments, &client))??,
        Command::Ops(json) => block_on(operations::list(json, &client))??,
        Command::Schema { metrics: true, .. } => {
            output::print(mountscope_model::answers::json(&mountscope_engine::metrics::FAMILIES))?
        }
        Command::Schema { metrics: false, .. } => {
            output::print(format!("{:#}\n", mountscope_model::event::schema().as_value()))?
        }
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "mountscope", &mut script);
            output::print(script)?;
        }
        Command::Man { directory } => clap_mangen::generate_to(Cli::command(), directory)?,
        Command::Worker { leave_cgroup } => mountscope_worker::serve(leave_cgroup)?,
        Command::Drain => mountscope_worker::drain::serve()?,
    }
    Ok(ExitCode::SUCCESS)
}

fn block_on<T>(work: impl Future<Output = T>) -> io::Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(work);
    runtime.shutdown_background();
    Ok(result)
}
