//! Keeps a flood of failing calls out of the ring, where it would push out everything else.
//!
//! Each thread has a rate limit for calls that achieve nothing. So has its *group*, because a flood can
//! come from many short-lived processes: that is its user, or for root its cgroup. A call beyond either
//! limit is dropped: it is counted in a map, and no record is sent.
//!
//! Each limit is a leaky bucket, whose level is in nanoseconds. A call raises the level, which then falls
//! as time passes.

use aya_ebpf::{
    bindings::BPF_NOEXIST,
    macros::map,
    maps::{HashMap, LruHashMap},
};
use mountscope_abi::{Counter, Dropped, DroppedKey, InFlight, Syscall};

use crate::shared::{
    kernel::{add, current_tid, entry, now},
    output::count,
};

const SECOND: u64 = 1_000_000_000;
/// What one call adds to the buckets. With [`MAX_LEVEL`], that allows a thread 1,000 calls at once and
/// then 50 a second, and a group twice as many.
const THREAD_COST: u64 = SECOND / 50;
const GROUP_COST: u64 = SECOND / 100;
const MAX_LEVEL: u64 = 20 * SECOND;
/// A thread whose level is above this must leave the last quarter of its group's bucket to others.
const HIGH_LEVEL: u64 = SECOND;
/// A call counts once more for every so many bytes in its strings, since they fill the log.
const BYTES_PER_CALL: usize = 96;
/// A call that took this long is always reported. Such calls cannot come fast enough to be a flood.
const SLOW: u64 = SECOND / 10;
const OPEN_TREE_CLONE: u64 = 1;

/// For each thread and each group, the time at which its bucket will be empty.
#[map]
static RATE_BUCKETS: LruHashMap<u64, u64> = LruHashMap::with_max_entries(4096, 0);

/// The agent removes the entries that have stopped growing.
#[map]
static DROPPED_CALLS: HashMap<DroppedKey, Dropped> = HashMap::with_max_entries(1024, 0);

/// Whether a call counts against the rate limits. Besides failures, that is a plain `open_tree` by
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
fn level(key: u64, now: u64) -> u64 {
    entry(RATE_BUCKETS.get_ptr_mut(key)).map_or(0, |empty_at| empty_at.saturating_sub(now))
}

/// The key of the caller's bucket that is full, or zero if neither is.
#[inline(never)]
pub fn full_bucket(call: &InFlight, now: u64) -> u64 {
    let own = level(thread_key(), now);
    if own > MAX_LEVEL {
        return thread_key();
    }
    let limit = if own > HIGH_LEVEL { MAX_LEVEL / 4 * 3 } else { MAX_LEVEL };
    if level(group_key(call), now) > limit { group_key(call) } else { 0 }
}

/// Counts a call that has exited, if it is part of a flood. Returns false if it is to be reported.
#[inline(never)]
pub fn drop_if_over_limit(call: &InFlight, result: i64, exited: u64) -> bool {
    let took = exited - call.started;
    if !achieves_nothing(call, result) || took >= SLOW {
        return false;
    }
    let errno = (result as i32).min(0).unsigned_abs();
    let key = DroppedKey { caller: full_bucket(call, exited), syscall: call.syscall, errno };
    if key.caller == 0 {
        return false;
    }
    if DROPPED_CALLS.get_ptr(key).is_none() {
        let _ = DROPPED_CALLS.insert(
            key,
            Dropped { task: call.task, count: 0, total_ns: 0 },
            BPF_NOEXIST.into(),
        );
    }
    let Some(dropped) = entry(DROPPED_CALLS.get_ptr_mut(key)) else { return false };
    add(&mut dropped.total_ns, took as i64);
    add(&mut dropped.count, 1);
    count(Counter::Dropped);
    true
}

/// Adds a call that is being reported to its caller's buckets. `bytes` is the length of its strings.
#[inline(never)]
pub fn charge(call: &InFlight, result: i64, bytes: usize) {
    if achieves_nothing(call, result) {
        let calls = 1 + (bytes / BYTES_PER_CALL) as u64;
        raise_level(thread_key(), calls * THREAD_COST);
        raise_level(group_key(call), calls * GROUP_COST);
    }
}

#[inline(never)]
fn raise_level(key: u64, amount: u64) {
    let now = now();
    let _ = RATE_BUCKETS.insert(key, now + level(key, now) + amount, 0);
}
