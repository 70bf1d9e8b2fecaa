//! The worker's side: takes jobs from stdin, one at a time. Its working directory is procfs.

mod filesystem;
mod helper;
mod holders;
mod mount;
mod overlay;
mod paths;
mod unmount;

use std::{
    fmt::Display,
    io::{self, BufRead, Write},
    os::{fd::AsFd, unix::net::UnixStream},
};

use rustix::{fs::Mode, io::Errno};

use super::protocol::{Job, JobError, Message, Reply};

type Outcome = Result<Reply, JobError>;

/// The way back to the daemon.
struct Channel(UnixStream);

impl Channel {
    /// If the daemon has gone, this process is about to be killed.
    fn send(&self, message: &Message) {
        let mut line = serde_json::to_vec(message).unwrap_or_default();
        line.push(b'\n');
        let _ = (&self.0).write_all(&line);
    }
}

pub fn serve() -> io::Result<()> {
    crate::sys::process::keep_child_statuses()?;
    // It was started as `exe`, which tells a reader of events nothing.
    nix::sys::prctl::set_name(super::NAME)?;
    rustix::process::umask(Mode::from_raw_mode(0o022));
    let channel = Channel(io::stdin().as_fd().try_clone_to_owned()?.into());
    for line in io::stdin().lock().lines() {
        let outcome = match serde_json::from_str(&line?)? {
            Job::Follow(path) => paths::follow(&path),
            Job::Resolve { path, roots } => {
                paths::resolve(&path, &roots).map(paths::Resolved::into_reply)
            }
            Job::Locate { target, roots } => {
                paths::locate(&target, &roots).map(paths::Resolved::into_reply)
            }
            Job::Propagate { target, propagation } => {
                mount::finish(propagation, || paths::open(&target))
            }
            Job::Mount { spec, target, roots } => mount::mount(&spec, &target, &roots, &channel),
            Job::Unmount { target, how, only_id } => {
                unmount::unmount(&target, how, only_id, &channel)
            }
            Job::Remove(target) => unmount::remove(&target),
            Job::Probe(target) => paths::probe(&target),
            Job::FindOpenFiles(mounts) => Ok(holders::open_files(&mounts)),
            Job::FindMappedFiles(mounts) => Ok(holders::mapped_files(&mounts)),
            Job::FindCopies(wanted) => Ok(holders::copies(&wanted)),
            Job::FindDevice(path) => holders::device(&path),
            Job::FindRpcWaiters => Ok(holders::any_waits_for_rpc()),
        };
        channel.send(&Message::Finished(outcome));
    }
    Ok(())
}

fn refusal(errno: Errno, doing: impl Display, detail: Option<&str>) -> JobError {
    let errno = nix::errno::Errno::from_raw(errno.raw_os_error());
    let detail = detail
        .filter(|detail| !detail.is_empty())
        .map(|detail| format!(": {detail}"))
        .unwrap_or_default();
    JobError::Refused {
        code: format!("{errno:?}"),
        message: format!("cannot {doing}: {} ({errno:?}){detail}", errno.desc()),
    }
}

/// For `map_err`: says what could not be done.
fn cannot(doing: impl Display) -> impl FnOnce(Errno) -> JobError {
    move |errno| refusal(errno, doing, None)
}
