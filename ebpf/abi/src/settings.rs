//! What the agent tells the probes at load, so that one object serves every architecture.

use bytemuck::{Pod, Zeroable};

use crate::Offsets;

/// Every traced syscall has a number below this.
pub const SYSCALL_NUMBERS: usize = 512;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Settings {
    /// The inode of the mount namespace whose table is kept.
    pub home_ns: u32,
    /// Non-zero if calls in other namespaces are not wanted.
    pub home_only: u32,
    /// Non-zero if the dentries of described mounts are to be watched for renames.
    pub watch_dentries: u32,
    /// Non-zero if a process tree is followed.
    pub follow: u32,
    /// The inode of the pid namespace in which pids are reported.
    pub pid_ns: u32,
    /// The bit of `Field::TaskCompatWord` that marks a 32-bit call.
    pub compat_bit: u32,
    /// Where `pt_regs` keeps the syscall's number.
    pub number_register: u32,
    /// Where `pt_regs` keeps the arguments: of a native call, then of a 32-bit one.
    pub argument_registers: [[u32; 5]; 2],
    /// By number, the native and the 32-bit [`Syscall`](crate::Syscall); zero for one that is not traced.
    pub syscalls: [[u8; 2]; SYSCALL_NUMBERS],
    /// Where `pt_regs` still has the first argument at a syscall's exit: native, then 32-bit.
    pub first_argument_at_exit: [u32; 2],
    /// Native, then 32-bit.
    pub watched: [WatchedSyscalls; 2],
    pub offsets: Offsets,
}

/// The numbers of other syscalls that the probes tell apart. One that does not exist is `u32::MAX`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct WatchedSyscalls {
    pub wait4: u32,
    pub waitpid: u32,
    pub waitid: u32,
    pub read: u32,
    pub pread: u32,
}
