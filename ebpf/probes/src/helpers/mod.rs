//! Follows mount helpers, such as `mount.nfs`, from their exec to the wait that reaps them.
//!
//! If something else takes a helper's exit status, the wait of the thread that started it fails
//! with `ECHILD`, and the mount seems to have failed. These probes report both waits, so that the
//! agent can say who took the status.

use aya_ebpf::{
    macros::{map, raw_tracepoint},
    maps::{HashMap, LruHashMap},
    programs::RawTracePointContext,
};
use mountscope_abi::{Counter, Field, HelperRecord, RecordKind, RunningHelper, Task, WaitRecord};

use crate::shared::{
    kernel::{
        Address, UserAddress, current, current_pid, current_tid, entry, fresh, now, offset, setting,
    },
    output::{Buffer, count, send_other},
    syscall, task,
};

/// The helpers that are running, by global pid.
#[map]
static RUNNING: HashMap<u32, RunningHelper> = HashMap::with_max_entries(4096, 0);

/// The helpers that have exited, keyed by [`child_key`]. An entry stays after its helper is reaped,
/// so that a wait which comes too late can still be recognised.
#[map]
static EXITED: LruHashMap<u64, u8> = LruHashMap::with_max_entries(4096, 0);

/// For each thread that is in a wait, its id and the pid that it asked for. This is an array and
/// not a hash map, because the exit of every syscall may look here and must be quick.
static mut WAITS: [[u32; 2]; WAIT_SLOTS] = [[0; 2]; WAIT_SLOTS];
const WAIT_SLOTS: usize = 1 << 16;

const SIGCHLD: u64 = 17;
const SIG_IGN: u64 = 1;
const SA_NOCLDWAIT: u64 = 2;
const ECHILD: i32 = 10;
const P_PID: u32 = 1;
const P_PIDFD: u32 = 3;
const WNOWAIT: u64 = 0x0100_0000;

#[inline(always)]
fn wait_slot(tid: u32) -> &'static mut [u32; 2] {
    // SAFETY: the index is in bounds. If two threads share a slot, the worst result is that the
    // wait of one goes unreported.
    unsafe { &mut *(&raw mut WAITS).cast::<[u32; 2]>().add(tid as usize % WAIT_SLOTS) }
}

/// Whether a program is a mount helper. `comm` holds the first eight bytes of its name.
#[inline(always)]
fn is_helper(comm: u64) -> bool {
    let starts_with = |prefix, length| task::name_starts_with(comm, prefix, length);
    starts_with(b"mount\0\0\0", 6)
        || starts_with(b"mount.\0\0", 6)
        || starts_with(b"umount\0\0", 7)
        || starts_with(b"umount.\0", 7)
        || starts_with(b"fusermou", 8)
}

/// The number of a `struct pid` in the pid namespace of the task `viewer`. The pid must be visible
/// in that namespace.
#[inline(always)]
fn number_for(pid: Address, viewer: Address) -> u32 {
    let level = u64::from(viewer.follow(Field::TaskPid).read::<u32>(Field::PidLevel));
    pid.member(Field::PidNumbers).plus(level * offset(Field::UpidSize)).read(Field::UpidNumber)
}

/// Identifies a child by its parent's global pid and its own pid as the parent sees it. Both the
/// child's exit and the parent's wait can work this key out.
#[inline(always)]
fn child_key(parent: u32, child: u32) -> u64 {
    u64::from(parent) << 32 | u64::from(child)
}

/// Notes the start of a helper. If a helper execs again, it keeps its first name and start time.
#[raw_tracepoint]
fn helper_exec(ctx: RawTracePointContext) -> i32 {
    let is_wanted =
        || setting(|settings| &settings.home_only) == 0 || task::is_home(task::mount_ns());
    if is_helper(current().read(Field::TaskComm))
        && is_wanted()
        && RUNNING.get_ptr(current_pid()).is_none()
    {
        let stored = Buffer::with(|buffer| {
            let helper = buffer.start::<RunningHelper>();
            helper.started = now();
            current().member(Field::TaskComm).copy_string(&mut helper.comm);
            Address(ctx.arg(2)).follow(Field::ExecPath).copy_string(&mut helper.path);
            RUNNING.insert(current_pid(), &*helper, 0).is_ok()
        });
        if !stored {
            count(Counter::LostOthers);
        }
    }
    0
}

#[raw_tracepoint]
fn helper_exit(_: RawTracePointContext) -> i32 {
    if let Some(helper) =
        entry(RUNNING.get_ptr_mut(current_pid())).filter(|_| task::is_last_thread())
    {
        report_exit(helper);
        let _ = RUNNING.remove(current_pid());
    }
    0
}

#[inline(always)]
fn report_exit(helper: &RunningHelper) {
    let leader = current().follow(Field::TaskLeader);
    let parent = leader.follow(Field::TaskParent);
    let action = parent
        .follow(Field::TaskHandlers)
        .member(Field::HandlersActions)
        .plus((SIGCHLD - 1) * offset(Field::ActionSize));
    let child = child_key(
        parent.read(Field::TaskGroupId),
        number_for(leader.follow(Field::TaskPid), parent),
    );
    let _ = EXITED.insert(child, 0, 0);
    send_other(|record: &mut HelperRecord| {
        record.kind = RecordKind::HelperExited as u32;
        record.status = task::exit_status();
        record.exited = now();
        record.child = child;
        record.auto_reaped = (action.read::<u64>(Field::ActionHandler) == SIG_IGN
            || action.read::<u64>(Field::ActionFlags) & SA_NOCLDWAIT != 0)
            .into();
        record.mount_ns = task::mount_ns().read(Field::MountNsInode);
        record.helper = *helper;
        task::describe(leader, &mut record.task);
        task::describe(parent, &mut record.parent);
    });
}

/// Notes that a thread has begun a wait, and for which pid. It runs on `sched_process_wait`, where
/// the kernel has already resolved a pidfd to a `struct pid`.
#[raw_tracepoint]
fn wait_begin(ctx: RawTracePointContext) -> i32 {
    let pid = Address(ctx.arg(0));
    *wait_slot(current_tid()) =
        [current_tid(), if pid.is_null() { 0 } else { number_for(pid, current()) }];
    0
}

/// Reports the syscall that is exiting, if it was a wait for a helper. `outcome` gives the
/// syscall's registers and its result, and is called only if the thread was in a wait.
#[inline(always)]
pub fn after_syscall(tid: u32, outcome: impl FnOnce() -> (Address, u64)) {
    let slot = wait_slot(tid);
    if fresh(&slot[0]) == tid {
        slot[0] = 0;
        let (registers, result) = outcome();
        wait_ended(registers, result as i32, slot[1]);
    }
}

#[inline(never)]
fn wait_ended(registers: Address, result: i32, behind_pidfd: u32) {
    let is_compat = syscall::is_compat();
    let numbers = if is_compat {
        setting(|settings| &settings.watched[1])
    } else {
        setting(|settings| &settings.watched[0])
    };
    let number = syscall::number(registers);
    let first = syscall::first_argument_at_exit(registers, is_compat);
    let (named, mut reaped) = if number == numbers.waitid {
        let second = syscall::argument(registers, 1, is_compat) as u32;
        (
            if first == P_PID {
                second
            } else if first == P_PIDFD {
                behind_pidfd
            } else {
                0
            },
            0,
        )
    } else if number == numbers.wait4 || number == numbers.waitpid {
        ((first as i32).max(0) as u32, result.max(0) as u32)
    } else {
        return;
    };
    if number == numbers.waitid
        && result == 0
        && syscall::argument(registers, 3, is_compat) & WNOWAIT == 0
    {
        let info = syscall::argument(registers, 2, is_compat);
        // `si_pid` comes after three ints, and after padding on 64 bits.
        UserAddress(info + if is_compat { 12 } else { 16 }).load_into(&mut reaped);
    }
    let (kind, pid) = if result == -ECHILD {
        (RecordKind::HelperMissed, named)
    } else {
        (RecordKind::HelperReaped, reaped)
    };
    let child = child_key(current_pid(), pid);
    if pid != 0 && EXITED.get_ptr(child).is_some() {
        let mut task = Task::default();
        task::describe_current(&mut task);
        send_other(|record| {
            *record = WaitRecord { kind: kind as u32, by_name: (named != 0).into(), child, task }
        });
    }
}
