//! Reads the number and the arguments of the current syscall from its saved registers.

use mountscope_abi::Field;

use super::kernel::{Address, current, setting};

/// Whether the current syscall is a 32-bit one on a 64-bit kernel.
#[inline(always)]
pub fn is_compat() -> bool {
    is_compat_in(current())
}

#[inline(always)]
pub fn is_compat_in(task: Address) -> bool {
    task.read::<u32>(Field::TaskCompatWord) & setting(|settings| &settings.compat_bit) != 0
}

#[inline(always)]
pub fn number(registers: Address) -> u32 {
    registers.plus(setting(|settings| &settings.number_register).into()).load()
}

#[inline(always)]
pub fn argument(registers: Address, index: usize, is_compat: bool) -> u64 {
    if is_compat {
        registers
            .plus(setting(|settings| &settings.argument_registers[1][index]).into())
            .load::<u32>()
            .into()
    } else {
        native_argument(registers, index)
    }
}

/// Reads an argument of a syscall that is not a 32-bit one.
#[inline(always)]
pub fn native_argument(registers: Address, index: usize) -> u64 {
    registers.plus(setting(|settings| &settings.argument_registers[0][index]).into()).load()
}

/// Reads the first argument of a syscall that is exiting. On arm64 the result has overwritten that
/// argument's register by then, so this reads the copy that the kernel keeps.
#[inline(always)]
pub fn first_argument_at_exit(registers: Address, is_compat: bool) -> u32 {
    let [native, compat] = setting(|settings| &settings.first_argument_at_exit);
    registers.plus(if is_compat { compat } else { native }.into()).load()
}

/// Reads all of the first argument of a native syscall, at any time until it has exited.
#[inline(always)]
pub fn first_native_argument(registers: Address) -> u64 {
    registers.plus(setting(|settings| &settings.first_argument_at_exit[0]).into()).load()
}
