//! Notices a read-only btrfs subvolume. Its mounts and its superblock say `rw`, and yet every write fails.

use std::os::fd::OwnedFd;

use mountscope_model::{event::Text, options::Switches};
use rustix::{
    fs::{Access, StatVfsMountFlags, access, fstatvfs},
    io::Errno,
};

use crate::{
    jobs::lookup::paths,
    protocol::{JobError, read_only_subvolume_warning},
};

/// Whether a file or a directory of a btrfs refuses writes although its mount allows them.
pub fn is_read_only(handle: &OwnedFd) -> bool {
    access(paths::pinned(handle), Access::WRITE_OK) == Err(Errno::ROFS)
        && fstatvfs(handle).is_ok_and(|status| !status.f_flag.contains(StatVfsMountFlags::RDONLY))
}

/// Refuses `rw` for a mount on `target` that shows a read-only subvolume. A request that says neither `ro`
/// nor `rw` gets a warning.
pub fn check_access(
    root: &OwnedFd,
    flags: Switches,
    target: &Text,
) -> Result<Option<String>, JobError> {
    if flags.asks_for_read_only() || !is_read_only(root) {
        return Ok(None);
    }
    let problem = read_only_subvolume_warning(target);
    if flags.insists_on_writing() {
        return Err(JobError::Occupied(format!("{problem}, and rw was asked for")));
    }
    Ok(Some(problem))
}
