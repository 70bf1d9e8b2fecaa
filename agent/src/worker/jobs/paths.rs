//! Confinement. Symlinks are resolved by hand, and the result is then opened with none allowed.
//! A link that is swapped in between makes that open fail, so there is no race to win.

use std::{
    collections::VecDeque,
    os::fd::{AsFd, AsRawFd, OwnedFd},
};

use rustix::{
    fs::{
        self, AtFlags, CWD, FileType, Mode, OFlags, ResolveFlags, Statx, StatxAttributes,
        StatxFlags,
    },
    io::Errno,
    mount::{OpenTreeFlags, open_tree},
};

use super::{Outcome, cannot};
use crate::{
    event::Text,
    table::path,
    worker::protocol::{JobError, Reply},
};

/// The kernel's own limit.
const MOST_LINKS: usize = 40;

pub struct Resolved {
    pub path: Text,
    ends_in_symlink: bool,
}

impl Resolved {
    pub fn into_reply(self) -> Reply {
        Reply::Resolved { path: self.path, ends_in_symlink: self.ends_in_symlink }
    }
}

/// A handle on `path`, which may hold no symlink. It does not ask the filesystem at its end.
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

/// A path that leads to an open handle, whatever happens to its name.
pub fn pinned(handle: &OwnedFd) -> String {
    format!("self/fd/{}", handle.as_raw_fd())
}

/// What the kernel has cached about a handle. No server is asked.
pub fn cached_status(handle: impl AsFd, wanted: StatxFlags) -> Result<Statx, Errno> {
    fs::statx(handle, "", AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC, wanted)
}

pub fn is_mount_root(handle: impl AsFd) -> bool {
    cached_status(handle, StatxFlags::empty())
        .is_ok_and(|status| status.stx_attributes.contains(StatxAttributes::MOUNT_ROOT))
}

fn mount_id(handle: impl AsFd) -> Option<u64> {
    cached_status(handle, StatxFlags::empty()).ok().map(|status| status.stx_mnt_id)
}

pub fn is_directory(handle: impl AsFd) -> bool {
    cached_status(handle, StatxFlags::TYPE)
        .map_or(true, |status| FileType::from_raw_mode(status.stx_mode.into()).is_dir())
}

/// Where `written` leads. What does not exist is taken as it is written.
pub fn resolve(written: &Text, roots: &[Text]) -> Result<Resolved, JobError> {
    walk(written, roots, false)
}

/// As [`resolve`], but leaves the rest as it is once a symlink has led into another mount. That
/// one may be hung, so the daemon must first count this worker among those that it ties up.
pub fn locate(written: &Text, roots: &[Text]) -> Result<Resolved, JobError> {
    walk(written, roots, true)
}

fn walk(written: &Text, roots: &[Text], stops_at_mounts: bool) -> Result<Resolved, JobError> {
    let is_inside = |path: &[u8]| roots.iter().any(|root| path::is_at_or_under(path, root));
    let failed = || cannot(format!("look up {written}"));
    let outside = || JobError::Outside(written.clone());
    // Most paths hold no symlink, and one call proves it.
    if is_inside(written) && matches!(open(written), Ok(_) | Err(Errno::NOENT)) {
        return Ok(Resolved { path: written.clone(), ends_in_symlink: false });
    }
    let mut pending: VecDeque<Vec<u8>> = path::components(written).map(Vec::from).collect();
    let mut at = Resolved { path: "/".into(), ends_in_symlink: false };
    let (mut links, mut mount_of_first_link) = (0, None);
    while let Some(name) = pending.pop_front() {
        if name == b".." {
            at.path = Text::copy(path::parent(&at.path).unwrap_or(b"/"));
            continue;
        }
        let next = path::join(&at.path, [&*name]);
        // The roots hold no symlinks, so the way down to one needs no look.
        if roots.iter().any(|root| path::is_at_or_under(root, &next)) {
            at.path = next;
            continue;
        }
        if !is_inside(&next) {
            return Err(outside());
        }
        let directory = open(&at.path);
        let mount = directory.as_ref().ok().and_then(mount_id);
        if links == 0 {
            mount_of_first_link = mount;
        } else if stops_at_mounts
            && mount.is_some_and(|mount| Some(mount) != mount_of_first_link)
            && pending.iter().all(|name| name != b"..")
        {
            at.path = path::join(&next, pending.iter().map(Vec::as_slice));
            break;
        }
        match directory.and_then(|directory| fs::readlinkat(directory, &*name, Vec::new())) {
            Ok(_) if links == MOST_LINKS => return Err(failed()(Errno::LOOP)),
            Ok(link) => {
                links += 1;
                at.ends_in_symlink |= pending.is_empty();
                path::components(link.as_bytes())
                    .rev()
                    .for_each(|name| pending.push_front(name.into()));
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

/// A handle on where `written` leads, which must be inside the roots.
pub fn open_confined(written: &Text, roots: &[Text]) -> Result<OwnedFd, JobError> {
    open(&resolve(written, roots)?.path).map_err(unless_swapped(written, format!("open {written}")))
}

/// For `map_err`, on a resolved path: a symlink in it was put there just now.
pub fn unless_swapped(path: &Text, doing: String) -> impl FnOnce(Errno) -> JobError {
    move |errno| {
        if errno == Errno::LOOP { JobError::Outside(path.clone()) } else { cannot(doing)(errno) }
    }
}

/// Opens `path`, first making it and its parents if they are missing.
pub fn create(path: &[u8], is_directory: bool) -> Result<OwnedFd, Errno> {
    match open(path) {
        Err(Errno::NOENT) => {}
        opened => return opened,
    }
    let (above, name) =
        path::parent(path).zip(path::components(path).next_back()).ok_or(Errno::NOENT)?;
    let parent = create(above, true)?;
    let made = if is_directory {
        fs::mkdirat(&parent, name, Mode::from_raw_mode(0o755))
    } else {
        fs::mknodat(&parent, name, FileType::RegularFile, Mode::from_raw_mode(0o644), 0)
    };
    made.or_else(|errno| if errno == Errno::EXIST { Ok(()) } else { Err(errno) })?;
    open_in(parent, name)
}

pub fn follow(written: &Text) -> Outcome {
    let handle = fs::open(&**written, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())
        .map_err(cannot("follow it"))?;
    let path = fs::readlink(pinned(&handle), Vec::new()).map_err(cannot("read where it leads"))?;
    Ok(Reply::Resolved { path: path.into_bytes().into(), ends_in_symlink: false })
}

/// Asks through a private clone: a handle on the mount itself would fail others' unmounts.
pub fn probe(target: &Text) -> Outcome {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::OPEN_TREE_CLOEXEC
        | OpenTreeFlags::AT_NO_AUTOMOUNT
        | OpenTreeFlags::AT_SYMLINK_NOFOLLOW;
    // An unbindable mount cannot be cloned.
    let clone = open_tree(CWD, &**target, flags)
        .or_else(|errno| if errno == Errno::INVAL { open(target) } else { Err(errno) })
        .map_err(cannot(format_args!("clone {target}")))?;
    fs::fstatfs(&clone).map_err(cannot(format_args!("ask {target}")))?;
    Ok(Reply::Unchanged)
}
