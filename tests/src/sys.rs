//! Syscalls that neither nix nor rustix wraps.

#![expect(unsafe_code, reason = "raw syscalls")]

use std::{
    ffi::CString,
    os::{
        fd::{AsRawFd, BorrowedFd},
        unix::ffi::OsStrExt,
    },
    path::Path,
};

use nix::errno::Errno;

/// `attributes` are set, clear, propagation and the user namespace's descriptor.
pub fn mount_setattr(
    directory: BorrowedFd<'_>,
    path: &Path,
    flags: i32,
    attributes: [u64; 4],
) -> Result<(), Errno> {
    let path = CString::new(path.as_os_str().as_bytes()).map_err(|_| Errno::EINVAL)?;
    // SAFETY: the path is a C string, and the size is that of the array.
    Errno::result(unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            directory.as_raw_fd(),
            path.as_ptr(),
            flags,
            attributes.as_ptr(),
            size_of_val(&attributes),
        )
    })
    .map(drop)
}
