//! Block devices: loop devices, whether a filesystem is active on a device, and its quotas.
//! Needs Linux 5.8.

use std::{
    ffi::CString,
    os::fd::{AsRawFd, OwnedFd},
};

use linux_raw_sys::loop_device::{
    LO_FLAGS_AUTOCLEAR, LOOP_CONFIGURE, LOOP_CTL_GET_FREE, LOOP_GET_STATUS64, loop_config,
    loop_info64,
};
use rustix::{
    fs::{FileType, Mode, OFlags, ResolveFlags, fstat, major, minor, open, openat2},
    io::Errno,
};

use super::checked;

pub struct LoopSetup<'a> {
    pub file: &'a OwnedFd,
    pub offset: u64,
    /// How many bytes of the file the device shows. Zero stands for all from `offset` on.
    pub size_limit: u64,
}

pub struct LoopStatus {
    /// The major and minor number of the filesystem that the device's file is on.
    pub file_dev: (u32, u32),
    pub inode: u64,
    pub offset: u64,
    pub size_limit: u64,
}

/// Puts a file behind a free loop device, which detaches itself when its last user has gone. Gives
/// the device's path and a handle. Fails with EBUSY if another program took that device first.
pub fn attach_loop(setup: &LoopSetup<'_>) -> Result<(String, OwnedFd), Errno> {
    let flags = OFlags::RDWR | OFlags::CLOEXEC;
    let control = open("/dev/loop-control", flags, Mode::empty())?;
    // SAFETY: this request takes no argument.
    let number =
        checked(unsafe { libc::ioctl(control.as_raw_fd(), LOOP_CTL_GET_FREE as _) }.into())?;
    let path = format!("/dev/loop{number}");
    let device = open(&path, flags, Mode::empty())?;
    // SAFETY: the struct holds only numbers, so all zeros is a valid value.
    let mut config: loop_config = unsafe { std::mem::zeroed() };
    config.fd = setup.file.as_raw_fd().unsigned_abs();
    config.info.lo_offset = setup.offset;
    config.info.lo_sizelimit = setup.size_limit;
    config.info.lo_flags = LO_FLAGS_AUTOCLEAR as u32;
    // SAFETY: this request reads one `loop_config`.
    let result = unsafe { libc::ioctl(device.as_raw_fd(), LOOP_CONFIGURE as _, &raw const config) };
    checked(result.into())?;
    // A descriptor that is open for writing keeps some kernels from mounting the device.
    Ok((path.clone(), open(path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())?))
}

pub fn loop_status(device: &OwnedFd) -> Result<LoopStatus, Errno> {
    // SAFETY: the struct holds only numbers, so all zeros is a valid value.
    let mut info: loop_info64 = unsafe { std::mem::zeroed() };
    // SAFETY: this request writes one `loop_info64`.
    let result = unsafe { libc::ioctl(device.as_raw_fd(), LOOP_GET_STATUS64 as _, &raw mut info) };
    checked(result.into())?;
    Ok(LoopStatus {
        file_dev: (major(info.lo_device), minor(info.lo_device)),
        inode: info.lo_inode,
        offset: info.lo_offset,
        size_limit: info.lo_sizelimit,
    })
}

/// Whether the kernel has a superblock on this device, in any namespace or in none.
///
/// quotactl(2) begins by looking that superblock up, and fails with ENODEV if there is none. Unlike
/// opening the device exclusively, that disturbs nobody. It does not find btrfs.
pub fn has_superblock(node: &[u8]) -> Result<bool, Errno> {
    let ask = |node: *const libc::c_char| {
        let command = libc::QCMD(libc::Q_GETFMT, 0);
        let mut format = 0u32;
        // SAFETY: `node` is null or a C string, and this command writes one `u32`.
        checked(unsafe { libc::quotactl(command, node, 0, (&raw mut format).cast()) }.into())
    };
    // ENOSYS can mean a kernel without quotas, which looks nothing up, or a filesystem without them,
    // which proves a superblock. A first call that names no device rules the former out.
    if let Err(errno @ (Errno::NOSYS | Errno::PERM)) = ask(std::ptr::null()) {
        return Err(errno);
    }
    match ask(CString::new(node).map_err(|_| Errno::INVAL)?.as_ptr()) {
        Err(Errno::NODEV) => Ok(false),
        Ok(_) | Err(Errno::SRCH | Errno::NOSYS | Errno::INVAL) => Ok(true),
        Err(errno) => Err(errno),
    }
}

/// The limits and the usage of one project on a filesystem, for blocks of 512 bytes or for inodes.
#[derive(Clone, Copy)]
pub struct Quota {
    /// Each limit is zero if there is none.
    pub hard_limit: u64,
    pub soft_limit: u64,
    pub used: u64,
    /// When the soft limit begins to be enforced, in seconds since 1970, or zero if it is not exceeded.
    pub grace_ends: u32,
}

/// A project's quotas on blocks and on inodes. This goes by the device, and so holds no mount. It uses the
/// command that was made for XFS, which ext4 has too, since the other one waits for a frozen filesystem.
pub fn project_quotas(node: &str, project: u32) -> Result<[Quota; 2], Errno> {
    const Q_XGETQUOTA: libc::c_int = 0x5803;
    const PRJQUOTA: libc::c_int = 2;

    let node = CString::new(node).map_err(|_| Errno::INVAL)?;
    let command = libc::QCMD(Q_XGETQUOTA, PRJQUOTA);
    let mut words = [0u64; 14];
    // SAFETY: `node` is a C string, and this command writes one `fs_disk_quota`, which has 112 bytes.
    let result = unsafe {
        libc::quotactl(command, node.as_ptr(), project.cast_signed(), words.as_mut_ptr().cast())
    };
    checked(result.into())?;
    let [_, hard_blocks, soft_blocks, hard_inodes, soft_inodes, blocks, inodes, timers, ..] = words;
    let [inode_timer, block_timer]: [u32; 2] = bytemuck::cast(timers);
    Ok([
        Quota {
            hard_limit: hard_blocks,
            soft_limit: soft_blocks,
            used: blocks,
            grace_ends: block_timer,
        },
        Quota {
            hard_limit: hard_inodes,
            soft_limit: soft_inodes,
            used: inodes,
            grace_ends: inode_timer,
        },
    ])
}

/// The major and the minor number of the block device that a path under /dev leads to. The lookup never leaves the
/// filesystem of /dev, which is in memory, so it cannot hang.
pub fn device_at(path: &[u8]) -> Option<(u32, u32)> {
    let flags = OFlags::PATH | OFlags::CLOEXEC;
    let how = ResolveFlags::BENEATH | ResolveFlags::NO_XDEV;
    let directory = open("/dev", flags, Mode::empty()).ok()?;
    let node = openat2(directory, path.strip_prefix(b"/dev/")?, flags, Mode::empty(), how).ok()?;
    let status = fstat(node).ok()?;
    FileType::from_raw_mode(status.st_mode)
        .is_block_device()
        .then(|| (major(status.st_rdev), minor(status.st_rdev)))
}
