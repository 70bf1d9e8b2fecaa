//! What differs between architectures: syscall numbers and the registers that carry arguments.

use mountscope_abi::{FUNCTION_ARGUMENTS, Settings, Syscall, WatchedSyscalls};

use super::{error::ProbeError, file_calls};

/// Stands for the number of a syscall that an architecture does not have.
const NONE: u32 = u32::MAX;

/// Each pair here has the value for native callers first, and then the one for 32-bit callers.
pub struct Architecture {
    /// How the names of the kernel's syscall functions begin. There is a second prefix only if
    /// 32-bit callers have functions of their own.
    pub prefixes: &'static [&'static str],
    /// The number and our code of each syscall that is older than Linux 5.2. Later syscalls have
    /// the same number on every architecture, and are in [`NEW_NUMBERS`].
    old_numbers: [&'static [(usize, u8)]; 2],
    /// This and the next four are offsets in the kernel's `struct pt_regs`.
    number_register: u32,
    argument_registers: [[u32; 5]; 2],
    first_argument_at_exit: [u32; 2],
    /// The registers of a function inside the kernel, which kprobes read.
    function_registers: [u32; FUNCTION_ARGUMENTS],
    result_register: u32,
    watched: [WatchedSyscalls; 2],
    /// The flag that marks a thread's syscall as 32-bit: `TS_COMPAT` or `TIF_32BIT`.
    compat_bit: u32,
}

const NEW_NUMBERS: &[(usize, u8)] = &[
    (428, Syscall::OpenTree as u8),
    (429, Syscall::MoveMount as u8),
    (430, Syscall::Fsopen as u8),
    (431, Syscall::Fsconfig as u8),
    (432, Syscall::Fsmount as u8),
    (433, Syscall::Fspick as u8),
    (442, Syscall::MountSetattr as u8),
    (467, Syscall::OpenTreeAttr as u8),
];

const X86_64: Architecture = Architecture {
    prefixes: &["__x64_sys_", "__ia32_sys_"],
    old_numbers: [
        &[
            (165, Syscall::Mount as u8),
            (166, Syscall::Umount2 as u8),
            (155, Syscall::PivotRoot as u8),
            (272, Syscall::UNSHARE),
        ],
        &[
            (21, Syscall::Mount as u8),
            (22, Syscall::OLD_UMOUNT),
            (52, Syscall::Umount2 as u8),
            (217, Syscall::PivotRoot as u8),
            (310, Syscall::UNSHARE),
        ],
    ],
    number_register: 120,
    // Native callers use di, si, dx, r10 and r8. 32-bit callers use bx, cx, dx, si and di.
    argument_registers: [[112, 104, 96, 56, 72], [40, 88, 96, 104, 112]],
    first_argument_at_exit: [112, 40],
    // Functions take di, si, dx and cx, and return ax.
    function_registers: [112, 104, 96, 88],
    result_register: 80,
    watched: [
        WatchedSyscalls {
            wait4: 61,
            waitpid: NONE,
            waitid: 247,
            read: 0,
            pread: 17,
            readv: 19,
            clone: 56,
        },
        WatchedSyscalls {
            wait4: 114,
            waitpid: 7,
            waitid: 284,
            read: 3,
            pread: 180,
            readv: 145,
            clone: 120,
        },
    ],
    compat_bit: 0x2,
};

const ARM64: Architecture = Architecture {
    prefixes: &["__arm64_sys_"],
    old_numbers: [
        &[
            (40, Syscall::Mount as u8),
            (39, Syscall::Umount2 as u8),
            (41, Syscall::PivotRoot as u8),
            (97, Syscall::UNSHARE),
        ],
        &[
            (21, Syscall::Mount as u8),
            (52, Syscall::Umount2 as u8),
            (218, Syscall::PivotRoot as u8),
            (337, Syscall::UNSHARE),
        ],
    ],
    number_register: 280,
    argument_registers: [[0, 8, 16, 24, 32]; 2],
    // The result overwrites x0, and the kernel keeps the argument in orig_x0.
    first_argument_at_exit: [272; 2],
    function_registers: [0, 8, 16, 24],
    result_register: 0,
    watched: [
        WatchedSyscalls {
            wait4: 260,
            waitpid: NONE,
            waitid: 95,
            read: 63,
            pread: 67,
            readv: 65,
            clone: 220,
        },
        WatchedSyscalls {
            wait4: 114,
            waitpid: NONE,
            waitid: 280,
            read: 3,
            pread: 180,
            readv: 145,
            clone: 120,
        },
    ],
    compat_bit: 1 << 22,
};

impl Architecture {
    pub fn current() -> Result<&'static Self, ProbeError> {
        match std::env::consts::ARCH {
            "x86_64" => Ok(&X86_64),
            "aarch64" => Ok(&ARM64),
            _ => Err(ProbeError::Architecture),
        }
    }

    pub fn configure(&self, settings: &mut Settings) {
        settings.number_register = self.number_register;
        settings.argument_registers = self.argument_registers;
        settings.first_argument_at_exit = self.first_argument_at_exit;
        settings.function_registers = self.function_registers;
        settings.result_register = self.result_register;
        settings.watched = self.watched;
        settings.file_calls = file_calls::codes();
        settings.compat_bit = self.compat_bit;
        for (abi, old_numbers) in self.old_numbers.iter().enumerate() {
            for (number, code) in old_numbers.iter().chain(NEW_NUMBERS) {
                settings.syscalls[*number][abi] = *code;
            }
        }
    }
}
