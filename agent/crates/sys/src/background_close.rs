//! Has a thread of the kernel close a file, when that would take long.

use std::os::fd::{AsRawFd, OwnedFd};

use nix::errno::Errno;

const IORING_REGISTER_FILES: libc::c_uint = 2;
/// The length of `struct io_uring_params` in 64-bit words.
const PARAMETER_WORDS: usize = 15;

/// Gives a file to an io_uring that does nothing else. The kernel always takes a ring down in the
/// background, and with it the file. If the host refuses io_uring, the file is closed as usual.
pub fn close(file: OwnedFd) -> Result<(), Errno> {
    let mut parameters = [0u64; PARAMETER_WORDS];
    // SAFETY: `parameters` is as long as the struct that the kernel fills in.
    let ring =
        super::own(unsafe { libc::syscall(libc::SYS_io_uring_setup, 1, parameters.as_mut_ptr()) })?;
    let descriptor = file.as_raw_fd();
    // SAFETY: the call reads one descriptor.
    Errno::result(unsafe {
        libc::syscall(
            libc::SYS_io_uring_register,
            ring.as_raw_fd(),
            IORING_REGISTER_FILES,
            &raw const descriptor,
            1,
        )
    })?;
    // The ring must be the last to let go.
    drop(file);
    Ok(())
}
