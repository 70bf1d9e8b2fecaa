//! The settings that the agent gives the probes when it loads them. They hold all that differs
//! between kernels and architectures, so that one compiled object serves them all.

use bytemuck::{Pod, Zeroable};

use crate::Offsets;

/// Every traced syscall has a number below this.
pub const SYSCALL_NUMBERS: usize = 512;

/// How many words of the kernel's memory the agent can read by running one program.
pub const WORDS_AT_ONCE: usize = 256;

/// How many arguments of a kernel function a probe can read.
pub const FUNCTION_ARGUMENTS: usize = 4;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Settings {
    /// The inode of the mount namespace whose table is kept.
    pub home_ns: u32,
    /// Non-zero if calls in other namespaces are not wanted.
    pub home_only: u32,
    /// Non-zero if the dentries of described mounts are to be watched for renames.
    pub watch_dentries: u32,
    /// Non-zero if the probes mark the agent's descendants, as for `trace -- COMMAND`.
    pub mark_descendants: u32,
    /// The inode of the pid namespace in which pids are reported.
    pub pid_ns: u32,
    /// The bit of `Field::TaskCompatWord` that marks a 32-bit call.
    pub compat_bit: u32,
    /// The offset of the syscall's number in `pt_regs`.
    pub number_register: u32,
    /// The offsets of the arguments in `pt_regs`: first for a native call, then for a 32-bit one.
    pub argument_registers: [[u32; 5]; 2],
    /// For each syscall number, the code of the [`Syscall`](crate::Syscall) that it means in a
    /// native call and in a 32-bit one. The code is zero if that syscall is not traced.
    pub syscalls: [[u8; 2]; SYSCALL_NUMBERS],
    /// For each number of a native syscall, the code of its [`FileCall`](crate::FileCall), or zero.
    pub file_calls: [u8; SYSCALL_NUMBERS],
    /// The same for its [`ChangeCall`](crate::ChangeCall). All are zero if no walks and no freezes are wanted.
    pub change_calls: [u8; SYSCALL_NUMBERS],
    /// The offset in `pt_regs` at which the first argument can still be found when a syscall exits:
    /// first for a native call, then for a 32-bit one.
    pub first_argument_at_exit: [u32; 2],
    /// The numbers of the wait, read and clone syscalls: first the native ones, then the 32-bit ones.
    pub watched: [WatchedSyscalls; 2],
    /// The offsets in `pt_regs` at which a kprobe finds a kernel function's arguments, and its result.
    pub function_registers: [u32; FUNCTION_ARGUMENTS],
    pub result_register: u32,
    pub offsets: Offsets,
}

/// The numbers of the syscalls that the probes watch for helpers and for the cost of a table. A
/// syscall that the architecture lacks has the number `u32::MAX`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct WatchedSyscalls {
    pub wait4: u32,
    pub waitpid: u32,
    pub waitid: u32,
    pub read: u32,
    pub pread: u32,
    pub readv: u32,
    pub clone: u32,
}
