//! Unmounting, without a word to the filesystem being unmounted, and removing empty targets.

use rustix::{
    fs::{AtFlags, FileType, StatxFlags, statat, statx, unlinkat},
    io::Errno,
    mount::{self, UnmountFlags},
};

use super::{Channel, Outcome, cannot, paths, refusal};
use crate::{
    event::Text,
    worker::{
        predecessors,
        protocol::{JobError, Message, Reply, UnmountMode},
    },
};

pub fn unmount(
    target: &Text,
    how: UnmountMode,
    only_id: Option<u32>,
    channel: &Channel,
) -> Outcome {
    // Only the parent is pinned: a handle on the mount itself would make it busy.
    let (parent, name) = paths::open_parent(target)
        .map_err(paths::unless_swapped(target, format!("open the directory of {target}")))?;
    let quietly = AtFlags::SYMLINK_NOFOLLOW | AtFlags::NO_AUTOMOUNT | AtFlags::STATX_DONT_SYNC;
    if only_id.is_some_and(|id| {
        statx(&parent, name, quietly, StatxFlags::empty())
            .is_ok_and(|top| top.stx_mnt_id != u64::from(id))
    }) {
        return Ok(Reply::Raced);
    }
    let mut flags = UnmountFlags::NOFOLLOW;
    flags.set(UnmountFlags::FORCE, how.force);
    flags.set(UnmountFlags::DETACH, how.lazy);
    // Holding a lazy one puts its teardown off until the daemon has heard that it is detached.
    let held = how.lazy.then(|| paths::open_in(&parent, name).ok()).flatten();
    let _sign = (!how.lazy).then(|| predecessors::sign(target));
    match mount::unmount([paths::pinned(&parent).as_bytes(), b"/", name].concat(), flags) {
        Ok(()) => {}
        Err(Errno::NOENT) => return Ok(Reply::Raced),
        Err(Errno::INVAL) if !paths::open_in(&parent, name).is_ok_and(paths::is_mount_root) => {
            return Ok(Reply::Raced);
        }
        Err(errno) => {
            let hint = (errno == Errno::BUSY)
                .then(|| format!("`mountscope why {target}` names what holds it"));
            return Err(refusal(errno, format_args!("unmount {target}"), hint.as_deref()));
        }
    }
    drop(parent);
    if held.is_some() {
        channel.send(&Message::Detached);
    }
    drop(held);
    Ok(Reply::Changed)
}

pub fn remove(target: &Text) -> Outcome {
    let occupied =
        |by: &str| Err(JobError::Occupied(format!("{target} {by}, so it was not removed")));
    let (parent, name) = match paths::open_parent(target) {
        Err(Errno::NOENT | Errno::NOTDIR) => return Ok(Reply::Unchanged),
        opened => opened
            .map_err(paths::unless_swapped(target, format!("open the directory of {target}")))?,
    };
    let removed = match unlinkat(&parent, name, AtFlags::REMOVEDIR) {
        Err(Errno::NOTDIR) => match statat(&parent, name, AtFlags::SYMLINK_NOFOLLOW) {
            Ok(file) if !FileType::from_raw_mode(file.st_mode).is_file() => {
                return occupied("is neither a directory nor a regular file");
            }
            Ok(file) if file.st_size > 0 => return occupied("holds data"),
            found => found.and_then(|_| unlinkat(&parent, name, AtFlags::empty())),
        },
        removed => removed,
    };
    match removed {
        Ok(()) => Ok(Reply::Changed),
        Err(Errno::NOENT | Errno::NOTDIR) => Ok(Reply::Unchanged),
        Err(Errno::NOTEMPTY | Errno::EXIST) => occupied("holds files"),
        Err(Errno::BUSY) => occupied("holds a mount"),
        Err(errno) => Err(cannot(format_args!("remove {target}"))(errno)),
    }
}
