//! Starting children whose exit status cannot get lost.

use std::{ffi::OsString, io, os::unix::process::CommandExt, process::Command};

use nix::{
    sys::{
        prctl,
        signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction},
    },
    unistd::{fchdir, getpid, getppid, setsid},
};

use super::procfs::Procfs;

/// Resets and unblocks SIGCHLD. A process can inherit `SIG_IGN` for it, and the kernel then throws
/// the exit statuses of its children away.
/// Call it before any handler for SIGCHLD is installed.
pub fn keep_child_statuses() -> io::Result<()> {
    // SAFETY: the default action runs no code of ours.
    unsafe {
        sigaction(
            Signal::SIGCHLD,
            &SigAction::new(SigHandler::SigDfl, SaFlags::empty(), SigSet::empty()),
        )
    }?;
    Ok(SigSet::from(Signal::SIGCHLD).thread_unblock()?)
}

/// Finds a child that has exited, without reaping it. This calls libc, because nix's `waitid` fails
/// on a child that a real-time signal killed.
pub fn exited_child() -> Option<rustix::process::Pid> {
    let flags = libc::WEXITED | libc::WNOHANG | libc::WNOWAIT;
    // SAFETY: all zeros is a valid `siginfo_t`, and its pid stays zero unless waitid finds a child.
    let pid = unsafe {
        let mut status: libc::siginfo_t = std::mem::zeroed();
        libc::waitid(libc::P_ALL, 0, &raw mut status, flags);
        status.si_pid()
    };
    rustix::process::Pid::from_raw(pid)
}

/// A command that runs this program again, even if its file has been moved or replaced. The child
/// has procfs as its working directory.
pub fn own_program(procfs: &Procfs) -> Command {
    let mut command = Command::new("self/exe");
    // These variables configure this process, and some hold secrets. They are not passed on, since a
    // descendant such as a FUSE server would keep them for as long as it runs.
    let is_private = |name: &OsString| {
        ["OTEL_", "MOUNTSCOPE_", "NOTIFY_SOCKET", "WATCHDOG_"]
            .iter()
            .any(|start| name.as_encoded_bytes().starts_with(start.as_bytes()))
    };
    std::env::vars_os()
        .map(|(name, _)| name)
        .filter(is_private)
        .for_each(|name| _ = command.env_remove(name));
    let directory = procfs.directory();
    // SAFETY: fchdir is async-signal-safe, and the closure keeps the descriptor open.
    unsafe { command.arg0("mountscope").pre_exec(move || Ok(fchdir(&directory)?)) };
    command
}

/// Gives the child a session of its own, and has the kernel kill it when the calling thread ends.
/// The child's own children inherit the session, but are not killed.
pub fn tie_to_this_thread(command: &mut Command) -> &mut Command {
    let parent = getpid();
    let prepare = move || {
        setsid()?;
        prctl::set_pdeathsig(Signal::SIGKILL)?;
        if getppid() == parent { Ok(()) } else { Err(io::ErrorKind::BrokenPipe.into()) }
    };
    // SAFETY: the closure makes only async-signal-safe calls, and does not allocate.
    unsafe { command.pre_exec(prepare) }
}
