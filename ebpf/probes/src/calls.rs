//! Follows a traced call from its entry to its exit, and through the teardown that may come next.
//!
//! The kernel cleans up an unmounted mount in a *task work*: a callback that the calling thread
//! runs after the syscall has exited, but before it returns to user space. This *teardown* can
//! flush a whole filesystem, so the call counts as in flight until it is over.
//!
//! The programs that use this file are in `tracepoints` and `call_functions`.

use aya_ebpf::{macros::map, maps::HashMap};
use mountscope_abi::{
    CallRecord, Counter, Field, InFlight, RecordKind, ReturnRecord, SYSCALL_NUMBERS, Syscall,
    call_bits,
};

use crate::{
    arguments::{self, MS_BIND, MS_REMOUNT},
    bases, binds, floods,
    kernel::{Address, UserAddress, add, current, current_tid, entry, fresh, now, setting},
    namespaces,
    output::{Buffer, EVENTS, count, signal_flags},
    syscall, task,
};

#[map]
static IN_FLIGHT: HashMap<u32, InFlight> = HashMap::with_max_entries(4096, 0);

/// How many calls are in flight, for each value of the thread id modulo 1024. A thread whose count
/// is zero has no call in flight, and skips the slower lookup in `IN_FLIGHT`.
static mut BUSY: [u64; 1024] = [0; 1024];

/// The sum of `BUSY`. While it is zero, a probe need not even ask which thread it runs in.
static mut ALL_BUSY: u64 = 0;

const X32_BIT: u64 = 0x4000_0000;
const FSCONFIG_CMD_RECONFIGURE: u32 = 7;
/// How many of a thread's queued task works are searched for a teardown.
const WORKS: usize = 8;

#[inline(always)]
fn busy(tid: u32) -> &'static mut u64 {
    // SAFETY: the index is in bounds, and the counters change only atomically.
    unsafe { &mut *(&raw mut BUSY).cast::<u64>().add(tid as usize % 1024) }
}

#[inline(always)]
fn all_busy() -> &'static mut u64 {
    // SAFETY: it changes only atomically.
    unsafe { &mut *(&raw mut ALL_BUSY).cast::<u64>() }
}

#[inline(always)]
pub fn any_in_flight() -> bool {
    fresh(all_busy()) != 0
}

#[inline(always)]
pub fn in_flight(tid: u32) -> Option<&'static mut InFlight> {
    if fresh(busy(tid)) == 0 {
        return None;
    }
    entry(IN_FLIGHT.get_ptr_mut(tid))
}

/// Stops tracking a thread's call. Returns false if there was none, as when another CPU removed it
/// first.
#[inline(always)]
pub fn forget(tid: u32) -> bool {
    let removed = IN_FLIGHT.remove(tid).is_ok();
    if removed {
        add(busy(tid), -1);
        add(all_busy(), -1);
    }
    removed
}

/// Starts tracking the current syscall if it is one that is traced. Returns false only if it should
/// have been tracked and there was no room. `WITH_BASES` has the bases of its paths reported too.
#[inline(always)]
pub fn enter<const WITH_BASES: bool>(registers: Address, number: u64) -> bool {
    let number = (number & !X32_BIT) as usize;
    if number >= SYSCALL_NUMBERS {
        return true;
    }
    let [native, compat] = setting(|s| &s.syscalls[number]);
    if native | compat == 0 {
        return true;
    }
    let is_compat = syscall::is_compat();
    let syscall = if is_compat { compat } else { native };
    if syscall == 0 {
        return true;
    }
    if !track(registers, syscall.into(), is_compat) {
        return false;
    }
    if WITH_BASES && let Some(call) = in_flight(current_tid()) {
        binds::prepare(call);
        bases::report(call);
    }
    true
}

#[inline(never)]
fn track(registers: Address, syscall: u32, is_compat: bool) -> bool {
    let mut arguments = [0; 5];
    for (index, argument) in arguments.iter_mut().enumerate() {
        *argument = syscall::argument(registers, index, is_compat);
    }
    let mount_ns: u32 = task::mount_ns().read(Field::MountNsInode);
    let is_wanted = if syscall == Syscall::UNSHARE.into() {
        namespaces::are_wanted() && arguments[0] & namespaces::CLONE_NEWNS != 0
    } else {
        is_in_scope(mount_ns) || changes_superblock(syscall, &arguments)
    };
    if !is_wanted {
        return true;
    }
    let tid = current_tid();
    forget(tid);
    let stored = Buffer::with(|buffer| {
        let call = buffer.start::<InFlight>();
        call.syscall = syscall;
        call.mount_ns = mount_ns;
        call.arguments = arguments;
        let target = arguments::target(syscall, &arguments);
        if target != 0 {
            UserAddress(target).copy_string(&mut call.target);
        }
        call.started = now();
        IN_FLIGHT.insert(tid, &*call, 0).is_ok()
    });
    if !stored {
        count(Counter::LostCalls);
        return false;
    }
    add(busy(tid), 1);
    add(all_busy(), 1);
    if let Some(call) = in_flight(tid) {
        task::describe_current(&mut call.task);
    }
    true
}

#[inline(always)]
fn is_in_scope(mount_ns: u32) -> bool {
    setting(|s| &s.home_only) == 0 || mount_ns == setting(|s| &s.home_ns)
}

/// Whether the call reconfigures a superblock. A superblock is shared between namespaces, so such a
/// call can change the home namespace's table wherever it is made.
#[inline(always)]
fn changes_superblock(syscall: u32, arguments: &[u64; 5]) -> bool {
    syscall == Syscall::Mount as u32 && arguments[3] & (MS_REMOUNT | MS_BIND) == MS_REMOUNT
        || syscall == Syscall::Fsconfig as u32 && arguments[1] as u32 == FSCONFIG_CMD_RECONFIGURE
}

/// Whether a call that has succeeded may have changed the table in a way that no record describes in full.
/// A bind has the options of the mount that it copies, and an unmount needs none.
#[inline(always)]
fn is_urgent(call: &InFlight) -> bool {
    let is_bind = call.syscall == Syscall::Mount as u32
        && call.arguments[3] & (MS_REMOUNT | MS_BIND) == MS_BIND;
    let is_plain = is_bind || call.syscall == Syscall::Umount2 as u32;
    !is_plain && call.mount_ns == setting(|s| &s.home_ns)
        || changes_superblock(call.syscall, &call.arguments)
}

/// Reports the call. If a teardown is queued, the call stays in flight until [`finish`].
/// `WITH_BINDS` has it look for the mount that a bind has made, which doubles the time to verify it.
#[inline(never)]
pub fn exit<const WITH_BINDS: bool>(call: &mut InFlight, result: i64) {
    let exited = now();
    let thread = current();
    if call.syscall == Syscall::UNSHARE.into() {
        if result == 0 {
            namespaces::note_birth(task::mount_ns());
        }
        forget(current_tid());
        return;
    }
    let doomed = awaiting_teardown(thread.follow(Field::TaskWorks));
    let deferred = !doomed.is_null();
    // A call that is out of scope and has failed has changed nothing, so nobody wants it.
    let is_unwanted = (result as i32) < 0 && !is_in_scope(call.mount_ns);
    if is_unwanted || !deferred && floods::shed(call, result, exited) {
        forget(current_tid());
        return;
    }
    let sent = Buffer::with(|buffer| {
        let record = buffer.start::<CallRecord>();
        record.kind = RecordKind::Call as u32;
        record.syscall = call.syscall;
        record.started = call.started;
        record.exited = exited;
        record.result = result;
        record.arguments = call.arguments;
        record.phases = call.phases;
        record.task = call.task;
        record.mount_ns = call.mount_ns;
        record.mounts = task::mount_ns().read::<u32>(Field::MountNsCount).into();
        record.ns_born = namespaces::birth(call.mount_ns);
        record.bits = if deferred { call_bits::DEFERRED } else { 0 };
        // The strings are read at the exit and not at the entry. A probe cannot fault a page in,
        // but by the exit the kernel has done so for every string that it read.
        arguments::append::<WITH_BINDS>(buffer, call, result, doomed);
        floods::charge(call, result, buffer.length() - size_of::<CallRecord>());
        buffer.send_urgently_if(result == 0 && is_urgent(call))
    });
    if !sent {
        // A call that is out of scope was traced only because it may change the table, so its loss
        // counts as a lost change.
        count(if is_in_scope(call.mount_ns) { Counter::LostCalls } else { Counter::LostChanges });
    }
    if sent && deferred {
        call.thread = thread.0;
        call.user_time = thread.read(Field::TaskUserTime);
        call.exited = exited;
    } else {
        forget(current_tid());
    }
}

/// Searches a list of task works for a teardown, and returns the mount that it is for, or null.
///
/// A teardown's work is embedded in its `struct mount`, and a mount that awaits teardown is its own
/// parent. So each work is treated as if it were in a mount, and that mount's parent is checked.
#[inline(never)]
pub fn awaiting_teardown(mut work: Address) -> Address {
    for _ in 0..WORKS {
        if work.is_null() {
            break;
        }
        let mount = work.container(Field::MountWork);
        if mount.follow(Field::MountParent) == mount {
            return mount;
        }
        work = work.follow(Field::WorkNext);
    }
    Address::NULL
}

/// Reports that a call's teardown is over, and stops tracking the call. If the ring is full, the
/// agent still notices that the call has gone from `IN_FLIGHT`.
#[inline(never)]
pub fn finish(call: &InFlight, returned: u64) {
    let record = ReturnRecord {
        kind: RecordKind::Return as u32,
        global_tid: call.task.global_tid,
        started: call.started,
        returned,
        phases: call.phases,
    };
    // The record is sent before the call is forgotten. Otherwise the agent could find the call gone
    // with no record, and conclude that the record was lost.
    let _ = EVENTS.output::<ReturnRecord>(&record, signal_flags(false));
    forget(record.global_tid);
}
