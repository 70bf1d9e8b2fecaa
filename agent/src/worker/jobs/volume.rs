//! The work that only kubelet's volumes need: the mode of a new mount's root, and the flush before an
//! unpublish.

use std::{os::fd::OwnedFd, thread};

use nix::unistd::{Gid, Uid, setfsgid, setfsuid};
use rustix::{
    fs::{self, Mode, OFlags},
    io::Errno,
};

use super::{errors::cannot, identity, paths, target};
use crate::worker::protocol::{Flush, Found, JobError};

/// Gives the root of a new mount this mode, and returns a warning if the server refuses. That is no
/// failure, since an export that squashes root always refuses, and its volume is of use all the same.
pub fn set_permissions(root: &OwnedFd, mode: u32) -> Option<String> {
    let wanted = Mode::from_raw_mode(mode);
    let is_set = fs::fstat(root).is_ok_and(|status| Mode::from_raw_mode(status.st_mode) == wanted);
    let errno = (!is_set).then(|| fs::chmod(paths::pinned(root), wanted))?.err()?;
    let doing = format!("give its root the mode {mode:04o} that mountPermissions asks for");
    Some(format!("the daemon {}", cannot(doing)(errno)))
}

/// Has a filesystem write all that it has cached, and waits until its server has that.
pub fn flush(job: &Flush) -> Result<(), JobError> {
    let root = target::open_mount(&job.target, &job.roots)?;
    // With nothing to write, a flush would not show whether the server is alive.
    match fs::fstatfs(&root) {
        Ok(_) | Err(Errno::NOSYS) => {}
        Err(errno) => return Err(cannot("get an answer from its server")(errno)),
    }
    if job.is_read_only {
        return Ok(());
    }
    let opened = match open_for_reading(&root) {
        Err(Errno::ACCESS) => open_as_owner(&root),
        opened => opened,
    };
    opened.and_then(fs::syncfs).map_err(cannot("flush it"))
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
