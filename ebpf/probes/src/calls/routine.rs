//! Tells the calls that are most likely routine work, whose records need not wake the agent.
//!
//! This only puts their delivery off until the agent's next tick. The agent decides what is routine, and loses nothing
//! if a guess here is wrong.

use aya_ebpf::{macros::map, maps::LruHashMap};
use mountscope_abi::{Counter, InFlight, START_LASTS_NS, Syscall};

use super::{
    arguments::{MS_BIND, MS_REMOUNT},
    bases::starts_with,
    namespaces,
};
use crate::shared::{
    kernel::{UserAddress, entry},
    output::value_of,
};

/// For how long after a thread has bound its own executable its calls are taken to be about that.
const BIND_LASTS_NS: u64 = 1_000_000_000;

/// When each thread last bound its own executable.
#[map]
static EXECUTABLE_BINDS: LruHashMap<u32, u64> = LruHashMap::with_max_entries(256, 0);

/// Sets `may_wait` of a call that has just begun.
#[inline(never)]
pub fn judge(call: &mut InFlight) {
    if value_of(Counter::WakeForRoutine) != 0 {
        return;
    }
    let born = namespaces::birth(call.mount_ns);
    let is_part_of_a_start = born != 0 && call.started - born < START_LASTS_NS;
    call.may_wait =
        (is_part_of_a_start || attaches_nothing(call) || handles_own_executable(call)).into();
}

#[inline(always)]
fn attaches_nothing(call: &InFlight) -> bool {
    call.syscall == Syscall::Fsopen as u32
        || call.syscall == Syscall::Fsconfig as u32
        || call.syscall == Syscall::Fsmount as u32
        || call.syscall == Syscall::OpenTree as u32
}

#[inline(always)]
fn handles_own_executable(call: &InFlight) -> bool {
    let thread = call.task.global_tid;
    if call.syscall == Syscall::Mount as u32
        && call.arguments[3] & (MS_BIND | MS_REMOUNT) == MS_BIND
    {
        let source = UserAddress(call.arguments[0]).start_of_string();
        return source.is_some_and(|source| starts_with(&source, b"/proc/self/exe\0"))
            && EXECUTABLE_BINDS.insert(thread, call.started, 0).is_ok();
    }
    entry(EXECUTABLE_BINDS.get_ptr_mut(thread))
        .is_some_and(|bound| call.started - *bound < BIND_LASTS_NS)
}
