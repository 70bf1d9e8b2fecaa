//! Counts who reads /proc/mounts and mountinfo. Attached only while somebody profiles.

use aya_ebpf::{
    macros::{map, raw_tracepoint},
    maps::LruHashMap,
    programs::RawTracePointContext,
};
use mountscope_abi::{Field, Reader, Task};

use crate::{
    kernel::{Address, add, current_pid, entry, setting},
    syscall, task,
};

#[map]
static READERS: LruHashMap<u32, Reader> = LruHashMap::with_max_entries(4096, 0);

const PROC_SUPER_MAGIC: u64 = 0x9fa0;

/// Counts each read at offset zero of a list of mounts. It runs on `sys_enter`. Counting reads
/// instead of opens also finds a process that keeps the file open and seeks back to its start.
#[raw_tracepoint]
fn count_readers(ctx: RawTracePointContext) -> i32 {
    let (registers, number) = (Address(ctx.arg(0)), ctx.arg::<u32>(1));
    let is_pread = number == setting(|s| &s.watched[0].pread);
    if (is_pread || number == setting(|s| &s.watched[0].read)) && !syscall::is_compat() {
        let file = task::file(syscall::argument(registers, 0, false));
        let position = if is_pread {
            syscall::argument(registers, 3, false)
        } else {
            file.read(Field::FilePosition)
        };
        if position == 0 && lists_mounts(file.follow(Field::FileDentry)) {
            count_read();
        }
    }
    0
}

#[inline(always)]
fn lists_mounts(dentry: Address) -> bool {
    if dentry.follow(Field::DentrySuper).read::<u64>(Field::SuperMagic) != PROC_SUPER_MAGIC {
        return false;
    }
    let mut name = [0; 8];
    dentry.follow(Field::DentryName).copy_string(&mut name);
    let name = u64::from_ne_bytes(name);
    name == u64::from_ne_bytes(*b"mounts\0\0") || name == u64::from_ne_bytes(*b"mountin\0")
}

#[inline(always)]
fn count_read() {
    if let Some(reader) = entry(READERS.get_ptr_mut(current_pid())) {
        return add(&mut reader.reads, 1);
    }
    let mut reader = Reader { task: Task::default(), reads: 1 };
    task::describe_current(&mut reader.task);
    let _ = READERS.insert(current_pid(), reader, 0);
}
