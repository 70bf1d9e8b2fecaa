//! Reads the number and the arguments of the current syscall from its saved registers.

use mountscope_abi::Field;

use crate::kernel::{Address, current, setting};

/// Whether the current syscall is a 32-bit one on a 64-bit kernel.
#[inline(always)]
pub fn is_compat() -> bool {
    current().read::<u32>(Field::TaskCompatWord) & setting(|s| &s.compat_bit) != 0
}

#[inline(always)]
pub fn number(registers: Address) -> u32 {
    registers.plus(setting(|s| &s.number_register).into()).load()
}

#[inline(always)]
pub fn argument(registers: Address, index: usize, is_compat: bool) -> u64 {
    if is_compat {
        registers.plus(setting(|s| &s.argument_registers[1][index]).into()).load::<u32>().into()
    } else {
        registers.plus(setting(|s| &s.argument_registers[0][index]).into()).load()
    }
}

/// Reads the first argument of a syscall that is exiting. On arm64 the result has overwritten that
/// argument's register by then, so this reads the copy that the kernel keeps.
#[inline(always)]
pub fn first_argument_at_exit(registers: Address, is_compat: bool) -> u32 {
    let [native, compat] = setting(|s| &s.first_argument_at_exit);
    registers.plus(if is_compat { compat } else { native }.into()).load()
}
