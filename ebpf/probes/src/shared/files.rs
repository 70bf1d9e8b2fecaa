//! Tells the calls and the files that have to do with storage from the rest.

use mountscope_abi::{Field, SYSCALL_NUMBERS};

use super::kernel::{Address, setting};

pub const AT_FDCWD: u64 = -100_i64 as u64;
const TYPE_MASK: u16 = 0o170_000;
const REGULAR: u16 = 0o100_000;
const DIRECTORY: u16 = 0o040_000;
const CHARACTER_DEVICE: u16 = 0o020_000;
/// `SB_KERNMOUNT` and `SB_NOUSER`, which mark the filesystems of pipes, sockets and the like.
const INTERNAL: u64 = 1 << 22 | 1 << 31;

/// The code of the [`FileCall`](mountscope_abi::FileCall) that a native syscall is, or zero.
#[inline(always)]
pub fn call_numbered(number: u32) -> u8 {
    let index = core::hint::black_box(number as usize) % SYSCALL_NUMBERS;
    let code = setting(|settings| &settings.file_calls[index]);
    if (number as usize) < SYSCALL_NUMBERS { code } else { 0 }
}

/// Whether a `struct file` is a regular file or a directory of a filesystem that can be mounted.
#[inline(never)]
pub fn is_stored(file: Address) -> bool {
    if file.is_null() {
        return false;
    }
    let inode = file.follow(Field::FileInode);
    matches!(inode.read::<u16>(Field::InodeMode) & TYPE_MASK, REGULAR | DIRECTORY)
        && inode.follow(Field::InodeSuper).read::<u64>(Field::SuperFlags) & INTERNAL == 0
}

#[inline(always)]
pub fn is_character_device(file: Address) -> bool {
    file.follow(Field::FileInode).read::<u16>(Field::InodeMode) & TYPE_MASK == CHARACTER_DEVICE
}
