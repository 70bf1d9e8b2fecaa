//! What the task iterator writes for each thread that may be waiting for a filesystem.

use bytemuck::{Pod, Zeroable};

use crate::Task;

/// How many of the innermost frames of a thread's kernel stack are reported.
pub const STACK_FRAMES: usize = 40;
/// The room for the name of a kernel function, with that of its module.
pub const SYMBOL_BYTES: usize = 96;

/// Bits of a task's state and of its flags, which are the same on every kernel that has the iterator.
pub mod task_bits {
    pub const INTERRUPTIBLE: u32 = 0x1;
    pub const UNINTERRUPTIBLE: u32 = 0x2;
    pub const WAKE_KILL: u32 = 0x100;
    pub const NO_LOAD: u32 = 0x400;

    pub const EXITING: u32 = 0x4;
    pub const IO_WORKER: u32 = 0x10;
    pub const KERNEL_THREAD: u32 = 0x20_0000;
}

/// A thread that is asleep. A [`SleeperDetails`] follows it if this sleep has not been reported before.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Sleeper {
    /// The addresses of its `task_struct`, and of the registers that it has saved on entering the kernel.
    pub task: u64,
    pub registers: u64,
    /// How often it has gone to sleep, which tells one sleep from the next.
    pub sleeps: u64,
    pub global_tid: u32,
    pub state: u32,
    pub flags: u32,
    /// The number of its syscall. It is `u32::MAX` in a page fault, and for a 32-bit syscall.
    pub syscall: u32,
    pub is_killed: u32,
    pub has_details: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct SleeperDetails {
    pub task: Task,
    /// The address of the `struct file` that its syscall names, or zero.
    pub file: u64,
    /// The addresses of the `vfsmount` and the dentry of that file, or of where its lookup of a path has got to.
    pub mount: u64,
    pub dentry: u64,
    /// Return addresses, the innermost first, up to the first zero.
    pub frames: [u64; STACK_FRAMES],
}
