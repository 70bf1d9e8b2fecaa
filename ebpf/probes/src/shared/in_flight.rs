//! The mount calls that have begun and not yet returned to their callers.
//!
//! The probes in `calls` add and remove them. Any other probe may look one up, to name the call that has
//! caused what it reports.

use aya_ebpf::{macros::map, maps::HashMap};
use mountscope_abi::InFlight;

use super::kernel::{add, entry, fresh};

#[map]
static IN_FLIGHT: HashMap<u32, InFlight> = HashMap::with_max_entries(4096, 0);

/// How many calls are in flight, for each value of the thread id modulo 1024. A thread whose count
/// is zero has no call in flight, and skips the slower lookup in `IN_FLIGHT`.
static mut BUSY: [u64; 1024] = [0; 1024];

/// The sum of `BUSY`. While it is zero, a probe need not even ask which thread it runs in.
static mut ALL_BUSY: u64 = 0;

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
pub fn any() -> bool {
    fresh(all_busy()) != 0
}

#[inline(always)]
pub fn of_thread(tid: u32) -> Option<&'static mut InFlight> {
    if fresh(busy(tid)) == 0 {
        return None;
    }
    entry(IN_FLIGHT.get_ptr_mut(tid))
}

/// Stores a thread's call. Returns false if there is no room. [`of_thread`] finds the call only after
/// [`mark_busy`].
#[inline(always)]
pub fn store(tid: u32, call: &InFlight) -> bool {
    IN_FLIGHT.insert(tid, call, 0).is_ok()
}

#[inline(always)]
pub fn mark_busy(tid: u32) {
    add(busy(tid), 1);
    add(all_busy(), 1);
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
