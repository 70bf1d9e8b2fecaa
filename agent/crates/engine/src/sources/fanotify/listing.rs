//! Reads the whole table for the `fanotify` source.
//!
//! listmount and statmount walk every mount beneath each one that they tell of. On a tall stack that takes
//! quadratic time. So once a tall stack shows, the remaining mounts are listed and described by probes, which
//! walk nothing, and the syscalls are left for what a probe cannot tell.

use foldhash::HashMap;
use mountscope_bpf::probes::{MountState, Probes};
use mountscope_model::{
    event::Text,
    table::{Cause, Mount, Table, Uid},
};
use mountscope_sys::{clock::Now, statmount};
use nix::errno::Errno;

use super::Fanotify;
use crate::sources::touched::MIN_STACK_HEIGHT;

/// Every mount, in mountinfo's order. `ask_kernel` describes one through statmount.
pub fn read(
    probes: &mut Probes,
    mut ask_kernel: impl FnMut(Uid) -> Option<Mount>,
) -> Result<Vec<Mount>, Errno> {
    let mut mounts = Vec::new();
    let mut heights = HashMap::<Text, usize>::default();
    let mut latest = 0;
    loop {
        let ids = statmount::list_after(latest)?;
        for id in &ids {
            latest = *id;
            let Some(mount) = ask_kernel(Uid(latest)) else { continue };
            let height = heights.entry(mount.target.clone()).or_default();
            *height += 1;
            mounts.push(mount);
            if *height >= MIN_STACK_HEIGHT {
                let rest = ids_after(latest, probes)?;
                return Ok(add_by_probe(Table::from_mounts(mounts), rest, probes, ask_kernel));
            }
        }
        if ids.len() < statmount::PAGE {
            return Ok(mounts);
        }
    }
}

fn ids_after(latest: u64, probes: &mut Probes) -> Result<Vec<u64>, Errno> {
    // A probe can overlook a mount while others come and go, so it is believed only if it says the same twice.
    if let Some(mut ids) = probes.mount_ids().filter(|ids| probes.mount_ids().as_ref() == Some(ids))
    {
        ids.retain(|id| *id > latest);
        return Ok(ids);
    }
    statmount::list_all_after(latest)
}

fn add_by_probe(
    mut table: Table,
    ids: Vec<u64>,
    probes: &mut Probes,
    mut ask_kernel: impl FnMut(Uid) -> Option<Mount>,
) -> Vec<Mount> {
    let now = Now::read();
    // A mount's path comes from its parent's, and a parent can be younger than its child.
    let mut by_parent = HashMap::<Uid, Vec<(Uid, Option<Box<MountState>>)>>::default();
    for uid in ids.into_iter().map(Uid) {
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
