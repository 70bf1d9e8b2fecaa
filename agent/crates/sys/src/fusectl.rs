//! The kernel's count of waiting requests for each FUSE connection.

use std::{io, os::fd::OwnedFd};

use rustix::{
    fs::{Mode, OFlags, openat},
    mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsmount, fsopen},
};

/// A private mount of fusectl that is attached nowhere. The usual mount, at
/// /sys/fs/fuse/connections, may be missing.
pub struct FuseControl(OwnedFd);

impl FuseControl {
    pub fn open() -> io::Result<Self> {
        let context = fsopen("fusectl", FsOpenFlags::FSOPEN_CLOEXEC)?;
        fsconfig_create(&context)?;
        Ok(Self(fsmount(
            &context,
            FsMountFlags::FSMOUNT_CLOEXEC,
            MountAttrFlags::MOUNT_ATTR_RDONLY,
        )?))
    }

    /// How many requests wait on the connection of the filesystem with this device number.
    pub fn waiting(&self, major: u32, minor: u32) -> Option<u32> {
        let file = openat(
            &self.0,
            format!("{}/waiting", major << 20 | minor),
            OFlags::RDONLY | OFlags::CLOEXEC,
            Mode::empty(),
        )
        .ok()?;
        io::read_to_string(std::fs::File::from(file)).ok()?.trim().parse().ok()
    }
}
