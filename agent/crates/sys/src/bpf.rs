//! The few parts of the BPF interface that aya does not cover.

use std::{
    ffi::CStr,
    fs::File,
    os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
};

use nix::errno::Errno;

const BPF_PROG_TEST_RUN: libc::c_int = 10;
const BPF_OBJ_GET_INFO_BY_FD: libc::c_int = 15;
const BPF_RAW_TRACEPOINT_OPEN: libc::c_int = 17;
const BPF_LINK_CREATE: libc::c_int = 28;
const BPF_ITER_CREATE: libc::c_int = 33;
const BPF_TRACE_ITER: u64 = 28;
/// The length of `struct bpf_prog_info` in 64-bit words, up to and including `recursion_misses`.
const INFO_WORDS: usize = 27;

/// Wraps a `bytemuck::Pod` type so that it can be a key or a value of one of aya's maps.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Plain<T>(pub T);

// SAFETY: aya asks for what bytemuck guarantees: no padding, and no invalid bit patterns.
unsafe impl<T: bytemuck::Pod> aya::Pod for Plain<T> {}

#[repr(C)]
struct InfoRequest {
    descriptor: u32,
    length: u32,
    info: u64,
}

/// The start of `bpf_attr` for `BPF_PROG_TEST_RUN`.
#[derive(Default)]
#[repr(C)]
struct RunRequest {
    descriptor: u32,
    /// The result, and the members that are for packets.
    unused: [u32; 9],
    context_bytes: u32,
    context_bytes_out: u32,
    context: u64,
}

/// Runs a raw tracepoint program once, on the calling thread. aya can do that only for as long as it
/// has the whole object.
pub fn run(program: BorrowedFd<'_>, arguments: &[u64]) -> Result<(), Errno> {
    let mut request = RunRequest {
        descriptor: program.as_raw_fd() as u32,
        context_bytes: size_of_val(arguments) as u32,
        context: if arguments.is_empty() { 0 } else { arguments.as_ptr() as u64 },
        ..RunRequest::default()
    };
    // SAFETY: the kernel only reads `arguments`, and writes only the result, which is in `request`.
    Errno::result(unsafe {
        libc::syscall(libc::SYS_bpf, BPF_PROG_TEST_RUN, &raw mut request, size_of::<RunRequest>())
    })
    .map(drop)
}

/// How often the kernel skipped the program because it was already running on that CPU.
pub fn recursion_misses(program: BorrowedFd<'_>) -> Result<u64, Errno> {
    let mut info = [0u64; INFO_WORDS];
    let mut request = InfoRequest {
        descriptor: program.as_raw_fd() as u32,
        length: size_of_val(&info) as u32,
        info: info.as_mut_ptr() as u64,
    };
    // SAFETY: `info` is as long as the request says. The pointers and lengths in it are zero, so
    // the kernel writes nowhere else.
    Errno::result(unsafe {
        libc::syscall(
            libc::SYS_bpf,
            BPF_OBJ_GET_INFO_BY_FD,
            &raw mut request,
            size_of::<InfoRequest>(),
        )
    })?;
    Ok(info[INFO_WORDS - 1])
}

/// Attaches a program to a raw tracepoint, for as long as the result is kept. aya can do that only while it has
/// the whole object.
pub fn attach_raw(program: BorrowedFd<'_>, tracepoint: &CStr) -> Result<OwnedFd, Errno> {
    open(BPF_RAW_TRACEPOINT_OPEN, [tracepoint.as_ptr() as u64, program.as_raw_fd() as u64])
}

/// Makes the link from which [`iterate`] starts an iterator program. aya's own link is good for one run only.
pub fn link_iterator(program: BorrowedFd<'_>) -> Result<OwnedFd, Errno> {
    open(BPF_LINK_CREATE, [program.as_raw_fd() as u64, BPF_TRACE_ITER])
}

/// Gives a file whose reader runs the iterator, and gets what that writes.
pub fn iterate(link: BorrowedFd<'_>) -> Result<File, Errno> {
    open(BPF_ITER_CREATE, [link.as_raw_fd() as u64, 0]).map(File::from)
}

/// Runs a command that makes a descriptor. `request` is the start of its `bpf_attr`, on a little-endian machine.
fn open(command: libc::c_int, request: [u64; 2]) -> Result<OwnedFd, Errno> {
    // SAFETY: these commands only read the request, and the string that one of them points to.
    let descriptor = Errno::result(unsafe {
        libc::syscall(libc::SYS_bpf, command, &raw const request, size_of_val(&request))
    })?;
    // SAFETY: the kernel has just made this descriptor, and nothing else has it.
    Ok(unsafe { OwnedFd::from_raw_fd(descriptor as i32) })
}
