//! Asks a mounted filesystem for a sign of life.

use rustix::{
    fs::{self, CWD},
    io::Errno,
    mount::{OpenTreeFlags, open_tree},
};

use super::{errors::cannot, paths};
use crate::{event::Text, worker::protocol::JobError};

/// Calls `statfs` on the mount at `target`, which a server must answer. It goes through a detached
/// clone, because a handle on the mount itself would make another program's unmount fail with
/// EBUSY.
pub fn probe(target: &Text) -> Result<(), JobError> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::OPEN_TREE_CLOEXEC
        | OpenTreeFlags::AT_NO_AUTOMOUNT
        | OpenTreeFlags::AT_SYMLINK_NOFOLLOW;
    // An unbindable mount cannot be cloned.
    let clone = open_tree(CWD, &**target, flags)
        .or_else(|errno| if errno == Errno::INVAL { paths::open(target) } else { Err(errno) })
        .map_err(cannot(format_args!("clone {target}")))?;
    fs::fstatfs(&clone)
        .map(drop)
        .map_err(cannot(format_args!("get an answer from the filesystem on {target}")))
}
