//! Traces mount calls, and times their phases, with fentry and fexit programs. Unlike those in
//! `tracepoints`, these sit on the mount syscalls' own functions, and cost other syscalls nothing.
//!
//! The agent loads `call_enter` and `call_exit` once for each of those functions.

use aya_ebpf::{
    macros::{fentry, fexit},
    programs::{FEntryContext, FExitContext},
};
use mountscope_abi::{Field, InFlight, Phase};

use crate::{
    calls, children,
    kernel::{Address, argument, current, current_tid, now},
    sightings, syscall,
};

#[fentry]
fn call_enter(ctx: FEntryContext) -> i32 {
    let registers = argument(&ctx, 0);
    calls::enter::<false>(registers, syscall::number(registers).into());
    0
}

/// Replaces [`call_enter`] on the syscalls that take paths, where the kernel has `bpf_loop`.
#[fentry]
fn call_enter_with_paths(ctx: FEntryContext) -> i32 {
    let registers = argument(&ctx, 0);
    calls::enter::<true>(registers, syscall::number(registers).into());
    0
}

#[fexit]
fn call_exit(ctx: FExitContext) -> i32 {
    if let Some(call) = calls::in_flight(current_tid()) {
        calls::exit::<false>(call, argument(&ctx, 1).0 as i64);
    }
    0
}

/// Replaces [`call_exit`] on mount(2), which can bind.
#[fexit]
fn call_exit_of_mount(ctx: FExitContext) -> i32 {
    if let Some(call) = calls::in_flight(current_tid()) {
        calls::exit::<true>(call, argument(&ctx, 1).0 as i64);
    }
    0
}

/// Replaces [`call_exit`] when the `fanotify` source needs new mounts described. It is a separate
/// program because it needs `bpf_loop`, which older kernels lack.
#[fexit]
fn call_exit_describing(ctx: FExitContext) -> i32 {
    if let Some(call) = calls::in_flight(current_tid()) {
        let result = argument(&ctx, 1).0 as i64;
        sightings::describe_newest(call, result);
        calls::exit::<true>(call, result);
    }
    0
}

/// Reports a wait for a helper. It runs on the exit of `wait4`, `waitid` and `waitpid`.
#[fexit]
fn wait_exit(ctx: FExitContext) -> i32 {
    children::after_syscall(current_tid(), || (argument(&ctx, 0), argument(&ctx, 1).0));
    0
}

/// Starts timing a teardown, on the entry of `__cleanup_mnt`. The task work is freed together with
/// its mount, so the link to the next work must be saved here for [`teardown_end`].
#[fentry]
fn teardown_begin(ctx: FEntryContext) -> i32 {
    if let Some(call) = begin(Phase::Teardown) {
        call.next_work = argument(&ctx, 0).read(Field::WorkNext);
    }
    0
}

/// Ends the call, if its syscall has exited and no other teardown is queued for the thread.
#[fexit]
fn teardown_end(_: FExitContext) -> i32 {
    if let Some(call) = end(Phase::Teardown)
        && call.exited != 0
        && calls::awaiting_teardown(Address(call.next_work)).is_null()
        && calls::awaiting_teardown(current().follow(Field::TaskWorks)).is_null()
    {
        calls::finish(call, now());
    }
    0
}

macro_rules! phase {
    ($phase:ident, $begin:ident, $end:ident) => {
        #[fentry]
        fn $begin(_: FEntryContext) -> i32 {
            begin(Phase::$phase);
            0
        }

        #[fexit]
        fn $end(_: FExitContext) -> i32 {
            end(Phase::$phase);
            0
        }
    };
}

phase!(LockWait, lock_wait_begin, lock_wait_end);
phase!(FsSetup, fs_setup_begin, fs_setup_end);
phase!(RcuWait, rcu_wait_begin, rcu_wait_end);

#[inline(always)]
fn begin(phase: Phase) -> Option<&'static mut InFlight> {
    let call = calls::in_flight(current_tid())?;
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
    let call = calls::in_flight(current_tid())?;
    if call.phase == phase as u32 && call.phase_depth > 0 {
        call.phase_depth -= 1;
        if call.phase_depth == 0 {
            call.phases[phase as usize] += now() - call.phase_started;
        }
    }
    Some(call)
}
