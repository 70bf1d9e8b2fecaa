//! Changes the flags and the propagation of mounts, whether they are attached or not.

use std::os::fd::AsFd;

use mountscope_model::options::{Flags, Propagation, Switches};
use mountscope_sys::mount_api::{Attributes, Reach, set_attributes};
use rustix::{
    io::Errno,
    mount::{MountAttrFlags, OpenTreeFlags, open_tree},
};

use crate::{jobs::errors::cannot, protocol::JobError};

/// Makes a detached bind mount of the file or directory that `handle` refers to.
pub fn clone(handle: impl AsFd, reach: Reach) -> Result<std::os::fd::OwnedFd, Errno> {
    let mut flags = OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::OPEN_TREE_CLOEXEC
        | OpenTreeFlags::AT_EMPTY_PATH;
    flags.set(OpenTreeFlags::AT_RECURSIVE, reach == Reach::Tree);
    open_tree(handle, "", flags)
}

/// Changes the flags that are named, and leaves the mount's others as they are.
pub fn change(
    mount: impl AsFd,
    flags: Switches,
    propagation: Option<Propagation>,
    reach: Reach,
) -> Result<(), Errno> {
    let mut set = flags.on.switch_attributes();
    let mut clear = flags.off.switch_attributes();
    if flags.on.intersects(Flags::ATIMES) {
        set = flags.on.attributes();
        clear |= MountAttrFlags::MOUNT_ATTR__ATIME;
    }
    let propagation = propagation.map_or(0, |propagation| match propagation {
        Propagation::Private => libc::MS_PRIVATE,
        Propagation::Slave => libc::MS_SLAVE,
        Propagation::Shared => libc::MS_SHARED,
        Propagation::Unbindable => libc::MS_UNBINDABLE,
    });
    let set = set.bits().into();
    let clear = clear.bits().into();
    set_attributes(mount.as_fd(), Attributes { set, clear, propagation, user_ns: 0 }, reach)
}

pub fn propagate(tree: impl AsFd, propagation: Option<Propagation>) -> Result<(), JobError> {
    if propagation.is_none() {
        return Ok(());
    }
    change(tree, Switches::default(), propagation, Reach::Tree)
        .map_err(cannot("set the mount's propagation"))
}
