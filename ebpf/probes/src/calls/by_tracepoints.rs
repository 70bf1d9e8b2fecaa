//! Traces mount calls from the raw tracepoints on the entry and exit of syscalls.
//!
//! These programs run for every syscall on the host, so they return as early as they can. They
//! cannot see a teardown end, and infer it from the thread's next syscall, exit or use of CPU time.

use aya_ebpf::{macros::raw_tracepoint, programs::RawTracePointContext};
use aya_log_ebpf::warn;
use mountscope_abi::{Counter, Field, InFlight};

use super::tracking::{self, WITH_BASES, WITH_BINDS};
use crate::{
    helpers,
    shared::{
        in_flight,
        kernel::{Address, current_tid, now},
        output::count,
    },
    sightings,
};

/// The longest timer tick that a kernel can have. User time is sampled at each tick, so it can be
/// too high by this much.
const TICK_NS: u64 = 10_000_000;
/// The state of a stopped thread. A stop signal takes effect only after the teardown, so a thread
/// in this state has finished it.
const TASK_STOPPED: u32 = 4;

#[raw_tracepoint]
fn sys_enter(ctx: RawTracePointContext) -> i32 {
    if end_current() {
        count(Counter::LostCalls);
    }
    if !tracking::enter::<WITH_BASES>(Address(ctx.arg(0)), ctx.arg(1)) {
        warn!(&ctx, "too many mount calls are in flight: one is not traced");
    }
    0
}

#[raw_tracepoint]
fn sys_exit(ctx: RawTracePointContext) -> i32 {
    let tid = current_tid();
    if let Some(call) = in_flight::of_thread(tid) {
        tracking::exit::<WITH_BINDS>(call, ctx.arg(1));
    }
    helpers::after_syscall(tid, || (Address(ctx.arg(0)), ctx.arg(1)));
    0
}

/// Replaces [`sys_exit`] when the `fanotify` source needs new mounts described.
#[raw_tracepoint]
fn sys_exit_describing(ctx: RawTracePointContext) -> i32 {
    let tid = current_tid();
    if let Some(call) = in_flight::of_thread(tid) {
        sightings::describe_newest(call, ctx.arg(1));
        tracking::exit::<WITH_BINDS>(call, ctx.arg(1));
    }
    helpers::after_syscall(tid, || (Address(ctx.arg(0)), ctx.arg(1)));
    0
}

/// Ends the call of a thread that exits. A thread that is killed during its teardown makes no
/// further syscall, so nothing else would end its call.
#[raw_tracepoint]
fn thread_exit(_: RawTracePointContext) -> i32 {
    end_current();
    0
}

/// The agent runs this to check on a thread whose teardown seems to go on. If the thread has since
/// run in user space or been stopped, the teardown is over, although no syscall has shown it.
///
/// It runs on another CPU than the thread, which may meanwhile replace its call with the next one. So the
/// agent says which call it means, and asks only about one that has lasted a while.
#[raw_tracepoint]
fn finish_if_computing(ctx: RawTracePointContext) -> i32 {
    if let Some(call) = in_flight::of_thread(ctx.arg(0))
        && call.started == ctx.arg::<u64>(1)
        && call.exited != 0
        && (user_time_since_exit(call) > 0
            || Address(call.thread).read::<u32>(Field::TaskState) & TASK_STOPPED != 0)
    {
        finish(call);
    }
    0
}

/// Ends the call of the current thread, which has reached its next syscall or its exit, so that any teardown is
/// over. Returns true if the call was never reported, because the kernel skipped the probe on its exit.
#[inline(always)]
fn end_current() -> bool {
    if !in_flight::any() {
        return false;
    }
    let Some(call) = in_flight::of_thread(current_tid()) else { return false };
    if call.exited == 0 {
        return in_flight::forget(current_tid());
    }
    finish(call);
    false
}

#[inline(always)]
fn user_time_since_exit(call: &InFlight) -> u64 {
    Address(call.thread).read::<u64>(Field::TaskUserTime).saturating_sub(call.user_time)
}

/// Ends a call, with an estimate of when its teardown ended: the present time, less the time that
/// the thread has spent in user space since the syscall exited.
#[inline(never)]
fn finish(call: &InFlight) {
    let computed = user_time_since_exit(call).saturating_sub(TICK_NS);
    tracking::finish(call, now().saturating_sub(computed).max(call.exited));
}
