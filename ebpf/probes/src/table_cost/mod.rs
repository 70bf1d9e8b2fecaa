//! Times the work that grows with the size of a mount table: reading /proc/mounts and its twins, copying
//! a mount namespace, and tearing one down. These programs are attached only while somebody profiles.

use aya_ebpf::{
    bindings::BPF_NOEXIST,
    macros::{map, raw_tracepoint},
    maps::LruHashMap,
    programs::RawTracePointContext,
};
use mountscope_abi::{Field, Reader, SYSCALL_NUMBERS, Syscall, Task, Timed, TimedWork};

use crate::shared::{
    kernel::{Address, UserAddress, add, current, current_pid, current_tid, entry, now, setting},
    syscall,
    task::{self, CLONE_NEWNS},
};

#[map]
static READERS: LruHashMap<u32, Reader> = LruHashMap::with_max_entries(4096, 0);

/// The work that each thread is in, by its global id. The agent empties this before it attaches.
#[map]
static TIMED: LruHashMap<u32, Timed> = LruHashMap::with_max_entries(1024, 0);

const PROC_SUPER_MAGIC: u64 = 0x9fa0;
const CLONE3: u32 = 435;
const SIGCHLD: u32 = 17;
const TASK_DEAD: u32 = 0x80;
/// Between two reads of one list, the reader parses what it has got. A pause of up to this many
/// nanoseconds counts as part of the reading.
const MAX_PARSE_NS: u64 = 10_000_000;

/// Runs on `sys_enter`.
#[raw_tracepoint]
fn cost_enter(ctx: RawTracePointContext) -> i32 {
    let registers = Address(ctx.arg(0));
    let number = ctx.arg::<u32>(1);
    let argument = |index| syscall::native_argument(registers, index);
    let watched = setting(|settings| &settings.watched[0]);
    if number == watched.read || number == watched.readv || number == watched.pread {
        let file = task::file(argument(0));
        if !syscall::is_compat() && lists_mounts(file.follow(Field::FileDentry)) {
            let is_pread = number == watched.pread;
            begin_read(if is_pread { argument(3) } else { file.read(Field::FilePosition) });
        }
        return 0;
    }
    let is_unshare = (number as usize) < SYSCALL_NUMBERS
        && setting(|settings| &settings.syscalls[number as usize % SYSCALL_NUMBERS][0])
            == Syscall::UNSHARE;
    let mut flags = 0;
    if number == watched.clone || is_unshare {
        flags = argument(0);
    } else if number == CLONE3 {
        UserAddress(argument(0)).load_into(&mut flags);
    }
    if flags & CLONE_NEWNS != 0 && !syscall::is_compat() {
        begin(TimedWork::Copy);
    }
    0
}

/// Runs on `sys_exit`.
#[raw_tracepoint]
fn cost_exit(ctx: RawTracePointContext) -> i32 {
    let Some(timed) = entry(TIMED.get_ptr_mut(current_tid())) else { return 0 };
    if timed.work == TimedWork::Read as u32 {
        if let Some(reader) = reader(&timed.task) {
            reader.last_read = now();
            add(&mut reader.read_ns, (now() - timed.started) as i64);
        }
    } else if timed.work == TimedWork::Copy as u32 && ctx.arg::<i64>(1) >= 0 {
        count_copy(timed);
    }
    let _ = TIMED.remove(current_tid());
    0
}

/// Runs on `sched_process_exit`, which comes before the thread lets go of its namespace.
#[raw_tracepoint]
fn cost_of_leaving(_: RawTracePointContext) -> i32 {
    let ns = task::mount_ns();
    if !ns.is_null() && !task::is_home(ns) {
        begin(TimedWork::Exit);
    }
    0
}

/// Runs on `signal_generate`. A process tells its parent when its exit is over, and the sums must have
/// that exit before the parent can ask for them.
#[raw_tracepoint]
fn cost_at_sigchld(ctx: RawTracePointContext) -> i32 {
    if ctx.arg::<u32>(0) == SIGCHLD
        && let Some(timed) = entry(TIMED.get_ptr_mut(current_tid()))
        && has_torn_down(timed)
    {
        count_copy(timed);
        let _ = TIMED.remove(current_tid());
    }
    0
}

/// Runs on `sched_switch`. For any other thread, its last switch is the only sign that its exit is over.
#[raw_tracepoint]
fn cost_at_last_switch(_: RawTracePointContext) -> i32 {
    if let Some(timed) = entry(TIMED.get_ptr_mut(current_tid()))
        && current().read::<u32>(Field::TaskState) & TASK_DEAD != 0
    {
        if has_torn_down(timed) {
            count_copy(timed);
        }
        let _ = TIMED.remove(current_tid());
    }
    0
}

/// Whether this is an exit after which the namespace is empty. Its memory may be free by now, but reading
/// that does no harm.
#[inline(always)]
fn has_torn_down(timed: &Timed) -> bool {
    let ns = Address(timed.mount_ns);
    timed.work == TimedWork::Exit as u32
        && (ns.read::<u32>(Field::MountNsCount) == 0
            || ns.read::<u32>(Field::MountNsInode) != timed.inode)
}

/// Whether a file is `mounts`, `mountinfo` or `mountstats` in procfs.
#[inline(always)]
fn lists_mounts(dentry: Address) -> bool {
    if dentry.follow(Field::DentrySuper).read::<u64>(Field::SuperMagic) != PROC_SUPER_MAGIC {
        return false;
    }
    let mut name = [0; 8];
    dentry.follow(Field::DentryName).copy_string(&mut name);
    let is = |start: &[u8; 8]| u64::from_ne_bytes(name) == u64::from_ne_bytes(*start);
    is(b"mounts\0\0") || is(b"mountin\0") || is(b"mountst\0")
}

/// Counting the reads at offset zero, instead of opens, also finds a process that keeps the file open
/// and seeks back to its start.
#[inline(always)]
fn begin_read(position: u64) {
    begin(TimedWork::Read);
    let Some(timed) = entry(TIMED.get_ptr_mut(current_tid())) else { return };
    let Some(reader) = reader(&timed.task) else { return };
    if position == 0 {
        add(&mut reader.reads, 1);
    } else if timed.started.wrapping_sub(reader.last_read) <= MAX_PARSE_NS {
        timed.started = reader.last_read;
    }
}

#[inline(never)]
fn begin(work: TimedWork) {
    let started = now();
    let ns = task::mount_ns();
    let inode = ns.read(Field::MountNsInode);
    let timed = Timed { task: Task::default(), started, mount_ns: ns.0, inode, work: work as u32 };
    let _ = TIMED.insert(current_tid(), timed, 0);
    if let Some(timed) = entry(TIMED.get_ptr_mut(current_tid())) {
        task::describe_current(&mut timed.task);
    }
}

#[inline(always)]
fn count_copy(timed: &Timed) {
    if let Some(reader) = reader(&timed.task) {
        add(&mut reader.copies, 1);
        add(&mut reader.copy_ns, (now() - timed.started) as i64);
    }
}

/// The sums of the current process, which `task` describes.
#[inline(always)]
fn reader(task: &Task) -> Option<&'static mut Reader> {
    if READERS.get_ptr(current_pid()).is_none() {
        let new = Reader { task: *task, reads: 0, read_ns: 0, last_read: 0, copies: 0, copy_ns: 0 };
        let _ = READERS.insert(current_pid(), new, BPF_NOEXIST.into());
    }
    entry(READERS.get_ptr_mut(current_pid()))
}
