//! Notes when each mount namespace was created. That tells a container that is starting from one that
//! is running, and a namespace from an earlier one that had the same number.
//!
//! A namespace comes from `clone`, which this file watches, or from `unshare`, which `tracking` does.

use aya_ebpf::{
    macros::{map, raw_tracepoint},
    maps::LruHashMap,
    programs::RawTracePointContext,
};
use mountscope_abi::Field;

use crate::shared::{
    kernel::{Address, entry, now, setting},
    task,
};

/// The time at which each namespace was created, by its inode.
#[map]
static BIRTHS: LruHashMap<u32, u64> = LruHashMap::with_max_entries(4096, 0);

#[inline(always)]
pub fn are_wanted() -> bool {
    setting(|settings| &settings.home_only) == 0
}

#[inline(always)]
pub fn note_birth(mount_ns: Address) {
    let _ = BIRTHS.insert(mount_ns.read::<u32>(Field::MountNsInode), now(), 0);
}

/// When the namespace was created, or zero if that was not seen.
#[inline(always)]
pub fn birth(inode: u32) -> u64 {
    entry(BIRTHS.get_ptr_mut(inode)).map_or(0, |time| *time)
}

#[raw_tracepoint]
fn namespace_fork(ctx: RawTracePointContext) -> i32 {
    let child_ns = task::mount_ns_of(Address(ctx.arg(1)));
    if are_wanted() && child_ns != task::mount_ns() {
        note_birth(child_ns);
    }
    0
}
