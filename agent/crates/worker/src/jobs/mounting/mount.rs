//! Makes a new mount.
//!
//! A mount is put together while it is detached, and attached in one step. So a read-only one is
//! never writable, and a worker that is killed leaves either all of a mount or none.

use std::os::fd::OwnedFd;

use mountscope_model::{
    event::{Syscall, error_hint},
    fstype::Driver,
    options::{Flags, Propagation},
};
use rustix::{
    io::Errno,
    mount::{MoveMountFlags, UnmountFlags, move_mount, unmount},
};

use super::{
    attributes, bind,
    filesystem::{self, Built},
    helper::Helper,
    host_options,
    overlay::OpenLayers,
    permissions, subvolume,
};
use crate::{
    jobs::{
        channel::Channel,
        devices::device::{self, Device},
        errors::{cannot, refusal},
        lookup::{
            identity, paths,
            target::{self, Target, TargetKind},
        },
        nfs::negotiation,
    },
    protocol::{JobError, Mount, Mounted},
    spec::{Filesystem, Mountable},
};

pub fn mount(job: &Mount, channel: &Channel) -> Result<Mounted, JobError> {
    let existing = target::confirm(&job.target, &job.roots)?;
    let target = Target { expected: &job.target, directory_mode: job.spec.directory_mode, channel };
    match &job.spec.what {
        Mountable::Bind { source, .. } => {
            let (tree, warning) = bind::build(job, source)?;
            let place = existing.map_or_else(|| target.open(TargetKind::for_mount(&tree)), Ok)?;
            attach(&tree, &place, &target)?;
            Ok(Mounted::Attached { id: finish(&tree, job)?, sources: Vec::new(), warning })
        }
        Mountable::Filesystem(what) => {
            // Setting a filesystem up can take minutes, in which the target could be renamed.
            drop(existing);
            mount_filesystem(what, job, &target)
        }
    }
}

fn mount_filesystem(
    asked: &Filesystem,
    job: &Mount,
    target: &Target<'_>,
) -> Result<Mounted, JobError> {
    let switches = job.spec.flags;
    let layers = OpenLayers::open(&asked.layers, &job.roots)?;
    let mut what = asked.clone();
    what.options = host_options::translate(&what.options)?;
    let device = device::prepare(&mut what, switches, &job.roots, target.channel)?;
    if let Some(device) = device.as_ref().filter(|_| !switches.asks_for_read_only()) {
        check_btrfs_outside(device, job)?;
    }
    if let Some(helper) = Helper::find(&what)? {
        return helper.run(switches, target).map(|()| Mounted::ByHelper);
    }
    let build = |what: &Filesystem, flags: Flags| filesystem::build(what, flags, &layers, target);
    let mut warning = None;
    let publication = job.spec.publication.as_deref();
    let built = if what.is_nfs() {
        negotiation::negotiate(
            &what,
            publication.map(|publication| &publication.namespaces),
            |what| {
                negotiation::require_lock_service(&what.options)?;
                build(what, switches.on)
            },
        )?
    } else {
        build(&what, switches.on).or_else(|error| {
            let may_fall_back = !switches.asks_for_read_only() && !switches.insists_on_writing();
            let device = device.as_ref().filter(|_| may_fall_back);
            let Some(why) = device.and_then(|device| device.why_read_only(&error)) else {
                return Err(error);
            };
            warning = Some(format!("{} {why}, so it was mounted read-only", asked.source));
            build(&what, switches.on | Flags::READ_ONLY)
        })?
    };
    let permissions = publication.and_then(|publication| publication.permissions);
    let mut settle_access = |tree: &OwnedFd| {
        if let Some(mode) = permissions.filter(|_| !switches.asks_for_read_only()) {
            warning = permissions::set_permissions(tree, mode);
        } else if what.fs_type().driver == Driver::Btrfs {
            warning = subvolume::check_access(tree, switches, &job.target.path)?.or(warning.take());
        }
        Ok::<(), JobError>(())
    };
    let tree = match built {
        Built::Detached(tree) => {
            // A shared mount stays shared when it is attached, so that can be set while it is
            // detached.
            attributes::propagate(
                &tree,
                job.spec.propagation.filter(|propagation| *propagation == Propagation::Shared),
            )?;
            settle_access(&tree)?;
            attach(&tree, &target.open(TargetKind::Directory)?, target)?;
            tree
        }
        Built::Attached => {
            let path = &job.target.path;
            let tree = paths::open(path)
                .map_err(paths::unless_swapped(path, format_args!("open {path}")))?;
            // The plain call has attached it already, so a refusal takes it away again.
            settle_access(&tree)
                .inspect_err(|_| _ = unmount(paths::pinned(&tree), UnmountFlags::DETACH))?;
            tree
        }
    };
    Ok(Mounted::Attached { id: finish(&tree, job)?, sources: layers.describe(), warning })
}

/// Refuses a writable mount of a btrfs that is mounted read-only outside the allowed directories.
/// It would make the superblock writable there too.
fn check_btrfs_outside(device: &Device, job: &Mount) -> Result<(), JobError> {
    let read_only = job.btrfs_outside.first().and_then(|_| device.read_only_filesystem());
    let Some((_, outside)) = job.btrfs_outside.iter().find(|(dev, _)| Some(*dev) == read_only)
    else {
        return Ok(());
    };
    Err(JobError::ChangesOutside(format!(
        "a writable mount of {} would make its filesystem writable on {outside} too, which is \
             outside the directories given by --allow-under: ask for ro",
        device.path
    )))
}

fn attach(tree: &OwnedFd, place: &OwnedFd, target: &Target<'_>) -> Result<(), JobError> {
    let by_handles =
        MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
    move_mount(tree, "", place, "", by_handles).map_err(|errno| {
        let hint = match errno {
            Errno::NOSPC => error_hint(Syscall::MoveMount, nix::Error::ENOSPC),
            _ => (identity::is_directory(tree) != identity::is_directory(place))
                .then_some("one of source and target is a directory, and the other is not"),
        };
        refusal(errno, format_args!("attach the mount to {}", target.expected.path), hint)
    })
}

/// Sets the propagation that was asked for, and returns the new mount's id. This comes after the
/// attaching, because a shared parent makes whatever is attached to it shared.
fn finish(tree: &OwnedFd, job: &Mount) -> Result<u32, JobError> {
    attributes::propagate(
        tree,
        job.spec.propagation.filter(|propagation| *propagation != Propagation::Slave),
    )?;
    identity::mount_id(tree).map_err(cannot("identify the new mount"))
}
