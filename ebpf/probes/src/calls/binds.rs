//! Finds the mount that a bind has made outside the home namespace, where no table can tell.
//!
//! A namespace keeps its mounts in the order in which they were made. So this compares its newest mount
//! before and after the call, and gives up if something else may have been mounted meanwhile.

use mountscope_abi::{Field, InFlight, Syscall};

use super::arguments::{MS_BIND, MS_REMOUNT};
use crate::shared::{
    kernel::{Address, has, setting},
    task,
};

const MS_REC: u64 = 0x4000;
/// The greatest depth of a red-black tree of 2^18 mounts.
const TREE_DEPTH: usize = 36;
/// How many levels of mounts a recursive bind may have copied for its top to be found.
const COPIED_LEVELS: usize = 6;

/// Notes the state of the namespace when a bind begins.
#[inline(never)]
pub fn prepare(call: &mut InFlight) {
    if call.syscall == Syscall::Mount as u32
        && call.arguments[3] & (MS_BIND | MS_REMOUNT) == MS_BIND
        && call.mount_ns != setting(|settings| &settings.home_ns)
    {
        let mount = newest(task::mount_ns());
        call.mounts_before = task::mount_ns().read::<u32>(Field::MountNsCount).into();
        call.newest_before = [mount.0, mount.read(Field::MountUniqueId)];
    }
}

/// The mount that a successful bind has put on its target, or null.
#[inline(never)]
pub fn made_by(call: &InFlight) -> Address {
    if call.mounts_before == 0 {
        return Address::NULL;
    }
    let added = u64::from(task::mount_ns().read::<u32>(Field::MountNsCount));
    let added = added.wrapping_sub(call.mounts_before);
    let mut mount = newest(task::mount_ns());
    if added == 1 {
        return if is_first_new(mount, call) { mount } else { Address::NULL };
    }
    if added == 0 || call.arguments[3] & MS_REC == 0 {
        return Address::NULL;
    }
    // The newest mount of a tree is somewhere below its top.
    for _ in 0..COPIED_LEVELS {
        mount = mount.follow(Field::MountParent);
        if is_first_new(mount, call) {
            return mount;
        }
    }
    Address::NULL
}

#[inline(always)]
fn is_first_new(mount: Address, call: &InFlight) -> bool {
    let [address, unique_id] = call.newest_before;
    if has(Field::MountNsTree) {
        let is_new = |mount: Address| mount.read::<u64>(Field::MountUniqueId) > unique_id;
        is_new(mount) && !is_new(mount.follow(Field::MountParent))
    } else {
        mount.follow(Field::MountPrevious).container(Field::MountLink).0 == address
    }
}

#[inline(never)]
fn newest(ns: Address) -> Address {
    if has(Field::MountNsNewest) {
        return ns.follow(Field::MountNsNewest).container(Field::MountNode);
    }
    if !has(Field::MountNsTree) {
        return ns.follow(Field::MountNsLast).container(Field::MountLink);
    }
    let mut node = ns.follow(Field::MountNsTree);
    for _ in 0..TREE_DEPTH {
        let right = node.follow(Field::NodeRight);
        if right.is_null() {
            break;
        }
        node = right;
    }
    node.container(Field::MountNode)
}
