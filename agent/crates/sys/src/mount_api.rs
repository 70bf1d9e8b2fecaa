//! The parts of the mount API that rustix lacks.

use std::{
    os::fd::{AsRawFd, BorrowedFd, OwnedFd},
    sync::LazyLock,
};

use rustix::{
    io::Errno,
    mount::{
        FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsconfig_set_string, fsmount,
        fsopen,
    },
};

/// `struct mount_attr`
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Attributes {
    pub set: u64,
    pub clear: u64,
    pub propagation: u64,
    pub user_ns: u64,
}

/// Whether a call works on one mount, or also on all that are below it.
#[derive(Clone, Copy, Eq, PartialEq)]
pub enum Reach {
    Mount,
    Tree,
}

/// Changes the mount that `tree` is the root of. The mounts of a tree all change at once. Needs
/// Linux 5.12.
pub fn set_attributes(
    tree: BorrowedFd<'_>,
    attributes: Attributes,
    reach: Reach,
) -> Result<(), Errno> {
    let flags = libc::AT_EMPTY_PATH | if reach == Reach::Tree { libc::AT_RECURSIVE } else { 0 };
    // SAFETY: the path is a C string, and the size is that of the struct passed.
    let result = unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            tree.as_raw_fd(),
            c"".as_ptr(),
            flags,
            &raw const attributes,
            size_of::<Attributes>(),
        )
    };
    super::checked(result).map(drop)
}

/// The outcome of a mount_setattr(2) that changes nothing, which is made at the first use. It is ENOSYS if
/// the kernel is too old, and EPERM if this process may not mount.
pub static TRIAL: LazyLock<Result<(), Errno>> =
    LazyLock::new(|| set_attributes(rustix::fs::CWD, Attributes::default(), Reach::Mount));

/// Mounts a filesystem that needs no device, and attaches it nowhere. It goes with the descriptor, unless
/// it is attached first.
pub fn detached(fstype: &str, source: Option<&str>) -> Result<OwnedFd, Errno> {
    let context = fsopen(fstype, FsOpenFlags::FSOPEN_CLOEXEC)?;
    if let Some(source) = source {
        fsconfig_set_string(&context, "source", source)?;
    }
    fsconfig_create(&context)?;
    fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())
}
