//! The few parts of the BPF interface that aya does not cover.

use std::os::fd::{AsRawFd, BorrowedFd};

use nix::errno::Errno;

const BPF_PROG_TEST_RUN: libc::c_int = 10;
const BPF_OBJ_GET_INFO_BY_FD: libc::c_int = 15;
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
