//! Remembers who has frozen each filesystem, which the kernel does not.

use aya_ebpf::{macros::map, maps::LruHashMap};
use mountscope_abi::{Field, Task};

use crate::shared::{
    functions::{Arguments, program},
    kernel::Address,
    syscall, task,
};

const FIFREEZE: u32 = 0xc004_5877;
const FITHAW: u32 = 0xc004_5878;

/// By the filesystem's device number. An entry counts only while that is frozen.
#[map]
static FREEZERS: LruHashMap<u32, Task> = LruHashMap::with_max_entries(1024, 0);

program!(freeze_begins, fentry, _fentry, |call: FEntryContext| note_freeze(call.argument(0)));

#[inline(always)]
pub fn at_ioctl(registers: Address) {
    let request = syscall::native_argument(registers, 1) as u32;
    if request != FIFREEZE && request != FITHAW {
        return;
    }
    let file = task::file(syscall::native_argument(registers, 0));
    let superblock = file.follow(Field::FileInode).follow(Field::InodeSuper);
    if request == FIFREEZE {
        note_freeze(superblock);
    } else {
        // The next freeze may be one that the kernel makes by itself, which is not seen from here.
        let _ = FREEZERS.remove(superblock.read::<u32>(Field::SuperDev));
    }
}

#[inline(always)]
fn note_freeze(superblock: Address) {
    // A second freeze fails.
    if superblock.read::<u16>(Field::SuperFrozen) == 0 {
        let mut freezer = Task::default();
        task::describe_current(&mut freezer);
        let _ = FREEZERS.insert(superblock.read::<u32>(Field::SuperDev), freezer, 0);
    }
}
