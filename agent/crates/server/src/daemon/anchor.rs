//! `--anchor`: runs the daemon as a child, and stays behind in the container's mount namespace.
//!
//! A container runtime starts the command of `kubectl exec` in the namespaces that the container's first
//! process has at that moment. If that were the daemon, the command would be looked for on the host,
//! where this program is not installed.

use std::{
    env,
    os::unix::process::ExitStatusExt,
    process::{Command, ExitCode},
};

use anyhow::{Context, Result};
use mountscope_sys::process;
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};

use super::signals::Signals;

/// Is set for the child, which has the same arguments.
const IS_ANCHORED: &str = "MOUNTSCOPE_IS_ANCHORED";

pub fn is_anchored() -> bool {
    env::var_os(IS_ANCHORED).is_some()
}

/// Starts the daemon, passes on each request to end, and exits as the daemon does.
pub async fn hold() -> Result<ExitCode> {
    process::keep_child_statuses()?;
    let mut signals = Signals::catch()?;
    let mut command = Command::new(env::current_exe()?);
    process::tie_to_this_thread(command.args(env::args_os().skip(1)).env(IS_ANCHORED, "1"));
    let mut daemon =
        tokio::process::Command::from(command).spawn().context("cannot start the daemon")?;
    let pid = Pid::from_raw(daemon.id().context("the daemon has no pid")?.cast_signed());
    let status = loop {
        tokio::select! {
            status = daemon.wait() => break status?,
            () = signals.end() => kill(pid, Signal::SIGTERM)?,
        }
    };
    // A shell reports the death by a signal in the same way.
    let code = status.code().or(status.signal().map(|signal| 128 + signal));
    Ok(code.map_or(ExitCode::FAILURE, |code| ExitCode::from(code as u8)))
}
