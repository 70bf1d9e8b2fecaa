//! Call probes on raw tracepoints. These run for every syscall on the host, so they leave early.

use aya_ebpf::{macros::raw_tracepoint, programs::RawTracePointContext};
use aya_log_ebpf::{debug, warn};
use mountscope_abi::{Field, InFlight};

use crate::{
    calls, children,
    kernel::{Address, current_tid, now},
    sightings,
};

/// User time is sampled by the tick, so it can be too high by the longest tick there is.
const TICK_NS: u64 = 10_000_000;
/// A stop signal takes effect only after the teardown.
const TASK_STOPPED: u32 = 4;

#[raw_tracepoint]
fn sys_enter(ctx: RawTracePointContext) -> i32 {
    finish_current();
    if !calls::enter(Address(ctx.arg(0)), ctx.arg(1)) {
        warn!(&ctx, "too many mount calls are in flight: one is not traced");
    }
    0
}

#[raw_tracepoint]
fn sys_exit(ctx: RawTracePointContext) -> i32 {
    let tid = current_tid();
    if let Some(call) = calls::in_flight(tid) {
        calls::exit(call, ctx.arg(1));
    }
    children::after_syscall(tid, || (Address(ctx.arg(0)), ctx.arg(1)));
    0
}

/// Stands in for [`sys_exit`] where fanotify needs its help. Kept apart, as it needs `bpf_loop`.
#[raw_tracepoint]
fn sys_exit_describing(ctx: RawTracePointContext) -> i32 {
    let tid = current_tid();
    if let Some(call) = calls::in_flight(tid) {
        sightings::describe_newest(call, ctx.arg(1));
        calls::exit(call, ctx.arg(1));
    }
    children::after_syscall(tid, || (Address(ctx.arg(0)), ctx.arg(1)));
    0
}

/// A thread that is killed in its teardown makes no further syscall. Nor may a call outlive its
/// thread if the kernel skipped the probe on its end.
#[raw_tracepoint]
fn thread_exit(_: RawTracePointContext) -> i32 {
    finish_current();
    if calls::in_flight(current_tid()).is_some() {
        calls::forget(current_tid());
    }
    0
}

/// Run by the agent, for a thread that may have gone on to compute, or been stopped, without any syscall.
#[raw_tracepoint]
fn finish_if_computing(ctx: RawTracePointContext) -> i32 {
    if let Some(call) = calls::in_flight(ctx.arg(0))
        && call.exited != 0
        && (user_time_since_exit(call) > 0
            || Address(call.thread).read::<u32>(Field::TaskState) & TASK_STOPPED != 0)
    {
        finish(call);
    }
    0
}

/// Run by the agent at start, to prove that it can run programs and hear their log.
#[raw_tracepoint]
fn greet(ctx: RawTracePointContext) -> i32 {
    debug!(&ctx, "the probes are running");
    0
}

#[inline(always)]
fn finish_current() {
    if calls::any_in_flight()
        && let Some(call) = calls::in_flight(current_tid())
        && call.exited != 0
    {
        finish(call);
    }
}

#[inline(always)]
fn user_time_since_exit(call: &InFlight) -> u64 {
    Address(call.thread).read::<u64>(Field::TaskUserTime).saturating_sub(call.user_time)
}

/// The teardown ended before whatever time the thread has since spent in user space.
#[inline(never)]
fn finish(call: &InFlight) {
    let computed = user_time_since_exit(call).saturating_sub(TICK_NS);
    calls::finish(call, now().saturating_sub(computed).max(call.exited));
}
