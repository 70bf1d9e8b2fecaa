//! The kernel's log, as `dmesg` shows it.

use nix::errno::Errno;

const SYSLOG_ACTION_READ_ALL: libc::c_int = 3;
/// If the log is longer, the kernel gives its end.
const MAX_BYTES: usize = 1 << 20;

/// The latest lines, each as `<PRIORITY>[TIME] TEXT`. Reading them does not consume them.
pub fn read() -> Result<Vec<u8>, Errno> {
    let mut log = vec![0u8; MAX_BYTES];
    // SAFETY: the kernel writes no more than the length that it is given.
    let length = Errno::result(unsafe {
        libc::klogctl(SYSLOG_ACTION_READ_ALL, log.as_mut_ptr().cast(), MAX_BYTES as libc::c_int)
    })?;
    log.truncate(length as usize);
    Ok(log)
}
