//! Follows a traced call from its entry to its exit, and through the teardown that may come next.
//!
//! The kernel cleans up an unmounted mount in a *task work*: a callback that the calling thread
//! runs after the syscall has exited, but before it returns to user space. This *teardown* can
//! flush a whole filesystem, so the call counts as in flight until it is over.
//!
//! The programs that use this file are in `by_tracepoints` and `by_functions`.

use mountscope_abi::{
    CallRecord, Counter, Field, InFlight, RecordKind, ReturnRecord, SYSCALL_NUMBERS, Syscall,
    call_bits,
};

use super::{
    arguments::{self, MS_BIND, MS_REMOUNT},
    bases, binds, namespaces, rate_limit, routine,
};
use crate::shared::{
    in_flight,
    kernel::{Address, UserAddress, current, current_tid, now, setting},
    output::{Buffer, EVENTS, Urgency, count, signal_flags},
    syscall, task,
};

/// The variants of [`enter`].
pub const WITH_BASES: bool = true;
pub const WITHOUT_BASES: bool = false;
/// The variants of [`exit`].
pub const WITH_BINDS: bool = true;
pub const WITHOUT_BINDS: bool = false;

const X32_BIT: u64 = 0x4000_0000;
const FSCONFIG_CMD_RECONFIGURE: u32 = 7;
/// How many of a thread's queued task works are searched for a teardown.
const WORKS: usize = 8;

/// Starts tracking the current syscall if it is one that is traced. Returns false only if it should
/// have been tracked and there was no room. `REPORTS_BASES` has the bases of its paths reported too.
#[inline(always)]
pub fn enter<const REPORTS_BASES: bool>(registers: Address, number: u64) -> bool {
    let [native, compat] = syscall_codes(number);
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
    if REPORTS_BASES && let Some(call) = in_flight::of_thread(current_tid()) {
        binds::prepare(call);
        bases::report(call);
    }
    true
}

/// The codes of the syscalls that have this number, in a native call and in a 32-bit one. Zero means not traced.
#[inline(always)]
fn syscall_codes(number: u64) -> [u8; 2] {
    let number = (number & !X32_BIT) as usize;
    if number >= SYSCALL_NUMBERS {
        return [0; 2];
    }
    setting(|settings| &settings.syscalls[number])
}

/// Whether the caller's registers show that it has returned from the call.
#[inline(always)]
pub fn has_caller_left(call: &InFlight) -> bool {
    let number = syscall::number(Address(call.registers));
    // On arm64, a pending signal clears the number before the teardown has run.
    if (number as i32) < 0 {
        return call.exited == 0;
    }
    let [native, compat] = syscall_codes(number.into());
    call.syscall != native.into() && call.syscall != compat.into()
}

#[inline(never)]
fn track(registers: Address, syscall: u32, is_compat: bool) -> bool {
    let mut arguments = [0; 5];
    for (index, argument) in arguments.iter_mut().enumerate() {
        *argument = syscall::argument(registers, index, is_compat);
    }
    let mount_ns: u32 = task::mount_ns().read(Field::MountNsInode);
    let is_wanted = if syscall == Syscall::UNSHARE.into() {
        namespaces::are_wanted() && arguments[0] & task::CLONE_NEWNS != 0
    } else {
        is_in_scope(mount_ns) || changes_superblock(syscall, &arguments)
    };
    if !is_wanted {
        return true;
    }
    let tid = current_tid();
    in_flight::forget(tid);
    let stored = Buffer::with(|buffer| {
        let call = buffer.start::<InFlight>();
        call.syscall = syscall;
        call.registers = registers.0;
        call.mount_ns = mount_ns;
        call.arguments = arguments;
        let target = arguments::target(syscall, &arguments);
        if target != 0 {
            UserAddress(target).copy_string(&mut call.target);
        }
        call.started = now();
        in_flight::store(tid, call)
    });
    if !stored {
        count(Counter::LostCalls);
        return false;
    }
    in_flight::mark_busy(tid);
    if let Some(call) = in_flight::of_thread(tid) {
        task::describe_current(&mut call.task);
        routine::judge(call);
    }
    true
}

#[inline(always)]
fn is_in_scope(mount_ns: u32) -> bool {
    setting(|settings| &settings.home_only) == 0
        || mount_ns == setting(|settings| &settings.home_ns)
}

/// Whether the call reconfigures a superblock. A superblock is shared between namespaces, so such a
/// call can change the home namespace's table wherever it is made.
#[inline(always)]
fn changes_superblock(syscall: u32, arguments: &[u64; 5]) -> bool {
    syscall == Syscall::Mount as u32 && arguments[3] & (MS_REMOUNT | MS_BIND) == MS_REMOUNT
        || syscall == Syscall::Fsconfig as u32 && arguments[1] as u32 == FSCONFIG_CMD_RECONFIGURE
}

/// A call is urgent if it may have changed the table in a way that no record describes in full. A bind has the options
/// of the mount that it copies, and an unmount needs none.
#[inline(always)]
fn urgency(call: &InFlight, result: i64) -> Urgency {
    let is_bind = call.syscall == Syscall::Mount as u32
        && call.arguments[3] & (MS_REMOUNT | MS_BIND) == MS_BIND;
    let is_plain = is_bind || call.syscall == Syscall::Umount2 as u32;
    let is_at_home = call.mount_ns == setting(|settings| &settings.home_ns);
    let is_urgent = !is_plain && is_at_home && call.may_wait == 0
        || changes_superblock(call.syscall, &call.arguments);
    match result as i32 {
        0 if is_urgent => Urgency::Urgent,
        // Many of the calls of a container's start fail, but hardly any routine call of the host does.
        ..0 if is_at_home => Urgency::Normal,
        _ => Urgency::of(call),
    }
}

/// Reports the call. If a teardown is queued, the call stays in flight until [`finish`].
/// `FINDS_BINDS` has it look for the mount that a bind has made, which doubles the time to verify it.
#[inline(never)]
pub fn exit<const FINDS_BINDS: bool>(call: &mut InFlight, result: i64) {
    let exited = now();
    let thread = current();
    if call.syscall == Syscall::UNSHARE.into() {
        if result == 0 {
            namespaces::note_birth(task::mount_ns());
        }
        in_flight::forget(current_tid());
        return;
    }
    let detached = awaiting_teardown(thread.follow(Field::TaskWorks));
    let deferred = !detached.is_null();
    // A call that is out of scope and has failed has changed nothing, so nobody wants it.
    let is_unwanted = (result as i32) < 0 && !is_in_scope(call.mount_ns);
    if is_unwanted || !deferred && rate_limit::drop_if_over_limit(call, result, exited) {
        in_flight::forget(current_tid());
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
        arguments::append::<FINDS_BINDS>(buffer, call, result, detached);
        rate_limit::charge(call, result, buffer.length() - size_of::<CallRecord>());
        let urgency = urgency(call, result);
        if urgency == Urgency::Routine {
            buffer.head::<CallRecord>().bits |= call_bits::MAY_WAIT;
        }
        buffer.send_as(urgency)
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
        in_flight::forget(current_tid());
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
    let _ = EVENTS.output::<ReturnRecord>(&record, signal_flags(Urgency::of(call)));
    in_flight::forget(record.global_tid);
}
