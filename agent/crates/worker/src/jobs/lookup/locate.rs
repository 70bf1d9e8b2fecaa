//! Looks for symlinks and mount points among the names below a mount's root, as gently as possible.
//!
//! Any handle in a mount makes its unmount fail, and any lookup can hang. So the kernel's cache is tried
//! first, the walk stops in front of another mount, and only one worker at a time asks a filesystem.

use std::os::fd::OwnedFd;

use mountscope_model::{event::Text, table::path};
use mountscope_sys::procfs::Procfs;
use rustix::{
    fs::{self, CWD, FileType, Mode, OFlags, ResolveFlags},
    io::Errno,
};

use super::{
    identity,
    places::{self, Fallback},
};
use crate::{
    findings::{Place, WalkEnd},
    jobs::{channel::Channel, errors::cannot, health::lock},
    protocol::{JobError, Locate},
};

/// Without `O_DIRECTORY`, opening the last name of a path this way triggers no automount.
const HANDLE: OFlags = OFlags::PATH.union(OFlags::CLOEXEC);
/// A lookup in the cache also fails whenever anything on the node is mounted or unmounted meanwhile.
const MAX_CACHE_TRIES: usize = 4;

/// Whether a lookup may go to the filesystem. If not, one that would have to fails with EAGAIN.
#[derive(Clone, Copy, Eq, PartialEq)]
enum Reach {
    Cache,
    Filesystem,
}

pub fn locate(job: &Locate, procfs: &Procfs, channel: &Channel) -> Result<WalkEnd, JobError> {
    let place = &job.place;
    let failed = || cannot(format!("look up the path in {}", place.target));
    if job.has_no_children || job.is_spared {
        match check_without_holding(job) {
            Ok(end) => return Ok(end),
            Err(Errno::AGAIN) if job.is_spared => return Ok(WalkEnd::NotCached),
            Err(_) => {}
        }
    }
    let root = open_cached(place, &place.target);
    match root.and_then(|root| walk_in_cache(job, root)) {
        Err(Errno::AGAIN) => {}
        Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => return Ok(WalkEnd::OtherMount),
        walked => return walked.map_err(failed()),
    }
    let Some(dev) = job.may_ask else { return Ok(WalkEnd::NotCached) };
    let _lock = lock::await_lock(dev, procfs, channel);
    let _marker = lock::mark_waiting(procfs, channel);
    let walked = if job.is_remote {
        // A worker that hangs in a clone does not keep the mount itself from being unmounted.
        places::open_clone(place, Fallback::Fail)
            .and_then(|root| walk(job, root, Reach::Filesystem))
    } else {
        places::open(place).and_then(|root| walk(job, root, Reach::Filesystem))
    };
    match walked {
        Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => Ok(WalkEnd::OtherMount),
        walked => walked.map_err(failed()),
    }
}

/// Finds out from the cache that the path has no symlink, without holding any mount on it. The kernel
/// takes a reference only where a cached walk ends, so this one climbs back to the root.
/// Fails with ELOOP at a symlink, and with EAGAIN at a name that is not cached.
fn check_without_holding(job: &Locate) -> Result<WalkEnd, Errno> {
    let whole = path::join(&job.place.target, job.names.iter().map(|name| &**name));
    let round_trip = path::join(&whole, path::components(&whole).map(|_| &b".."[..]));
    match open_cached(&job.place, &round_trip) {
        Err(Errno::NOENT | Errno::NOTDIR) => Ok(WalkEnd::NoDirectory),
        opened => opened.map(|_| WalkEnd::Exists),
    }
}

fn walk_in_cache(job: &Locate, root: OwnedFd) -> Result<WalkEnd, Errno> {
    if identity::mount_id(&root)? != job.place.id {
        return Ok(WalkEnd::OtherMount);
    }
    walk(job, root, Reach::Cache)
}

fn walk(job: &Locate, mut at: OwnedFd, reach: Reach) -> Result<WalkEnd, Errno> {
    for (index, name) in job.names.iter().enumerate() {
        at = match open_name(&at, name, reach) {
            Err(Errno::NOENT | Errno::NOTDIR | Errno::NAMETOOLONG) => {
                return Ok(WalkEnd::NoDirectory);
            }
            Err(Errno::XDEV) => return Ok(WalkEnd::OtherMount),
            opened => opened?,
        };
        if identity::file_type(&at) == Some(FileType::Symlink) {
            // Nothing reads a symlink from the cache alone.
            if reach == Reach::Cache {
                return Err(Errno::AGAIN);
            }
            let link = fs::readlinkat(&at, "", Vec::new())?.into_bytes().into();
            return Ok(WalkEnd::Symlink { index, link });
        }
    }
    Ok(if identity::is_directory(&at) { WalkEnd::Exists } else { WalkEnd::NoDirectory })
}

/// Opens one name of a directory. Fails with EXDEV if it is a mount point.
fn open_name(directory: &OwnedFd, name: &Text, reach: Reach) -> Result<OwnedFd, Errno> {
    let open = |path: &[u8], how| {
        fs::openat2(directory, path, HANDLE | OFlags::NOFOLLOW, Mode::empty(), how)
    };
    let from_cache = || open(name, ResolveFlags::NO_XDEV | ResolveFlags::CACHED);
    // The cache refuses a mount point just as it does a name that it lacks, and a real lookup would hold
    // that mount for a moment. But only a mount point can be entered and left again within the cache.
    let round_trip = path::join(name, [&b".."[..]]);
    let can_be_entered = || {
        let entered = open(&round_trip, ResolveFlags::NO_SYMLINKS | ResolveFlags::CACHED);
        matches!(entered, Ok(_) | Err(Errno::NOTDIR))
    };
    let cached = retrying(|| match from_cache() {
        Err(Errno::AGAIN) if can_be_entered() => Err(Errno::XDEV),
        opened => opened,
    });
    match cached {
        Err(Errno::AGAIN) if reach == Reach::Filesystem => open(name, ResolveFlags::NO_XDEV),
        opened => opened,
    }
}

/// Opens an absolute path without symlinks in the namespace of `place`, if the cache has all of it.
fn open_cached(place: &Place, path: &[u8]) -> Result<OwnedFd, Errno> {
    let how = ResolveFlags::NO_SYMLINKS | ResolveFlags::CACHED;
    retrying(|| match place.thread {
        Some(thread) => places::open_as_seen_by(thread, path, how),
        None => fs::openat2(CWD, path, HANDLE, Mode::empty(), how),
    })
}

fn retrying(open: impl Fn() -> Result<OwnedFd, Errno>) -> Result<OwnedFd, Errno> {
    // Before Linux 5.12 there is no `RESOLVE_CACHED`, and so EINVAL.
    let is_answer = |opened: &Result<_, _>| !matches!(opened, Err(Errno::AGAIN | Errno::INVAL));
    (0..MAX_CACHE_TRIES).map(|_| open()).find(is_answer).unwrap_or(Err(Errno::AGAIN))
}
