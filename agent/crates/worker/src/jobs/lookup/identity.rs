//! Says which mount and which file a handle is on, from what the kernel has cached.

use std::os::fd::{AsFd, AsRawFd};

use mountscope_model::table::Dev;
use rustix::{
    fs::{self, AtFlags, FileType, Statx, StatxAttributes, StatxFlags},
    io::Errno,
};

use crate::protocol::{FileId, Found, Location};

fn cached_status(handle: impl AsFd, wanted: StatxFlags) -> Result<Statx, Errno> {
    fs::statx(handle, "", AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC, wanted)
}

/// The mount that a handle is in, and whether the handle is on its root. This fails if the
/// filesystem refuses statx, as XFS does once it has shut down.
pub fn location(handle: impl AsFd) -> Result<Location, Errno> {
    // Another user's FUSE mount answers only if no field is asked for.
    let status = cached_status(handle, StatxFlags::empty())?;
    let is_root = status.stx_attributes.contains(StatxAttributes::MOUNT_ROOT);
    Ok(Location { mount: status.stx_mnt_id as u32, is_root })
}

pub fn mount_id(handle: impl AsFd) -> Result<u32, Errno> {
    location(&handle).map(|location| location.mount).or_else(|_| mount_id_from_procfs(handle))
}

/// Reads a handle's mount id from its fdinfo. This is slower than statx, but runs no code of the
/// filesystem, so a broken filesystem cannot make it fail.
pub fn mount_id_from_procfs(handle: impl AsFd) -> Result<u32, Errno> {
    let info = std::fs::read_to_string(format!("self/fdinfo/{}", handle.as_fd().as_raw_fd()))
        .map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::IO))?;
    let id = info.lines().find_map(|line| line.strip_prefix("mnt_id:")?.trim().parse().ok());
    id.ok_or(Errno::NODATA)
}

pub fn describe(handle: impl AsFd) -> Found {
    let wanted = StatxFlags::INO | StatxFlags::UID | StatxFlags::GID;
    cached_status(handle, wanted).map_or(Found::Undescribed, |status| {
        let dev = Dev { major: status.stx_dev_major, minor: status.stx_dev_minor };
        let id = FileId { dev, inode: status.stx_ino };
        Found::File { id, owner: (status.stx_uid, status.stx_gid) }
    })
}

pub fn file_type(handle: impl AsFd) -> Option<FileType> {
    let status = cached_status(handle, StatxFlags::TYPE).ok()?;
    Some(FileType::from_raw_mode(status.stx_mode.into()))
}

/// Whether a handle is on a directory. If the filesystem will not say, the answer is yes, since
/// nearly every mount is of a directory.
pub fn is_directory(handle: impl AsFd) -> bool {
    file_type(handle).is_none_or(FileType::is_dir)
}
