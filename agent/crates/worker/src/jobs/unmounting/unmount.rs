//! Unmounts a mount without first asking its server anything, since the server may be dead.
//!
//! It also flushes disks. The unmount alone does not do that if another namespace keeps the
//! filesystem alive.

use std::os::fd::OwnedFd;

use mountscope_model::event::Text;
use mountscope_sys::mount_api::Reach;
use rustix::{
    fs::{self, FileType, Mode, OFlags},
    io::Errno,
    mount::{self, UnmountFlags},
};

use crate::{
    jobs::{
        errors::{cannot, refusal},
        lookup::{identity, paths, target},
        mounting::attributes,
    },
    leftover_workers,
    protocol::{ExpectedTarget, FlushFailure, JobError, Unmount},
};

pub fn unmount(job: &Unmount) -> Result<Vec<FlushFailure>, JobError> {
    let path = &job.target.path;
    let how = job.how;
    let failed = |errno: Errno| {
        // Most failures come from a path that has changed. If so, report that instead, so that the
        // daemon plans again.
        if errno != Errno::BUSY
            && let Err(changed) = target::confirm(&job.target, &job.roots)
        {
            return changed;
        }
        let hint =
            (errno == Errno::BUSY).then(|| format!("`mountscope why {path}` names what holds it"));
        refusal(errno, format_args!("unmount {path}"), hint.as_deref())
    };
    let (parent, name) = paths::open_parent(path).map_err(failed)?;
    // Even opening the root of a stale NFS mount asks its server. So for a remote mount the daemon
    // has just had the kernel confirm the path, and only the other kinds are identified here.
    if !job.is_remote {
        let id = paths::mount_id_at(&parent, name).map_err(failed)?;
        if job.target.location.is_none_or(|location| location.mount != id) {
            return Err(failed(Errno::AGAIN));
        }
    }
    // While we hold the root open, a lazy unmount's syscall returns at once. The teardown then
    // happens when the handle is dropped.
    let root = how.lazy.then(|| paths::open_in(&parent, name));
    let may_take_long = (job.may_tear_down && !how.lazy) || !job.flush.is_empty();
    let _marker = may_take_long.then(|| leftover_workers::Unmounting::mark(path));
    let (copies, mut failures) = keep_for_flush(&job.flush);

    let mut flags = UnmountFlags::NOFOLLOW;
    flags.set(UnmountFlags::FORCE, how.force);
    flags.set(UnmountFlags::DETACH, how.lazy);
    mount::unmount([paths::pinned(&parent).as_bytes(), b"/", name].concat(), flags)
        .map_err(failed)?;
    drop(parent);
    failures.extend(copies.into_iter().filter_map(|(target, copy)| flush(&target, Ok(copy))));
    drop(root);
    Ok(failures)
}

/// Makes a private copy of each mount, through which its filesystem is flushed once nobody here can
/// write to it any more. A mount that cannot be copied, being unbindable, is flushed right away.
fn keep_for_flush(mounts: &[ExpectedTarget]) -> (Vec<(Text, OwnedFd)>, Vec<FlushFailure>) {
    let mut copies = Vec::new();
    let mut failures = Vec::new();
    for expected in mounts {
        let root = target::open_mount(expected, &[]);
        match root.as_ref().ok().and_then(|root| attributes::clone(root, Reach::Mount).ok()) {
            Some(copy) => copies.push((expected.path.clone(), copy)),
            None => failures.extend(flush(&expected.path, root)),
        }
    }
    (copies, failures)
}

fn flush(target: &Text, root: Result<OwnedFd, JobError>) -> Option<FlushFailure> {
    let sync = |root: OwnedFd| {
        // Opening anything else, such as a device node that was bound, would reach its driver.
        if !matches!(
            identity::file_type(&root),
            Some(FileType::Directory | FileType::RegularFile) | None
        ) {
            return Err(Errno::NOTDIR);
        }
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
        fs::syncfs(fs::open(paths::pinned(&root), flags, Mode::empty())?)
    };
    let error =
        root.and_then(|root| sync(root).map_err(cannot(format_args!("flush {target}")))).err()?;
    Some(FlushFailure { target: target.clone(), cause: error.to_string() })
}
