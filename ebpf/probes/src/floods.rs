//! Keeps a flood of failing calls out of the ring, where it would push out everything else.
//!
//! Each thread has an *allowance* for calls that achieve nothing. So has its *group*, because a flood
//! can come from many short-lived processes: that is its user, or for root its cgroup. A call beyond
//! either allowance is *shed*: it is counted in a map, and no record is sent.
//!
//! An allowance is kept as a *debt* of time. Each call adds to the debt, which runs down by itself.

use aya_ebpf::{
    bindings::BPF_NOEXIST,
    macros::map,
    maps::{HashMap, LruHashMap},
};
use mountscope_abi::{Counter, InFlight, Shed, ShedKey, Syscall};

use crate::{
    kernel::{add, current_tid, entry, now},
    output::count,
};

const SECOND: u64 = 1_000_000_000;
/// What one call adds to the debts. With [`MOST_DEBT`], that allows a thread 1,000 calls at once and
/// then 50 a second, and a group twice as many.
const THREAD_COST: u64 = SECOND / 50;
const GROUP_COST: u64 = SECOND / 100;
const MOST_DEBT: u64 = 20 * SECOND;
/// A thread with more debt than this must leave the last quarter of its group's allowance to others.
const HEAVY_DEBT: u64 = SECOND;
/// A call counts once more for every so many bytes in its strings, since they fill the log.
const BYTES_PER_CALL: usize = 96;
/// A call that took this long is always reported. Such calls cannot come fast enough to be a flood.
const SLOW: u64 = SECOND / 10;
const OPEN_TREE_CLONE: u64 = 1;

/// For each thread and each group, the time at which its debt will have run down.
#[map]
static DEBTS: LruHashMap<u64, u64> = LruHashMap::with_max_entries(4096, 0);

/// The agent removes the entries that have stopped growing.
#[map]
static SHED: HashMap<ShedKey, Shed> = HashMap::with_max_entries(1024, 0);

/// Whether a call counts against the allowances. Besides failures, that is a plain `open_tree` by
/// another user than root, which needs no privilege and changes nothing.
#[inline(always)]
fn achieves_nothing(call: &InFlight, result: i64) -> bool {
    let opens =
        call.syscall == Syscall::OpenTree as u32 || call.syscall == Syscall::OpenTreeAttr as u32;
    (result as i32) < 0 || opens && call.arguments[2] & OPEN_TREE_CLONE == 0 && call.task.uid != 0
}

#[inline(always)]
fn thread_key() -> u64 {
    u64::from(current_tid()) << 2 | 1
}

#[inline(always)]
fn group_key(call: &InFlight) -> u64 {
    if call.task.uid == 0 { call.task.cgroup << 2 | 2 } else { u64::from(call.task.uid) << 2 | 3 }
}

#[inline(never)]
fn debt(key: u64, now: u64) -> u64 {
    entry(DEBTS.get_ptr_mut(key)).map_or(0, |until| until.saturating_sub(now))
}

/// The key of the caller's allowance that has run out, or zero if neither has.
#[inline(never)]
pub fn exhausted(call: &InFlight, now: u64) -> u64 {
    let own = debt(thread_key(), now);
    if own > MOST_DEBT {
        return thread_key();
    }
    let limit = if own > HEAVY_DEBT { MOST_DEBT / 4 * 3 } else { MOST_DEBT };
    if debt(group_key(call), now) > limit { group_key(call) } else { 0 }
}

/// Counts a call that has exited, if it is part of a flood. Returns false if it is to be reported.
#[inline(never)]
pub fn shed(call: &InFlight, result: i64, exited: u64) -> bool {
    let took = exited - call.started;
    if !achieves_nothing(call, result) || took >= SLOW {
        return false;
    }
    let errno = (result as i32).min(0).unsigned_abs();
    let key = ShedKey { caller: exhausted(call, exited), syscall: call.syscall, errno };
    if key.caller == 0 {
        return false;
    }
    if SHED.get_ptr(key).is_none() {
        let _ =
            SHED.insert(key, Shed { task: call.task, count: 0, total_ns: 0 }, BPF_NOEXIST.into());
    }
    let Some(shed) = entry(SHED.get_ptr_mut(key)) else { return false };
    add(&mut shed.total_ns, took as i64);
    add(&mut shed.count, 1);
    count(Counter::Shed);
    true
}

/// Adds a call that is being reported to its caller's debts. `bytes` is the length of its strings.
#[inline(never)]
pub fn charge(call: &InFlight, result: i64, bytes: usize) {
    if achieves_nothing(call, result) {
        let calls = 1 + (bytes / BYTES_PER_CALL) as u64;
        raise_debt(thread_key(), calls * THREAD_COST);
        raise_debt(group_key(call), calls * GROUP_COST);
    }
}

#[inline(never)]
fn raise_debt(key: u64, amount: u64) {
    let now = now();
    let _ = DEBTS.insert(key, now + debt(key, now) + amount, 0);
}
