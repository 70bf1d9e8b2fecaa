//! The error that a traced call returned, and what it most often means.

#[cfg_attr(target_os = "linux", path = "linux.rs")]
#[cfg_attr(not(target_os = "linux"), path = "elsewhere.rs")]
mod system;

use mountscope_abi::Syscall;

pub use self::system::Errno;
use super::Named;

/// An errno. On the wire it is the name of its constant, such as `EBUSY`.
pub type CallError = Named<Errno>;

/// What `errno` most often means when `syscall` returns it, as advice for an operator.
pub fn error_hint(syscall: Syscall, errno: Errno) -> Option<&'static str> {
    Some(match (syscall, errno) {
        (Syscall::Umount2, Errno::EBUSY) => {
            "the mount is in use, and `mountscope why` names what holds it"
        }
        (Syscall::Umount2, Errno::EINVAL) => "the target is not a mount point, or is locked",
        (Syscall::Mount | Syscall::MoveMount, Errno::ENOSPC) => {
            "a mount namespace has probably reached the limit fs.mount-max"
        }
        (Syscall::Mount | Syscall::Fsopen, Errno::ENODEV) => {
            "the kernel has no such filesystem type, so check its name and its module"
        }
        (Syscall::Mount | Syscall::Fsconfig, Errno::EINVAL) => {
            "check the options and the source, and see dmesg"
        }
        (Syscall::Mount, Errno::ENOTDIR) => {
            "a file can be mounted only on a file, and a directory only on a directory"
        }
        (_, Errno::ENOENT) => "a path does not exist",
        (_, Errno::EPERM | Errno::EACCES) => {
            "check the caller's capabilities and its security policy"
        }
        _ => return None,
    })
}
