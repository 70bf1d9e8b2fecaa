//! listmount(2) and statmount(2): mounts by their unique ids, with no path walk. Needs Linux 6.8.

use std::ffi::CStr;

use bytemuck::{Pod, Zeroable};
use nix::errno::Errno;

/// These syscall numbers are the same on every architecture.
const SYS_STATMOUNT: libc::c_long = 457;
const SYS_LISTMOUNT: libc::c_long = 458;
const LSMT_ROOT: u64 = u64::MAX;
/// The size of the fixed part of `struct statmount`, which its strings follow.
const STRINGS_AT: usize = 512;
/// How many ids [`list_after`] gives, unless they are the last.
pub const PAGE: usize = 256;
const MAX_BYTES: usize = 16 << 20;

// The kernel's `STATMOUNT_*` bits, which say what is asked for and what was answered.
const SB_BASIC: u64 = 0x1;
const MNT_BASIC: u64 = 0x2;
const PROPAGATE_FROM: u64 = 0x4;
const MNT_ROOT: u64 = 0x8;
const MNT_POINT: u64 = 0x10;
const FS_TYPE: u64 = 0x20;
const MNT_OPTS: u64 = 0x80;
const FS_SUBTYPE: u64 = 0x100;
const SB_SOURCE: u64 = 0x200;

#[repr(C)]
struct Request {
    size: u32,
    spare: u32,
    id: u64,
    parameter: u64,
}

/// The start of `struct statmount`, with the kernel's names.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Fields {
    size: u32,
    mnt_opts: u32,
    mask: u64,
    pub sb_dev_major: u32,
    pub sb_dev_minor: u32,
    sb_magic: u64,
    pub sb_flags: u32,
    fs_type: u32,
    mnt_id: u64,
    mnt_parent_id: u64,
    pub mnt_id_old: u32,
    pub mnt_parent_id_old: u32,
    pub mnt_attr: u64,
    pub mnt_propagation: u64,
    pub mnt_peer_group: u64,
    pub mnt_master: u64,
    pub propagate_from: u64,
    mnt_root: u32,
    mnt_point: u32,
    mnt_ns_id: u64,
    fs_subtype: u32,
    sb_source: u32,
}

pub struct Status<'a> {
    pub fields: Fields,
    pub root: &'a [u8],
    /// Empty if the mount cannot be reached from our root.
    pub target: &'a [u8],
    pub fstype: &'a [u8],
    pub subtype: &'a [u8],
    pub source: &'a [u8],
    /// The filesystem's own options, escaped as in mountinfo. Generic flags such as `ro` and `sync`
    /// are not among them, but in `sb_flags`.
    pub options: &'a [u8],
}

fn call<T: Pod>(
    number: libc::c_long,
    id: u64,
    parameter: u64,
    out: &mut [T],
) -> Result<usize, Errno> {
    let request = Request { size: size_of::<Request>() as u32, spare: 0, id, parameter };
    // SAFETY: statmount takes the length of `out` in bytes, and listmount in ids. The callers pass
    // a slice of bytes to the one and of ids to the other, so `out.len()` is right for both.
    Errno::result(unsafe {
        libc::syscall(number, &raw const request, out.as_mut_ptr(), out.len(), 0)
    })
    .map(|count| count as usize)
}

/// The next few mounts after the id `after` that can be reached from our root, in mountinfo's order. They
/// are few because the kernel lets nobody mount meanwhile, and in a tall stack each takes long.
pub fn list_after(after: u64) -> Result<Vec<u64>, Errno> {
    let mut ids = vec![0u64; PAGE];
    let count = call(SYS_LISTMOUNT, LSMT_ROOT, after, &mut ids)?;
    ids.truncate(count);
    Ok(ids)
}

pub fn list_all_after(after: u64) -> Result<Vec<u64>, Errno> {
    let mut ids: Vec<u64> = Vec::new();
    loop {
        let page = list_after(ids.last().copied().unwrap_or(after))?;
        ids.extend_from_slice(&page);
        if page.len() < PAGE {
            return Ok(ids);
        }
    }
}

/// The id that mountinfo shows for a mount.
pub fn old_id(unique_id: u64) -> Result<u32, Errno> {
    let mut buffer = [0u8; STRINGS_AT];
    call(SYS_STATMOUNT, unique_id, MNT_BASIC, &mut buffer)?;
    Ok(fields(&buffer).mnt_id_old)
}

/// Describes one mount. Fails with ENOENT once the mount has left our namespace.
/// `buffer` grows as needed.
pub fn status(unique_id: u64, buffer: &mut Vec<u8>) -> Result<Status<'_>, Errno> {
    let mask = SB_BASIC
        | MNT_BASIC
        | PROPAGATE_FROM
        | MNT_ROOT
        | MNT_POINT
        | FS_TYPE
        | MNT_OPTS
        | FS_SUBTYPE
        | SB_SOURCE;
    buffer.resize(buffer.len().max(4096), 0);
    while let Err(errno) = call(SYS_STATMOUNT, unique_id, mask, buffer) {
        if errno != Errno::EOVERFLOW || buffer.len() >= MAX_BYTES {
            return Err(errno);
        }
        buffer.resize(buffer.len() * 4, 0);
    }
    let fields = fields(buffer);
    // The kernel leaves an empty string out of the mask.
    let string = |bit: u64, at: u32| {
        let rest = buffer.get(STRINGS_AT + at as usize..).filter(|_| fields.mask & bit != 0);
        rest.and_then(|rest| CStr::from_bytes_until_nul(rest).ok()).map_or(&[][..], CStr::to_bytes)
    };
    Ok(Status {
        root: string(MNT_ROOT, fields.mnt_root),
        target: string(MNT_POINT, fields.mnt_point),
        fstype: string(FS_TYPE, fields.fs_type),
        subtype: string(FS_SUBTYPE, fields.fs_subtype),
        source: string(SB_SOURCE, fields.sb_source),
        options: string(MNT_OPTS, fields.mnt_opts),
        fields,
    })
}

fn fields(buffer: &[u8]) -> Fields {
    bytemuck::pod_read_unaligned(&buffer[..size_of::<Fields>()])
}
