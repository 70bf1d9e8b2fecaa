//! Reads the whole table for the `fanotify` source.
//!
//! statmount walks every mount beneath the one that it describes, twice. On a pile that takes quadratic
//! time. So once a pile shows, the remaining mounts are described by a probe, which walks nothing, and
//! statmount is left for what a probe cannot tell.

use foldhash::HashMap;

use super::Fanotify;
use crate::{
    event::Text,
    probes::{MountState, Probes},
    sources::touched::PILE,
    sys::clock::Now,
    table::{Cause, Mount, Table, Uid},
};

/// Describes the mounts with these ids, in order. `ask_kernel` describes one through statmount.
pub fn describe_all(
    ids: Vec<u64>,
    probes: &mut Probes,
    mut ask_kernel: impl FnMut(Uid) -> Option<Mount>,
) -> Vec<Mount> {
    let (mut mounts, mut heights) = (Vec::new(), HashMap::<Text, usize>::default());
    let mut ids = ids.into_iter().map(Uid);
    for mount in ids.by_ref().filter_map(&mut ask_kernel) {
        let height = heights.entry(mount.target.clone()).or_default();
        *height += 1;
        mounts.push(mount);
        if *height >= PILE {
            break;
        }
    }
    if ids.len() == 0 {
        return mounts;
    }

    let (mut table, now) = (Table::from_mounts(mounts), Now::read());
    // A mount's path comes from its parent's, and a parent can be younger than its child.
    let mut by_parent = HashMap::<Uid, Vec<(Uid, Option<Box<MountState>>)>>::default();
    for uid in ids {
        let state = probes.describe_by_id(uid.0, now).ok().flatten();
        let parent = state.as_ref().map_or(uid, |state| Uid(state.fields.parent_unique_id));
        by_parent.entry(parent).or_default().push((uid, state));
    }
    let mut parents: Vec<Uid> = table.uids().collect();
    // What is left in the end has a parent that we cannot see, or was not found by the probe.
    while let Some(parent) = parents.pop().or_else(|| by_parent.keys().next().copied()) {
        for (uid, state) in by_parent.remove(&parent).unwrap_or_default() {
            let seen = state.and_then(|state| exactly_as_seen(&state, &table));
            if let Some(mount) = seen.or_else(|| ask_kernel(uid)) {
                table.put(mount, &Cause::default());
                while table.take_change().is_some() {}
                parents.push(uid);
            }
        }
    }
    table.select(|_| true).iter().map(|entry| Mount::clone(&entry.mount)).collect()
}

/// The mount as a probe saw it, if that is all that statmount would say.
fn exactly_as_seen(state: &MountState, table: &Table) -> Option<Mount> {
    // `propagate_from` depends on which of the further masters are in the table, which is not whole yet.
    let [master, next_master, ..] = state.fields.masters;
    let is_settled = next_master == 0 || table.has_peers_in(master);
    Fanotify::as_seen(state, table).filter(|mount| is_settled && mount.is_complete())
}
