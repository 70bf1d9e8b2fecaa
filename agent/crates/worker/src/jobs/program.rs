//! Runs another program, such as a mount helper, so that neither its status nor its children get lost.

use std::{
    fs,
    io::{self, PipeReader, Read},
    os::{
        fd::{AsFd, OwnedFd},
        unix::fs::MetadataExt,
    },
    path::PathBuf,
    process::Command,
};

use mountscope_sys::process;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use rustix::{
    fs::{OFlags, fcntl_setfl},
    process::{
        Pid, PidfdFlags, Signal, WaitId, WaitIdOptions, WaitIdStatus, kill_process_group,
        pidfd_open, set_parent_process_death_signal, waitid,
    },
};

use super::channel::Channel;
use crate::drain;

/// Where mount(8) looks for helpers. PATH comes after them.
const DIRECTORIES: [&str; 4] = ["/sbin", "/usr/sbin", "/sbin/fs.d", "/sbin/fs"];
/// How much of a program's output is kept. It is the end, since the reason for a failure comes
/// last.
const MAX_OUTPUT_BYTES: usize = 4096;

pub struct Ended {
    status: WaitIdStatus,
    /// The last whole lines of its stdout and stderr together.
    pub output: Vec<u8>,
}

impl Ended {
    pub fn code(&self) -> Option<i32> {
        self.status.exit_status()
    }

    /// Says how the program ended, such as "exited with code 32".
    pub fn outcome(&self) -> String {
        match (self.code(), self.status.terminating_signal()) {
            (Some(code), _) => format!("exited with code {code}"),
            (None, signal) => format!("was killed by signal {}", signal.unwrap_or_default()),
        }
    }
}

pub fn find(name: &str) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let in_path = std::env::split_paths(&path).filter(|directory| directory.is_absolute());
    let directories = DIRECTORIES.iter().map(PathBuf::from).chain(in_path);
    directories.map(|directory| directory.join(name)).find(|candidate| {
        fs::metadata(candidate).is_ok_and(|file| file.is_file() && file.mode() & 0o111 != 0)
    })
}

/// Fails with `BrokenPipe` if the daemon exits while the program runs.
pub fn run(command: &mut Command, channel: &Channel) -> io::Result<Ended> {
    let (reader, writer) = io::pipe()?;
    let _hold = drain::start(&reader)?;
    // The command keeps its copies of the writer, so the pipe does not end while it is polled.
    command.current_dir("/").stdout(writer.try_clone()?).stderr(writer);
    let pid = Pid::from_child(&process::tie_to_this_thread(command).spawn()?);
    channel.report_program(pid);
    let pidfd = pidfd_open(pid, PidfdFlags::empty())?;
    // While the program runs, this worker must outlive the daemon, so that it can kill the
    // program's process group. Otherwise the program's children could still mount later.
    set_parent_process_death_signal(None)?;
    let output = read_until_exit(reader, pid, &pidfd);
    set_parent_process_death_signal(Some(Signal::KILL))?;
    let output = output?;
    let status = waitid(WaitId::PidFd(pidfd.as_fd()), WaitIdOptions::EXITED)?;
    Ok(Ended { status: status.ok_or(io::ErrorKind::NotFound)?, output })
}

/// Collects the program's output until it exits. This does not wait for the end of the pipe, which
/// a child of the program may hold open for ever. If the daemon exits first, the program's whole
/// process group is killed.
fn read_until_exit(mut pipe: PipeReader, pid: Pid, pidfd: &OwnedFd) -> io::Result<Vec<u8>> {
    // No job arrives while one is being done, so stdin becomes ready only when the daemon has gone.
    let jobs = io::stdin();
    fcntl_setfl(&pipe, OFlags::NONBLOCK)?;
    let mut kept = Vec::new();
    let mut buffer = vec![0; 64 * 1024];
    let mut was_cut = false;
    loop {
        let mut watched = [
            PollFd::new(pidfd.as_fd(), PollFlags::POLLIN),
            PollFd::new(pipe.as_fd(), PollFlags::POLLIN),
            PollFd::new(jobs.as_fd(), PollFlags::POLLIN),
        ];
        let exited =
            poll(&mut watched, PollTimeout::NONE).is_ok() && watched[0].any() == Some(true);
        if !exited && watched[2].any() == Some(true) {
            kill_process_group(pid, Signal::KILL)?;
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        let length = pipe.read(&mut buffer).unwrap_or(0);
        kept.extend_from_slice(&buffer[..length]);
        was_cut |= kept.drain(..kept.len().saturating_sub(MAX_OUTPUT_BYTES)).len() > 0;
        if exited {
            break;
        }
    }
    // Drop the first, partial line. The cut may have gone through a secret, whose rest would no
    // longer be recognised and masked.
    let start =
        if was_cut { kept.iter().position(|byte| *byte == b'\n').unwrap_or(kept.len()) } else { 0 };
    Ok(kept.split_off(start))
}
