//! Flushes one of kubelet's volumes before it is unpublished.

use std::{os::fd::OwnedFd, thread};

use nix::unistd::{Gid, Uid, setfsgid, setfsuid};
use rustix::{
    fs::{self, Mode, OFlags},
    io::Errno,
};

use crate::{
    jobs::{
        errors::cannot,
        lookup::{identity, paths, target},
    },
    protocol::{Flush, Found, JobError},
};

/// Has a filesystem write all that it has cached, and waits until its server has that.
pub fn flush(job: &Flush) -> Result<Option<JobError>, JobError> {
    let root = target::open_mount(&job.target, &job.roots)?;
    // With nothing to write, a flush would not show whether the server is alive.
    match fs::fstatfs(&root) {
        Ok(_) | Err(Errno::NOSYS) => {}
        Err(errno) => return Err(cannot("get an answer from its server")(errno)),
    }
    if job.skips_sync {
        return Ok(None);
    }
    let opened = match open_for_reading(&root) {
        Err(Errno::ACCESS) => open_as_owner(&root),
        opened => opened,
    };
    let opened = opened.map_err(cannot("open it in order to flush it"))?;
    // The second flush waits for the commit of what the first has sent, and takes in the writes of a
    // caller who has joined the operation meanwhile. A neighbour may go on writing for ever.
    match fs::syncfs(&opened).and(fs::syncfs(&opened)) {
        // A soft mount gives these when the server is silent, and may still hold other writes.
        Err(errno @ (Errno::TIMEDOUT | Errno::IO)) => Err(cannot("flush it")(errno)),
        flushed => Ok(flushed.map_err(cannot("flush it")).err()),
    }
}

fn open_for_reading(directory: &OwnedFd) -> Result<OwnedFd, Errno> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
    fs::open(paths::pinned(directory), flags, Mode::empty())
}

/// A server that squashes root may let only its owner read a directory, and `syncfs` needs it open.
/// This is done on a thread of its own, because a change of ids ends a thread's tie to the daemon.
fn open_as_owner(directory: &OwnedFd) -> Result<OwnedFd, Errno> {
    let Found::File { owner: (user, group), .. } = identity::describe(directory) else {
        return Err(Errno::ACCESS);
    };
    let open = || {
        setfsgid(Gid::from_raw(group));
        setfsuid(Uid::from_raw(user));
        fs::openat(directory, ".", OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())
    };
    thread::scope(|scope| {
        let opener = thread::Builder::new().spawn_scoped(scope, open).map_err(|_| Errno::AGAIN)?;
        opener.join().unwrap_or(Err(Errno::IO))
    })
}
