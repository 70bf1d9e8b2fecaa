//! Traces mount calls, and times their phases, from the kernel's functions. Unlike those in
//! `by_tracepoints`, these probes sit on the mount syscalls' own functions, and cost other syscalls nothing.
//!
//! The agent attaches `call_enter` and `call_exit`, or a variant of them, to each of those functions.

use aya_ebpf::{macros::raw_tracepoint, programs::RawTracePointContext};
use mountscope_abi::{Field, InFlight, Phase};

use super::tracking::{self, WITH_BASES, WITH_BINDS, WITHOUT_BASES, WITHOUT_BINDS};
use crate::{
    helpers,
    shared::{
        functions::{Arguments, Outcome, on_entry, on_exit},
        in_flight,
        kernel::{Address, current, current_tid, now},
        syscall,
    },
    sightings,
};

#[inline(always)]
fn call_enter(function: &impl Arguments) {
    let registers = function.argument(0);
    tracking::enter::<WITHOUT_BASES>(registers, syscall::number(registers).into());
}
on_entry!(call_enter);

/// Replaces [`call_enter`] on the syscalls that take paths. It takes longer to verify.
#[inline(always)]
fn call_enter_with_paths(function: &impl Arguments) {
    let registers = function.argument(0);
    tracking::enter::<WITH_BASES>(registers, syscall::number(registers).into());
}
on_entry!(call_enter_with_paths);

#[inline(always)]
fn call_exit(function: &impl Outcome) {
    if let Some(call) = in_flight::of_thread(current_tid()) {
        tracking::exit::<WITHOUT_BINDS>(call, function.result(1) as i64);
    }
}
on_exit!(call_exit);

/// Replaces [`call_exit`] on mount(2), which can bind.
#[inline(always)]
fn call_exit_of_mount(function: &impl Outcome) {
    if let Some(call) = in_flight::of_thread(current_tid()) {
        tracking::exit::<WITH_BINDS>(call, function.result(1) as i64);
    }
}
on_exit!(call_exit_of_mount);

/// Replaces [`call_exit`] when the `fanotify` source needs new mounts described.
#[inline(always)]
fn call_exit_describing(function: &impl Outcome) {
    if let Some(call) = in_flight::of_thread(current_tid()) {
        let result = function.result(1) as i64;
        sightings::describe_newest(call, result);
        tracking::exit::<WITH_BINDS>(call, result);
    }
}
on_exit!(call_exit_describing);

/// The agent runs this to check on a call that seems to go on, since the kernel may have skipped the probe on its
/// end. The arguments are the thread's id and the call's start.
#[raw_tracepoint]
fn forget_if_returned(ctx: RawTracePointContext) -> i32 {
    if let Some(call) = in_flight::of_thread(ctx.arg(0))
        && call.started == ctx.arg::<u64>(1)
        && tracking::has_caller_left(call)
    {
        in_flight::forget(ctx.arg(0));
    }
    0
}

/// Reports a wait for a helper. It runs on the exit of `wait4`, `waitid` and `waitpid`.
#[inline(always)]
fn wait_exit(function: &(impl Arguments + Outcome)) {
    helpers::after_syscall(current_tid(), || (function.argument(0), function.result(1)));
}
on_exit!(wait_exit, arguments or LostOthers);

/// Starts timing a teardown, on the entry of `__cleanup_mnt`. The task work is freed together with
/// its mount, so the link to the next work must be saved here for [`teardown_end`].
#[inline(always)]
fn teardown_begin(function: &impl Arguments) {
    if let Some(call) = begin(Phase::Teardown) {
        call.next_work = function.argument(0).read(Field::WorkNext);
    }
}
on_entry!(teardown_begin);

/// Ends the call, if its syscall has exited and no other teardown is queued for the thread.
#[inline(always)]
fn teardown_end(_: &impl Outcome) {
    if let Some(call) = end(Phase::Teardown)
        && call.exited != 0
        && tracking::awaiting_teardown(Address(call.next_work)).is_null()
        && tracking::awaiting_teardown(current().follow(Field::TaskWorks)).is_null()
    {
        tracking::finish(call, now());
    }
}
on_exit!(teardown_end);

macro_rules! phase {
    ($phase:ident, $begin:ident, $end:ident) => {
        #[inline(always)]
        fn $begin(_: &impl Arguments) {
            begin(Phase::$phase);
        }
        on_entry!($begin);

        #[inline(always)]
        fn $end(_: &impl Outcome) {
            end(Phase::$phase);
        }
        on_exit!($end);
    };
}

phase!(LockWait, lock_wait_begin, lock_wait_end);
phase!(FsSetup, fs_setup_begin, fs_setup_end);
phase!(RcuWait, rcu_wait_begin, rcu_wait_end);

#[inline(always)]
fn begin(phase: Phase) -> Option<&'static mut InFlight> {
    let call = in_flight::of_thread(current_tid())?;
    if call.phase_depth == 0 {
        call.phase = phase as u32;
        call.phase_started = now();
    }
    if call.phase == phase as u32 {
        call.phase_depth += 1;
    }
    Some(call)
}

#[inline(always)]
fn end(phase: Phase) -> Option<&'static mut InFlight> {
    let call = in_flight::of_thread(current_tid())?;
    if call.phase == phase as u32 && call.phase_depth > 0 {
        call.phase_depth -= 1;
        if call.phase_depth == 0 {
            call.phases[phase as usize] += now() - call.phase_started;
        }
    }
    Some(call)
}
