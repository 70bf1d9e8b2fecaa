//! Asks the device mapper for the status of a device, as `dmsetup status --noflush` does.

use std::{
    ffi::CStr,
    os::fd::{AsRawFd, OwnedFd},
};

use bytemuck::{Pod, Zeroable};
use rustix::{
    fs::{Mode, OFlags, makedev, open},
    io::Errno,
};

use super::checked;

const DM_TABLE_STATUS: u32 = 0xc138_fd0c;
/// Without this, a thin pool commits its metadata first, and that waits for its devices.
const DM_NOFLUSH_FLAG: u32 = 1 << 11;
/// The status of a device with more targets than fit in this is cut short.
const ANSWER_BYTES: usize = 16 << 10;
/// The size of `struct dm_ioctl`, and that of `struct dm_target_spec`.
const HEADER_BYTES: usize = 312;
const TARGET_BYTES: usize = 40;

/// The start of `struct dm_ioctl`. Its name and its uuid follow, and are left empty.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Header {
    version: [u32; 3],
    data_size: u32,
    data_start: u32,
    target_count: u32,
    open_count: u32,
    flags: u32,
    event_number: u32,
    padding: u32,
    dev: u64,
}

pub struct Control(OwnedFd);

impl Control {
    pub fn open() -> Result<Self, Errno> {
        open("/dev/mapper/control", OFlags::RDWR | OFlags::CLOEXEC, Mode::empty()).map(Self)
    }

    /// The type and the status line of each target. That is never its table, which can hold a key. This takes the
    /// target's locks, so it can block.
    pub fn status(&self, major: u32, minor: u32) -> Result<Vec<(String, String)>, Errno> {
        let header = Header {
            version: [4, 0, 0],
            data_size: ANSWER_BYTES as u32,
            data_start: HEADER_BYTES as u32,
            flags: DM_NOFLUSH_FLAG,
            dev: makedev(major, minor),
            ..Header::default()
        };
        let mut answer = vec![0; ANSWER_BYTES];
        answer[..size_of::<Header>()].copy_from_slice(bytemuck::bytes_of(&header));
        checked(
            // SAFETY: this request reads and writes at most `data_size` bytes, which is the size of the buffer.
            unsafe { libc::ioctl(self.0.as_raw_fd(), DM_TABLE_STATUS as _, answer.as_mut_ptr()) }
                .into(),
        )?;
        let header: Header = bytemuck::pod_read_unaligned(&answer[..size_of::<Header>()]);
        let data = answer.get(header.data_start as usize..).unwrap_or_default();
        let text = |bytes: &[u8]| {
            Some(CStr::from_bytes_until_nul(bytes).ok()?.to_string_lossy().into_owned())
        };
        let mut offset = 0;
        let next = |_| {
            let target = data.get(offset..)?;
            offset = u32::from_ne_bytes(target.get(20..24)?.try_into().ok()?) as usize;
            let kind = text(target.get(24..TARGET_BYTES)?)
                .filter(|kind| !kind.is_empty() && offset != 0)?;
            Some((kind, text(target.get(TARGET_BYTES..)?)?))
        };
        Ok((0..header.target_count).map_while(next).collect())
    }
}
