//! Mounts are put together while detached, and attached in one step: a read-only one is never
//! writable, and a worker that is killed leaves either all of a mount or none.

use std::os::fd::{AsFd, OwnedFd};

use rustix::{
    io::Errno,
    mount::{MountAttrFlags, MoveMountFlags, OpenTreeFlags, move_mount, open_tree},
};

use super::{Channel, Outcome, cannot, filesystem, helper::Helper, paths, refusal};
use crate::{
    event::{Syscall, Text},
    sys::mount_api::{Attributes, set_attributes},
    worker::protocol::{JobError, MountSpec, Mountable, Propagation, Reply},
};

pub fn mount(spec: &MountSpec, target: &Text, roots: &[Text], channel: &Channel) -> Outcome {
    let resolved = paths::locate(target, roots)?;
    if resolved.path != *target {
        return Ok(resolved.into_reply());
    }
    let open_target = |is_directory| {
        paths::create(target, is_directory)
            .map_err(paths::unless_swapped(target, format!("make or open {target}")))
    };
    let tree = match &spec.what {
        Mountable::Bind { source, recursive } => clone(source, *recursive, spec, roots)?,
        Mountable::Filesystem(what) => match Helper::find(what)? {
            None => {
                let tree = filesystem::create(what, spec.attributes, roots)?;
                // Sharing outlasts the attaching, so it need not be left to a second step.
                let sharing = spec.propagation.filter(|wanted| *wanted == Propagation::Shared);
                finish(sharing, || rustix::io::dup(&tree))?;
                tree
            }
            Some(helper) => {
                let place = open_target(true)?;
                if paths::is_mount_root(&place) {
                    return Ok(Reply::Raced);
                }
                helper.run(target, &place, channel)?;
                return finish(spec.propagation, || paths::open(target));
            }
        },
    };
    let place = open_target(paths::is_directory(&tree))?;
    if paths::is_mount_root(&place) {
        return Ok(Reply::Raced);
    }
    move_mount(
        &tree,
        "",
        &place,
        "",
        MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH,
    )
    .map_err(|errno| {
        let hint = match errno {
            Errno::NOSPC => Syscall::MoveMount.hint("ENOSPC"),
            _ => (paths::is_directory(&tree) != paths::is_directory(&place))
                .then_some("one of source and target is a directory, and the other is not"),
        };
        refusal(errno, format_args!("attach the mount to {target}"), hint)
    })?;
    finish(spec.propagation, || Ok(tree))
}

fn clone(
    source: &Text,
    recursive: bool,
    spec: &MountSpec,
    roots: &[Text],
) -> Result<OwnedFd, JobError> {
    let mut flags = OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::OPEN_TREE_CLOEXEC
        | OpenTreeFlags::AT_EMPTY_PATH;
    flags.set(OpenTreeFlags::AT_RECURSIVE, recursive);
    let tree = open_tree(paths::open_confined(source, roots)?, "", flags)
        .map_err(cannot(format_args!("bind {source}")))?;
    let attributes = Attributes {
        // Only adds restrictions, so those of the source stay.
        set: spec.attributes.into(),
        clear: if spec.sets_atime { MountAttrFlags::MOUNT_ATTR__ATIME.bits().into() } else { 0 },
        // As a peer, it would pass its unmount on to the source's children. Unbindable can wait.
        propagation: flag(
            spec.propagation
                .filter(|wanted| *wanted != Propagation::Unbindable)
                .unwrap_or(Propagation::Private),
        ),
        user_ns: 0,
    };
    set_attributes(tree.as_fd(), attributes)
        .map_err(cannot(format_args!("set the flags of the bind of {source}")))?;
    Ok(tree)
}

/// A shared parent makes whatever is attached to it shared, so what was asked for is set now.
pub fn finish(
    propagation: Option<Propagation>,
    mount: impl FnOnce() -> Result<OwnedFd, Errno>,
) -> Outcome {
    if let Some(wanted @ (Propagation::Private | Propagation::Shared | Propagation::Unbindable)) =
        propagation
    {
        let attributes = Attributes { propagation: flag(wanted), ..Attributes::default() };
        mount()
            .and_then(|mount| set_attributes(mount.as_fd(), attributes))
            .map_err(cannot("set the new mount's propagation"))?;
    }
    Ok(Reply::Changed)
}

fn flag(propagation: Propagation) -> u64 {
    match propagation {
        Propagation::Private => libc::MS_PRIVATE,
        Propagation::Slave => libc::MS_SLAVE,
        Propagation::Shared => libc::MS_SHARED,
        Propagation::Unbindable => libc::MS_UNBINDABLE,
    }
}
