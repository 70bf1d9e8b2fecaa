//! Puts a bind of a working mount in the place of a dead one.
//!
//! Where the kernel can, the new mount goes beneath the old, which is then detached. Otherwise the old one must go
//! first, and its container is paused meanwhile. Nothing is ever mounted on top: that can hang unkillably.

use std::{
    fs::File,
    os::{fd::OwnedFd, unix::fs::MetadataExt},
    sync::mpsc,
    thread,
    time::Duration,
};

use mountscope_model::{
    options::{Flags, Propagation, Switches},
    table::{Mount, path},
};
use mountscope_sys::{mount_api::Reach, process, procfs::Procfs};
use rustix::{
    fs::{self, FileType, FlockOperation, Mode, OFlags, ResolveFlags},
    io::Errno,
    mount::{MoveMountFlags, UnmountFlags, move_mount, unmount},
};

use super::{
    Stop, child, comes_true, failed_to, is_listed, locked_flags, namespace::Namespace, own_mounts,
    pause::Pause, refuse,
};
use crate::{
    jobs::{
        errors::cannot,
        lookup::{identity, paths, places},
        mounting::attributes,
    },
    protocol::{Fixed, JobError, Link, ListedMount, Rebind},
};

const BY_HANDLES: MoveMountFlags =
    MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH.union(MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH);
/// How long another rebind in the same namespace is waited for.
const TURN_TIMEOUT: Duration = Duration::from_secs(5);
/// The last unmount of an NFS filesystem talks to its server, after the mount has gone. That is not waited for.
const DETACH_TIME: Duration = Duration::from_millis(200);
const CONTAINER_HAS_GONE: &str = "the container has exited meanwhile";

pub fn rebind(job: &Rebind, procfs: &Procfs) -> Result<Fixed, JobError> {
    child::run(procfs, |held| replace(job, procfs, held))
}

fn replace(job: &Rebind, procfs: &Procfs, held: &mut Vec<OwnedFd>) -> Result<(), Stop> {
    let home = Namespace::of("self", procfs).map_err(failed_to("open our own namespace"))?;
    let process = job.container.map_or("self".to_owned(), |(pid, _)| pid.to_string());
    let is_the_same = |found: &Namespace| {
        job.container.is_none_or(|(_, mnt_ns)| inode_of(&found.file) == Some(mnt_ns.into()))
    };
    let namespace = Namespace::of(&process, procfs)
        .ok()
        .filter(is_the_same)
        .ok_or_else(|| refuse(CONTAINER_HAS_GONE))?;
    // This lock is on the namespace itself, so it also keeps out another `fix` and the daemon.
    if !comes_true(TURN_TIMEOUT, || {
        fs::flock(&namespace.file, FlockOperation::NonBlockingLockExclusive).is_ok()
    }) {
        return Err(refuse("another repair is still under way in that namespace"));
    }
    let mut new = bind_fresh(job, procfs)?;
    let owner = process::owner_of_namespace(&namespace.file)
        .map_err(failed_to("find the namespace's owner"))?;
    if inode_of(&owner) != procfs.namespace("self", "user").ok().map(u64::from) {
        new = locked_flags::lock(new, &owner, procfs)
            .map_err(failed_to("lock the new mount's flags"))?;
    }
    if job.is_shared {
        attributes::propagate(&new, Some(Propagation::Shared))?;
    }

    let enter = |namespace: &Namespace| {
        namespace.enter(procfs).map_err(failed_to("enter a mount namespace"))
    };
    enter(&namespace)?;
    confirm_place(job, procfs)?;
    let (parent, name) = paths::open_parent(&job.dead.target)
        .map_err(cannot("open the directory of its mount point"))?;
    let dead = confirm_death(&job.dead, &parent, name)?;
    if is_directory(dead.as_ref(), &parent, name)
        .is_some_and(|was| was != identity::is_directory(&new))
    {
        return Err(refuse("one of the two mounts is of a file, and the other of a directory"));
    }
    process::outlive_parent().map_err(failed_to("become independent of the worker"))?;
    let beneath = BY_HANDLES | MoveMountFlags::MOVE_MOUNT_BENEATH;
    if let Some(dead) = dead.as_ref().filter(|dead| move_mount(&new, "", dead, "", beneath).is_ok())
    {
        unmount(paths::pinned(dead), UnmountFlags::DETACH)
            .map_err(cannot("detach the dead mount"))?;
    } else {
        enter(&home)?;
        let mut pause = job.container.map(|(pid, mnt_ns)| Pause::prepare(pid, mnt_ns, procfs));
        enter(&namespace)?;
        if !pause
            .as_mut()
            .map_or(Ok(true), Pause::begin)
            .map_err(failed_to("freeze the container"))?
        {
            return Err(refuse(
                "this mount cannot be swapped in one step, and the container could not be paused for it, as when \
                 one of its \
                 processes hangs",
            ));
        }
        confirm_place(job, procfs)?;
        detach_then_attach(&new, &parent, name)?;
    }
    held.extend(dead);
    check_result(job, &new, procfs)
}

fn inode_of(namespace: &File) -> Option<u64> {
    namespace.metadata().ok().map(|status| status.ino())
}

/// A FUSE server that does not implement statfs has answered all the same.
fn answers(mount: &OwnedFd) -> Result<(), Errno> {
    fs::fstatfs(mount)
        .map(drop)
        .or_else(|errno| if errno == Errno::NOSYS { Ok(()) } else { Err(errno) })
}

/// Makes the new mount, which is attached nowhere yet.
fn bind_fresh(
    Rebind { fresh, sub_path, flags, link, .. }: &Rebind,
    procfs: &Procfs,
) -> Result<OwnedFd, Stop> {
    let has_changed = || refuse("the host's mount has gone or changed meanwhile");
    let does_not_work = |errno| refuse(format!("the host's mount does not work either: {errno}"));
    let place = fresh.place(None);
    // Waiting on a clone does not make kubelet's unmount fail.
    answers(&places::open_clone(&place, places::Fallback::Fail).map_err(does_not_work)?)
        .map_err(does_not_work)?;
    let root = places::open(&place).map_err(|_| has_changed())?;
    if !is_listed(fresh, &own_mounts(procfs)?) {
        return Err(has_changed());
    }
    // Whoever can write to the volume chooses what these names are.
    let how = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV;
    let source = match path::components(sub_path).next() {
        None => Ok(root),
        Some(_) => {
            fs::openat2(root, &**sub_path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), how)
        }
    };
    let source = source.map_err(|errno| match errno {
        Errno::LOOP => refuse(format!("its subPath {sub_path} now leads through a symlink")),
        Errno::XDEV => refuse(format!("its subPath {sub_path} now leads through another mount")),
        errno => {
            refuse(format!("its subPath {sub_path} cannot be opened in the host's mount: {errno}"))
        }
    })?;
    let new = attributes::clone(source, Reach::Mount).map_err(cannot("bind the host's mount"))?;
    let propagation = match link {
        Link::None => Some(Propagation::Private),
        Link::Slave => Some(Propagation::Slave),
        Link::Peer => None,
    };
    attributes::change(&new, Switches::turning_on(*flags), propagation, Reach::Mount)
        .map_err(cannot("set the new mount's flags"))?;
    Ok(new)
}

/// Checks that the dead mount is still where and as it was, with nothing on it or in it.
fn confirm_place(Rebind { dead, fresh, .. }: &Rebind, procfs: &Procfs) -> Result<(), Stop> {
    let mounts = own_mounts(procfs)?;
    if is_listed(dead, &mounts) {
        let is_inside = |mount: &Mount| mount.parent == dead.id && mount.id != dead.id;
        return if mounts.iter().any(is_inside) {
            Err(refuse("something has been mounted in it meanwhile"))
        } else {
            Ok(())
        };
    }
    let is_repaired =
        mounts.iter().any(|mount| mount.target == dead.target && mount.dev == fresh.dev);
    Err(if is_repaired {
        Stop::Answer(Fixed::Needless)
    } else {
        refuse("the dead mount has gone or changed meanwhile")
    })
}

/// Gives a handle on the dead mount, unless it is so stale that it cannot even be opened.
fn confirm_death(
    dead: &ListedMount,
    parent: &OwnedFd,
    name: &[u8],
) -> Result<Option<OwnedFd>, Stop> {
    let is_shut_down = || {
        mountscope_sys::sysfs::line(&crate::protocol::ShutDownNfs::file_of(dead.dev))
            .is_ok_and(|state| state == "1")
    };
    let root = match paths::open_in(parent, name) {
        Err(Errno::STALE) => return Ok(None),
        Err(Errno::IO) if is_shut_down() => return Ok(None),
        opened => opened.map_err(cannot("open the dead mount"))?,
    };
    if identity::mount_id(&root) != Ok(dead.id) {
        return Err(refuse("another mount has taken its place meanwhile"));
    }
    match fs::fstatfs(&root) {
        Err(Errno::NOTCONN | Errno::CONNABORTED | Errno::STALE | Errno::NOENT) => Ok(Some(root)),
        Err(Errno::IO) if is_shut_down() => Ok(Some(root)),
        // This is the kernel's own answer for another user's FUSE mount. Its connection cannot have come back.
        Ok(space)
            if space.f_namelen == 0 && dead.fstype.starts_with(b"fuse") && !is_ours(&root) =>
        {
            Ok(Some(root))
        }
        Ok(_) => Err(Stop::Answer(Fixed::Needless)),
        Err(errno) => Err(refuse(format!("it is not certain any more that it is dead: {errno}"))),
    }
}

/// Whether the kernel lets this process ask a FUSE mount anything.
fn is_ours(root: &OwnedFd) -> bool {
    identity::file_type(root).is_some()
}

/// Whether the mount point is a directory, if that can be told without entering the dead mount.
fn is_directory(dead: Option<&OwnedFd>, parent: &OwnedFd, name: &[u8]) -> Option<bool> {
    let in_listing = || {
        let directory = fs::openat(
            parent,
            ".",
            OFlags::DIRECTORY | OFlags::NOATIME | OFlags::CLOEXEC,
            Mode::empty(),
        );
        let mut entries = directory.and_then(fs::Dir::new).ok()?.map_while(Result::ok);
        Some(entries.find(|entry| entry.file_name().to_bytes() == name)?.file_type())
    };
    dead.and_then(identity::file_type)
        .or_else(in_listing)
        .filter(|kind| *kind != FileType::Unknown)
        .map(FileType::is_dir)
}

fn detach_then_attach(new: &OwnedFd, parent: &OwnedFd, name: &[u8]) -> Result<(), Stop> {
    let place = [paths::pinned(parent).as_bytes(), b"/", name].concat();
    let (sender, detached) = mpsc::channel();
    let detach =
        move || _ = sender.send(unmount(place, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW));
    thread::Builder::new().spawn(detach).map_err(failed_to("start a thread"))?;
    let open_bare = || {
        fs::openat2(
            parent,
            name,
            OFlags::PATH | OFlags::CLOEXEC,
            Mode::empty(),
            ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV,
        )
    };
    let place = loop {
        match detached.recv_timeout(DETACH_TIME) {
            Ok(Err(errno)) => return Err(cannot("detach the dead mount")(errno).into()),
            Err(mpsc::RecvTimeoutError::Timeout) if matches!(open_bare(), Err(Errno::XDEV)) => {}
            _ => break paths::open_in(parent, name),
        }
    };
    let attached = place.and_then(|place| move_mount(new, "", place, "", BY_HANDLES));
    Ok(attached.map_err(cannot(
        "attach the new mount after the dead one was detached, so restart the container",
    ))?)
}

fn check_result(job: &Rebind, new: &OwnedFd, procfs: &Procfs) -> Result<(), Stop> {
    let failed = || cannot("use the new mount");
    let found = paths::open(&job.dead.target).map_err(failed())?;
    answers(&found).map_err(failed())?;
    let id = identity::mount_id(new).map_err(failed())?;
    let has_its_flags =
        |mount: &Mount| mount.id == id && Flags::of_mount(&mount.options).contains(job.flags);
    if identity::mount_id(&found) != Ok(id) || !own_mounts(procfs)?.iter().any(has_its_flags) {
        return Err(JobError::Occupied(
            "another program has changed that mount at the same moment".to_owned(),
        )
        .into());
    }
    Ok(())
}
