//! Opens a mount in this namespace or in another, and looks up paths inside it.

use std::{fs::File, os::fd::OwnedFd, thread};

use mountscope_model::{event::Text, table::Dev};
use nix::sched::{CloneFlags, setns, unshare};
use rustix::{
    fs::{self, AtFlags, CWD, FileType, Mode, OFlags, ResolveFlags, StatxFlags},
    io::Errno,
    mount::{OpenTreeFlags, open_tree},
};

use super::{identity, paths};
use crate::{
    findings::{Lookup, Place},
    jobs::errors::cannot,
    protocol::{JobError, LookUp},
};

const CLONE: OpenTreeFlags = OpenTreeFlags::OPEN_TREE_CLONE
    .union(OpenTreeFlags::OPEN_TREE_CLOEXEC)
    .union(OpenTreeFlags::AT_NO_AUTOMOUNT)
    .union(OpenTreeFlags::AT_SYMLINK_NOFOLLOW);
const HANDLE: OFlags = OFlags::PATH.union(OFlags::CLOEXEC);

/// What to do if a mount cannot be cloned. Cloning needs root, and a mount that is not unbindable.
#[derive(Clone, Copy, Eq, PartialEq)]
pub enum Fallback {
    /// Open the mount itself, which cannot be unmounted meanwhile.
    HoldMount,
    Fail,
}

/// Opens a path as the thread `thread` sees it. `how` can restrict the walk further.
pub fn open_as_seen_by(thread: u32, path: &[u8], how: ResolveFlags) -> Result<OwnedFd, Errno> {
    let root = fs::open(format!("{thread}/root"), HANDLE, Mode::empty())?;
    fs::openat2(root, path, HANDLE, Mode::empty(), how | ResolveFlags::IN_ROOT)
}

/// Opens the mount itself, which cannot be unmounted meanwhile. Fails with ENOENT if it has gone.
pub fn open(place: &Place) -> Result<OwnedFd, Errno> {
    let handle = match place.thread {
        Some(thread) => open_as_seen_by(thread, &place.target, ResolveFlags::NO_SYMLINKS)?,
        None => paths::open(&place.target)?,
    };
    (identity::mount_id(&handle)? == place.id).then_some(handle).ok_or(Errno::NOENT)
}

/// Opens a detached clone of the mount, so that a wait on it does not make another program's unmount
/// fail.
pub fn open_clone(place: &Place, fallback: Fallback) -> Result<OwnedFd, Errno> {
    let clone = match place.thread {
        Some(thread) => clone_in_namespace(thread, open(place)?),
        // In one call, the mount is held for the shortest time.
        None => open_tree(CWD, &*place.target, CLONE),
    };
    match clone {
        Err(Errno::INVAL | Errno::PERM) if fallback == Fallback::HoldMount => open(place),
        clone => clone,
    }
}

/// The kernel clones only mounts of the caller's own namespace, so a thread goes there for a moment.
fn clone_in_namespace(thread: u32, mount: OwnedFd) -> Result<OwnedFd, Errno> {
    let namespace = File::open(format!("{thread}/ns/mnt")).map_err(|_| Errno::SRCH)?;
    let visit = move || {
        let entered =
            unshare(CloneFlags::CLONE_FS).and_then(|()| setns(namespace, CloneFlags::CLONE_NEWNS));
        entered.map_err(|errno| Errno::from_raw_os_error(errno as i32))?;
        open_tree(&mount, "", CLONE | OpenTreeFlags::AT_EMPTY_PATH)
    };
    thread::Builder::new().spawn(visit).map_err(|_| Errno::AGAIN)?.join().unwrap_or(Err(Errno::IO))
}

/// Walks down from a mount's root, and stops at the first name that is a symlink or is missing. The walk
/// is in a clone if possible, which has none of the mounts inside it, and so holds none of them either.
pub fn look_up(LookUp { place, names }: &LookUp) -> Result<Lookup, JobError> {
    let mut at = open_clone(place, Fallback::HoldMount)
        .map_err(cannot(format_args!("open {}", place.target)))?;
    for (index, name) in names.iter().enumerate() {
        let flags = HANDLE | OFlags::NOFOLLOW;
        at = match fs::openat2(&at, &**name, flags, Mode::empty(), ResolveFlags::NO_XDEV) {
            Err(Errno::NOENT | Errno::NOTDIR) => return Ok(Lookup::Missing),
            opened => opened.map_err(cannot(format_args!("look up {name}")))?,
        };
        if identity::file_type(&at) == Some(FileType::Symlink) {
            let link = fs::readlinkat(&at, "", Vec::new());
            let link = link.map_err(cannot(format_args!("read the symlink {name}")))?;
            return Ok(Lookup::Symlink { index, link: Text::from(link.into_bytes()) });
        }
    }
    let status =
        fs::statx(&at, "", AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC, StatxFlags::TYPE);
    let device = status
        .ok()
        .filter(|status| FileType::from_raw_mode(status.stx_mode.into()).is_block_device());
    Ok(Lookup::Exists(
        device.map(|status| Dev { major: status.stx_rdev_major, minor: status.stx_rdev_minor }),
    ))
}

pub fn count_entries(path: &Text) -> Result<Option<u64>, JobError> {
    const MAX_COUNTED: usize = 1000;
    // A change of its access time would wait for a frozen filesystem.
    let flags = OFlags::DIRECTORY | OFlags::NOATIME | OFlags::CLOEXEC;
    let entries = match fs::open(&**path, flags, Mode::empty()).and_then(fs::Dir::new) {
        Err(Errno::NOENT | Errno::NOTDIR) => return Ok(None),
        opened => opened.map_err(cannot(format_args!("list {path}")))?,
    };
    let is_real = |entry: &fs::DirEntry| ![c".", c".."].contains(&entry.file_name());
    Ok(Some(entries.map_while(Result::ok).filter(is_real).take(MAX_COUNTED).count() as u64))
}
