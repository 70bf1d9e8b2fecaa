//! Syscalls that neither nix nor rustix wraps.

#![expect(unsafe_code, reason = "raw syscalls")]

use std::{
    ffi::CString,
    io::Write,
    num::NonZeroUsize,
    os::{
        fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::Path,
};

use nix::{
    errno::Errno,
    sys::{
        mman::{MapFlags, ProtFlags, mmap, munmap},
        signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction},
    },
};

/// The number of open_tree_attr(2), which is the same on every architecture that we run on.
const SYS_OPEN_TREE_ATTR: libc::c_long = 467;

/// Calls mount_setattr(2). `attributes` are the fields of `struct mount_attr`: the flags to set,
/// the flags to clear, the propagation and the user namespace's descriptor.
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

/// Calls open_tree_attr(2), which needs Linux 6.15. `path` is absolute, and `attributes` are those
/// of [`mount_setattr`].
pub fn open_tree_attr(path: &str, flags: u32, attributes: [u64; 4]) -> Result<OwnedFd, Errno> {
    let path = CString::new(path).map_err(|_| Errno::EINVAL)?;
    // SAFETY: the path is a C string, and the size is that of the array.
    let descriptor = Errno::result(unsafe {
        libc::syscall(
            SYS_OPEN_TREE_ATTR,
            libc::AT_FDCWD,
            path.as_ptr(),
            flags,
            attributes.as_ptr(),
            size_of_val(&attributes),
        )
    })?;
    // SAFETY: the descriptor is new, so nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(descriptor as i32) })
}

/// mount(2) with its source, target, type and options each in a page that is not yet faulted in.
pub fn mount_from_untouched_pages(strings: [&str; 4]) -> Result<(), Errno> {
    const LENGTH: NonZeroUsize = NonZeroUsize::new(4096).unwrap();
    let pages = strings.map(|string| {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(CString::new(string).unwrap().as_bytes_with_nul()).unwrap();
        // SAFETY: a new mapping, at an address of the kernel's choice.
        unsafe { mmap(None, LENGTH, ProtFlags::PROT_READ, MapFlags::MAP_PRIVATE, file, 0) }.unwrap()
    });
    let [source, target, fstype, options] = pages.map(|page| page.as_ptr().cast_const());
    // SAFETY: each page holds a C string.
    let result = Errno::result(unsafe {
        libc::mount(source.cast(), target.cast(), fstype.cast(), 0, options)
    });
    for page in pages {
        // SAFETY: it was mapped above, and nothing refers to it any more.
        unsafe { munmap(page, LENGTH.get()) }.unwrap();
    }
    result.map(drop)
}

/// Sets what this process does with SIGCHLD: ignores it or takes the default, with these flags.
pub fn set_sigchld(ignored: bool, flags: SaFlags) {
    let handler = if ignored { SigHandler::SigIgn } else { SigHandler::SigDfl };
    // SAFETY: neither of these runs code of ours.
    unsafe { sigaction(Signal::SIGCHLD, &SigAction::new(handler, flags, SigSet::empty())) }
        .unwrap();
}

/// Runs `work` while the file is mapped, with no descriptor open on it.
pub fn while_mapped<T>(path: &str, work: impl FnOnce() -> T) -> T {
    let file = std::fs::File::open(path).unwrap();
    let length = NonZeroUsize::MIN;
    // SAFETY: a new mapping, at an address of the kernel's choice.
    let page = unsafe { mmap(None, length, ProtFlags::PROT_READ, MapFlags::MAP_PRIVATE, file, 0) };
    let page = page.unwrap();
    let result = work();
    // SAFETY: it was mapped above, and nothing refers to it.
    unsafe { munmap(page, length.get()) }.unwrap();
    result
}

/// Maps the first page of a file, and reads or writes it once `before` has returned.
pub fn fault_in(file: &std::fs::File, is_write: bool, before: impl FnOnce()) {
    let access = if is_write { ProtFlags::PROT_WRITE } else { ProtFlags::PROT_READ };
    // SAFETY: a new mapping, at an address of the kernel's choice.
    let page =
        unsafe { mmap(None, NonZeroUsize::MIN, access, MapFlags::MAP_SHARED, file, 0) }.unwrap();
    before();
    // SAFETY: the mapping allows this access, and nothing else refers to it.
    unsafe {
        if is_write {
            page.cast::<u8>().write_volatile(1)
        } else {
            _ = page.cast::<u8>().read_volatile()
        }
        munmap(page, 1).unwrap();
    }
}

/// Writes `data` to a new file through a shared mapping, and leaves it dirty with nothing open: unlike a
/// close, the end of a mapping flushes nothing. `before` runs just before the write, to cut a server off.
pub fn write_through_mapping<T>(path: &str, data: &[u8], before: impl FnOnce() -> T) -> T {
    std::fs::write(path, vec![b'-'; data.len()]).unwrap();
    let file = std::fs::File::options().read(true).write(true).open(path).unwrap();
    let length = NonZeroUsize::new(data.len()).unwrap();
    let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
    // SAFETY: a new mapping, at an address of the kernel's choice.
    let page = unsafe { mmap(None, length, access, MapFlags::MAP_SHARED, file, 0) }.unwrap();
    // SAFETY: the mapping is readable. This brings the page in while the server still answers.
    unsafe { page.cast::<u8>().read_volatile() };
    let result = before();
    // SAFETY: the mapping is writable and as long as `data`, and nothing else refers to it.
    unsafe {
        page.cast::<u8>().as_ptr().copy_from(data.as_ptr(), data.len());
        munmap(page, length.get()).unwrap();
    }
    result
}

/// Shuts down the ext4 or the XFS that a file is on, without flushing its log.
pub fn shut_down(file: &std::fs::File) -> Result<(), Errno> {
    const GOING_DOWN: libc::c_ulong = 0x8004_587d;
    const NO_LOG_FLUSH: u32 = 2;
    // SAFETY: this request reads one `u32`.
    Errno::result(unsafe { libc::ioctl(file.as_raw_fd(), GOING_DOWN, &NO_LOG_FLUSH) }).map(drop)
}

/// Makes an io_uring, and registers a file with it.
pub fn register_with_io_uring(file: &std::fs::File) -> Result<OwnedFd, Errno> {
    const REGISTER_FILES: u32 = 2;
    let mut parameters = [0u64; 15];
    // SAFETY: `parameters` is as long as `struct io_uring_params`.
    let ring = Errno::result(unsafe {
        libc::syscall(libc::SYS_io_uring_setup, 1, parameters.as_mut_ptr())
    })?;
    // SAFETY: the descriptor is new, so nothing else owns it.
    let ring = unsafe { OwnedFd::from_raw_fd(ring as i32) };
    // SAFETY: the call reads one descriptor.
    Errno::result(unsafe {
        libc::syscall(
            libc::SYS_io_uring_register,
            ring.as_raw_fd(),
            REGISTER_FILES,
            &file.as_raw_fd(),
            1,
        )
    })?;
    Ok(ring)
}
