//! Changes the flags and the propagation of mounts, whether they are attached or not.

use std::os::fd::AsFd;

use rustix::{
    io::Errno,
    mount::{MountAttrFlags, OpenTreeFlags, open_tree},
};

use super::errors::cannot;
use crate::{
    options::{Flags, Propagation},
    sys::mount_api::{Attributes, Reach, set_attributes},
    worker::protocol::JobError,
};

/// Makes a detached copy of what a handle is on.
pub fn clone(handle: impl AsFd, reach: Reach) -> Result<std::os::fd::OwnedFd, Errno> {
    let mut flags = OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::OPEN_TREE_CLOEXEC
        | OpenTreeFlags::AT_EMPTY_PATH;
    flags.set(OpenTreeFlags::AT_RECURSIVE, reach == Reach::Tree);
    open_tree(handle, "", flags)
}

/// Turns `flags` on, and leaves the mount's others as they are.
pub fn add(
    mount: impl AsFd,
    flags: Flags,
    propagation: Option<Propagation>,
    reach: Reach,
) -> Result<(), Errno> {
    let (set, clear) = if flags.intersects(Flags::ATIMES) {
        (flags.attributes(), MountAttrFlags::MOUNT_ATTR__ATIME)
    } else {
        (flags.switch_attributes(), MountAttrFlags::empty())
    };
    let propagation = propagation.map_or(0, |propagation| match propagation {
        Propagation::Private => libc::MS_PRIVATE,
        Propagation::Slave => libc::MS_SLAVE,
        Propagation::Shared => libc::MS_SHARED,
        Propagation::Unbindable => libc::MS_UNBINDABLE,
    });
    let (set, clear) = (set.bits().into(), clear.bits().into());
    set_attributes(mount.as_fd(), Attributes { set, clear, propagation, user_ns: 0 }, reach)
}

/// Gives one mount exactly these flags.
pub fn replace(mount: impl AsFd, flags: Flags) -> Result<(), Errno> {
    let clear = (Flags::OF_MOUNT - flags).switch_attributes() | MountAttrFlags::MOUNT_ATTR__ATIME;
    let (set, clear) = (flags.attributes().bits().into(), clear.bits().into());
    set_attributes(mount.as_fd(), Attributes { set, clear, ..Attributes::default() }, Reach::Mount)
}

pub fn propagate(tree: impl AsFd, propagation: Option<Propagation>) -> Result<(), JobError> {
    if propagation.is_none() {
        return Ok(());
    }
    add(tree, Flags::empty(), propagation, Reach::Tree)
        .map_err(cannot("set the mount's propagation"))
}
