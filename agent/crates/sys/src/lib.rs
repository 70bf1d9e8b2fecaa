//! Thin, safe wrappers around what the kernel offers. All of the agent's `unsafe` is here.
//!
//! This crate knows no other crate under `agent/`, and nothing of what the answers are used for.

#![expect(unsafe_code, reason = "this is where raw syscalls are made safe")]

pub mod background_close;
pub mod block;
pub mod bpf;
pub mod btf;
pub mod clock;
pub mod device_mapper;
pub mod fanotify;
pub mod fusectl;
pub mod kernel_log;
pub mod kprobe;
pub mod mapped_memory;
pub mod mount_api;
pub mod outputs;
pub mod panics;
pub mod priority;
pub mod private_file;
pub mod process;
pub mod procfs;
pub mod reader;
pub mod statmount;
pub mod sysfs;
pub mod timerfd;

use std::os::fd::{FromRawFd, OwnedFd};

use nix::errno::Errno;
use tokio::io::{Interest, unix::AsyncFd};

/// Lets a task wait until a descriptor is readable.
pub fn watch_readable(descriptor: OwnedFd) -> std::io::Result<AsyncFd<OwnedFd>> {
    watch(descriptor, Interest::READABLE)
}

pub fn watch(descriptor: OwnedFd, interest: Interest) -> std::io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: an `OwnedFd` stays open, and keeps its number, for as long as it is held.
    Ok(unsafe { AsyncFd::register_with_interest(descriptor, interest) }?)
}

/// Takes ownership of the descriptor that a syscall has just returned.
fn own(result: libc::c_long) -> Result<OwnedFd, Errno> {
    let descriptor = Errno::result(result)?;
    // SAFETY: the descriptor is new, so nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(descriptor as libc::c_int) })
}

/// The result of a libc call that returns -1 and sets errno when it fails.
fn checked(result: libc::c_long) -> Result<libc::c_long, rustix::io::Errno> {
    Errno::result(result).map_err(|errno| rustix::io::Errno::from_raw_os_error(errno as i32))
}

/// Makes a statically linked glibc look up hosts, users and groups with its built-in code only. It
/// would otherwise load the host's name service modules, which are built for another glibc. Call
/// this before any thread is started.
pub fn keep_to_built_in_resolvers() {
    #[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
    {
        unsafe extern "C" {
            fn __nss_configure_lookup(
                database: *const libc::c_char,
                services: *const libc::c_char,
            ) -> libc::c_int;
        }
        for (database, services) in
            [(c"hosts", c"files dns"), (c"passwd", c"files"), (c"group", c"files")]
        {
            // SAFETY: both are C strings that live for ever, and no lookup is under way.
            unsafe { __nss_configure_lookup(database.as_ptr(), services.as_ptr()) };
        }
    }
}

/// How many CPUs were online when this was first asked.
pub fn cpus_online() -> u64 {
    static COUNT: std::sync::LazyLock<u64> = std::sync::LazyLock::new(|| {
        // SAFETY: sysconf only returns a number.
        unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN) }.unsigned_abs()
    });
    *COUNT
}

/// Makes all threads allocate from one heap, since [`release_free_memory`] cannot shrink any other. Call
/// this before any thread is started.
pub fn keep_to_one_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it only sets a number in the allocator.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
    }
}

/// Gives freed memory back to the kernel. Loading eBPF programs leaves some 30 MiB of it.
pub fn release_free_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it touches only the allocator's own lists, under their locks.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Raises the limit on open files as far as is allowed. Every connection and every worker takes some.
pub fn allow_more_open_files() {
    use nix::sys::resource::{Resource, getrlimit, setrlimit};
    if let Ok((_, hard_limit)) = getrlimit(Resource::RLIMIT_NOFILE) {
        let _ = setrlimit(Resource::RLIMIT_NOFILE, hard_limit.min(65_536), hard_limit);
    }
}
