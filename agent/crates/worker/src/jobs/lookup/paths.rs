//! Resolves and opens paths so that they cannot lead out of the allowed directories (`roots`).
//!
//! Symlinks are resolved here, one component at a time, and the result is then opened with no
//! symlink allowed. If someone swaps a link in between the two steps, that open fails.

use std::{
    collections::VecDeque,
    os::fd::{AsFd, AsRawFd, OwnedFd},
};

use mountscope_model::{event::Text, table::path};
use rustix::{
    fs::{self, AtFlags, CWD, Mode, OFlags, ResolveFlags, StatxFlags},
    io::Errno,
};

use super::identity;
use crate::{
    jobs::errors::cannot,
    protocol::{JobError, ReplanReason},
};

/// The most symlinks that one path may lead through. The kernel has the same limit.
const MAX_LINKS: usize = 40;

/// What a walk does once a symlink has led it into another mount.
#[derive(Clone, Copy, Eq, PartialEq)]
enum InOtherMount {
    Continue,
    Stop,
}

pub struct Resolved {
    pub path: Text,
    pub ends_in_symlink: bool,
}

/// Opens `path` with `O_PATH`, which does not open the file in its filesystem. Fails with ELOOP if
/// any component is a symlink.
pub fn open(path: &[u8]) -> Result<OwnedFd, Errno> {
    open_in(CWD, path)
}

pub fn open_in(directory: impl AsFd, path: &[u8]) -> Result<OwnedFd, Errno> {
    fs::openat2(
        directory,
        path,
        OFlags::PATH | OFlags::CLOEXEC,
        Mode::empty(),
        ResolveFlags::NO_SYMLINKS,
    )
}

/// The directory that `path` is in, and its name there.
pub fn open_parent(path: &[u8]) -> Result<(OwnedFd, &[u8]), Errno> {
    let name = path::components(path).next_back().ok_or(Errno::BUSY)?;
    Ok((open(path::parent(path).ok_or(Errno::BUSY)?)?, name))
}

/// The id of the mount that `name` in `directory` is on. A symlink is not followed.
pub fn mount_id_at(directory: impl AsFd, name: &[u8]) -> Result<u32, Errno> {
    let quietly = AtFlags::SYMLINK_NOFOLLOW | AtFlags::NO_AUTOMOUNT | AtFlags::STATX_DONT_SYNC;
    let status = fs::statx(&directory, name, quietly, StatxFlags::empty());
    let from_procfs = |_| identity::mount_id_from_procfs(open_in(&directory, name)?);
    status.map(|status| status.stx_mnt_id as u32).or_else(from_procfs)
}

/// A path that leads to an open handle, whatever happens to its name. It is relative to procfs,
/// which is the worker's working directory.
pub fn pinned(handle: &OwnedFd) -> String {
    format!("self/fd/{}", handle.as_raw_fd())
}

/// Resolves the symlinks in `written`, and fails if they lead out of `roots`. Components that do
/// not exist are kept as they are.
pub fn resolve(written: &Text, roots: &[Text]) -> Result<Resolved, JobError> {
    walk(written, roots, InOtherMount::Continue)
}

/// As [`resolve`], but stops resolving once a symlink has led into another mount. That mount may be
/// hung, so the daemon must first move the operation into that mount's work queue.
fn locate(written: &Text, roots: &[Text]) -> Result<Resolved, JobError> {
    walk(written, roots, InOtherMount::Stop)
}

fn walk(
    written: &Text,
    roots: &[Text],
    in_other_mount: InOtherMount,
) -> Result<Resolved, JobError> {
    let is_inside = |path: &[u8]| roots.iter().any(|root| path::is_at_or_under(path, root));
    let failed = || cannot(format!("look up {written}"));
    let outside = || JobError::Outside(written.clone());
    // Most paths hold no symlink, and one call proves it.
    if is_inside(written) && matches!(open(written), Ok(_) | Err(Errno::NOENT)) {
        return Ok(Resolved { path: written.clone(), ends_in_symlink: false });
    }
    let mut pending: VecDeque<Vec<u8>> = path::components(written).map(Vec::from).collect();
    let mut at = Resolved { path: "/".into(), ends_in_symlink: false };
    let mut links = 0;
    let mut mount_of_first_link = None;
    while let Some(name) = pending.pop_front() {
        if name == b".." {
            at.path = Text::copy(path::parent(&at.path).unwrap_or(b"/"));
            continue;
        }
        let next = path::join(&at.path, [&*name]);
        // The roots hold no symlinks, so the components on the way down to one need no check.
        if roots.iter().any(|root| path::is_at_or_under(root, &next)) {
            at.path = next;
            continue;
        }
        if !is_inside(&next) {
            return Err(outside());
        }
        let directory = open(&at.path);
        let mount =
            directory.as_ref().ok().and_then(|directory| identity::mount_id(directory).ok());
        if links == 0 {
            mount_of_first_link = mount;
        } else if in_other_mount == InOtherMount::Stop
            && mount.is_some_and(|mount| Some(mount) != mount_of_first_link)
            && pending.iter().all(|name| name != b"..")
        {
            at.path = path::join(&next, pending.iter().map(Vec::as_slice));
            break;
        }
        match directory.and_then(|directory| fs::readlinkat(directory, &*name, Vec::new())) {
            Ok(_) if links == MAX_LINKS => return Err(failed()(Errno::LOOP)),
            Ok(link) => {
                links += 1;
                at.ends_in_symlink |= pending.is_empty();
                for name in path::components(link.as_bytes()).rev() {
                    pending.push_front(name.into());
                }
                if link.as_bytes().starts_with(b"/") {
                    at.path = "/".into();
                }
            }
            Err(Errno::INVAL | Errno::NOENT | Errno::NOTDIR) => at.path = next,
            Err(Errno::LOOP) => return Err(outside()),
            Err(errno) => return Err(failed()(errno)),
        }
    }
    if is_inside(&at.path) { Ok(at) } else { Err(outside()) }
}

/// Returns the error for a target in which [`open`] has met a symlink. Normally that is a
/// [`ReplanReason`], which tells the daemon which path to lock instead.
pub fn redirect_target(written: &Text, roots: &[Text]) -> JobError {
    match locate(written, roots) {
        Ok(Resolved { path, ends_in_symlink }) if path != *written => {
            JobError::Replan(ReplanReason::Target { path, ends_in_symlink })
        }
        // The symlink has gone again, so someone is swapping it in and out.
        Ok(_) => JobError::Outside(written.clone()),
        Err(error) => error,
    }
}

/// Opens the sources of a mount. If one has a symlink in it, the daemon hears where they all lead,
/// because it must first wait for the earlier operations on those paths.
pub fn open_sources(
    written: &[Text],
    roots: &[Text],
) -> Result<Vec<Result<OwnedFd, Errno>>, JobError> {
    let opened: Vec<_> = written.iter().map(|source| open(source)).collect();
    let Some(linked) = opened.iter().position(|source| matches!(source, Err(Errno::LOOP))) else {
        return Ok(opened);
    };
    let real = written.iter().map(|source| Ok(locate(source, roots)?.path));
    let real = real.collect::<Result<Vec<Text>, JobError>>()?;
    Err(if real == written {
        JobError::Outside(written[linked].clone())
    } else {
        JobError::Replan(ReplanReason::Sources(real))
    })
}

/// As [`cannot`], for a path that has been resolved already. ELOOP then means that someone has just
/// swapped a symlink in, which is refused as leading outside.
pub fn unless_swapped(
    path: &Text,
    doing: impl std::fmt::Display,
) -> impl FnOnce(Errno) -> JobError {
    move |errno| {
        if errno == Errno::LOOP { JobError::Outside(path.clone()) } else { cannot(doing)(errno) }
    }
}

/// The path that an open handle has now.
pub fn of_handle(handle: &OwnedFd) -> Result<Text, Errno> {
    Ok(fs::readlink(pinned(handle), Vec::new())?.into_bytes().into())
}

/// Has the kernel resolve a path. Unlike [`resolve`], this is not confined to the allowed
/// directories.
pub fn follow(written: &Text) -> Result<Text, JobError> {
    let handle = fs::open(&**written, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())
        .map_err(cannot("follow it"))?;
    of_handle(&handle).map_err(cannot("read where it leads"))
}
