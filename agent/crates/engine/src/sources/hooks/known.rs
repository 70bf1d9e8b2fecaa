//! Turns the hooks' records into changes to the table.
//!
//! The records identify mounts and dentries by their addresses in the kernel, which the table does
//! not hold. [`Known`] keeps those addresses for each mount, along with its chain of masters, from
//! which its propagation fields are printed.

use foldhash::HashMap;
use mountscope_abi::{MASTERS, MountRecord, RecordKind, mount_bits};
use mountscope_bpf::probes::MountState;
use mountscope_model::{
    event::Text,
    table::{Cause, Dev, Index, Mount, Table, Uid, path},
};

use crate::sources::{mountinfo_fields, uids::Uids};

/// Why a record could not be applied. It becomes the reason for reading the table afresh.
pub type Mismatch = &'static str;

struct Details {
    address: u64,
    parent_address: u64,
    group: u32,
    masters: [u32; MASTERS],
    unbindable: bool,
    /// The addresses of the dentries on the paths of the mount's root and of its mount point.
    /// Renaming any of them changes what mountinfo prints.
    dentries: Vec<u64>,
}

#[derive(Default)]
pub struct Known {
    details: HashMap<Uid, Details>,
    by_address: HashMap<u64, Uid>,
    by_dentry: Index<u64, Uid>,
    /// The slaves of each peer group. A mount is listed under every group in its chain of masters.
    by_master: Index<u32, Uid>,
}

impl Known {
    pub fn uid_at(&self, address: u64) -> Option<Uid> {
        self.by_address.get(&address).copied()
    }

    pub fn address_of(&self, uid: Uid) -> Option<u64> {
        self.details.get(&uid).map(|details| details.address)
    }

    pub fn using_dentry(&self, dentry: u64) -> impl Iterator<Item = Uid> {
        self.by_dentry.get(&dentry)
    }

    /// Whether `fields`, which a probe read at the address of `mount`, show that same mount under
    /// the same parent. The probe takes no lock, so the memory may have been freed or reused.
    pub fn recognises(&self, mount: &Mount, fields: &MountRecord) -> bool {
        let same_parent = self
            .details
            .get(&mount.uid)
            .is_some_and(|details| details.parent_address == fields.parent_address);
        same_parent && is_same_mount(mount, fields)
    }

    pub fn note(&mut self, uid: Uid, state: &MountState) {
        self.forget(uid);
        let fields = &state.fields;
        let dentries = state
            .names()
            .map(|names| {
                names.root.iter().chain(&names.mountpoint).map(|(dentry, _)| *dentry).collect()
            })
            .unwrap_or_default();
        let details = Details {
            address: fields.address,
            parent_address: fields.parent_address,
            group: fields.group,
            masters: fields.masters,
            unbindable: state.has(mount_bits::UNBINDABLE),
            dentries,
        };
        self.by_address.insert(details.address, uid);
        details.dentries.iter().for_each(|dentry| self.by_dentry.insert(*dentry, uid));
        details
            .masters
            .iter()
            .filter(|group| **group != 0)
            .for_each(|group| self.by_master.insert(*group, uid));
        self.details.insert(uid, details);
    }

    fn forget(&mut self, uid: Uid) {
        let Some(details) = self.details.remove(&uid) else { return };
        self.by_address.remove(&details.address);
        details.dentries.iter().for_each(|dentry| self.by_dentry.remove(dentry, uid));
        details.masters.iter().for_each(|group| self.by_master.remove(group, uid));
    }

    pub fn attach(
        &mut self,
        state: &MountState,
        uids: &mut Uids,
        table: &mut Table,
    ) -> Result<(), Mismatch> {
        // A mount whose parent is unknown is outside our root directory. mountinfo leaves it out
        // too.
        let Some(parent) =
            self.uid_at(state.fields.parent_address).and_then(|parent| table.get(parent))
        else {
            return Ok(());
        };
        if self.uid_at(state.fields.address).is_some() {
            return Err("a new mount reuses the kernel address of one whose unmount was missed");
        }
        let uid = uids.unless_given(state.fields.unique_id);
        let mut mount = mountinfo_fields::from_probe(uid, state, &parent.target, table)
            .ok_or("a mount could not be described")?;
        mount.super_options = mountinfo_fields::options_of_twin(&mount, table);
        self.note(uid, state);
        self.put(mount, &state.cause, table);
        Ok(())
    }

    pub fn update(
        &mut self,
        state: &MountState,
        cause: &Cause,
        table: &mut Table,
    ) -> Result<(), Mismatch> {
        let parent = self.uid_at(state.fields.parent_address).and_then(|parent| table.get(parent));
        let Some(before) =
            self.uid_at(state.fields.address).and_then(|uid| table.get(uid)).cloned()
        else {
            return if parent.is_some() { Err("an unknown mount changed") } else { Ok(()) };
        };
        let mut mount = mountinfo_fields::from_probe(
            before.uid,
            state,
            parent.map_or(b"/", |parent| &parent.target),
            table,
        )
        .ok_or("a mount could not be described")?;
        if parent.is_none() && mount.parent != before.parent {
            return Err("a mount moved to a parent that is not in the table");
        }
        // When another mount is moved beneath this one, this record comes first. The new parent is
        // then still at its old place in the table, so the target computed from it is wrong and the
        // old target is kept. In every other case the new parent is an ancestor, and the computed
        // target is used: before Linux 6.17, unmounting the mounts in between can change it.
        let parent_is_moving = state.kind == RecordKind::Reparented
            && mount.target != before.target
            && !table.descends_from(&before, mount.parent);
        if parent.is_none() || parent_is_moving || mount.parent == mount.id {
            mount.target = before.target.clone();
        }
        mountinfo_fields::complete(&mut mount, &before);
        // A filesystem can make itself read-only after an error, and no event shows that. If the
        // stored options disagree with the superblock's flag, they are dropped, to be fetched
        // again.
        mount
            .super_options
            .take_if(|options| options.starts_with(b"ro") != (state.fields.super_flags & 1 != 0));
        let target = mount.target.clone();
        self.note(before.uid, state);
        let below = if target == before.target {
            Vec::new()
        } else {
            table.subtree(before.uid).split_off(1)
        };
        self.put(mount, cause, table);
        for uid in below {
            let moved = table.get(uid).and_then(|mount| {
                Some(Mount {
                    target: path::join(
                        &target,
                        path::components(path::below(&mount.target, &before.target)?),
                    ),
                    ..mount.clone()
                })
            });
            moved.into_iter().for_each(|moved| table.put(moved, cause));
        }
        Ok(())
    }

    pub fn detach(&mut self, state: &MountState, table: &mut Table) -> Result<(), Mismatch> {
        let uid = self.uid_at(state.fields.address).ok_or("an unknown mount was unmounted")?;
        let group = table.get(uid).and_then(Mount::peer_group);
        self.forget(uid);
        table.remove(uid, &state.cause);
        self.restate_followers(
            group.filter(|group| !table.has_peers_in(*group)),
            &state.cause,
            table,
        );
        Ok(())
    }

    /// Handles the end of a peer group, which has lost its last member. Its slaves become slaves of
    /// the group's own master.
    pub fn end_group(&mut self, group: u32, cause: &Cause, table: &mut Table) {
        for uid in self.by_master.get(&group).collect::<Vec<_>>() {
            self.by_master.remove(&group, uid);
            self.details
                .entry(uid)
                .and_modify(|details| remove_master(&mut details.masters, group));
            self.restate(uid, cause, table);
        }
    }

    /// Puts `mount` in the table. If that gives a peer group its first member in this namespace, or
    /// takes away its last, `propagate_from` is worked out again for the group's slaves.
    fn put(&self, mount: Mount, cause: &Cause, table: &mut Table) {
        let left = table.get(mount.uid).and_then(Mount::peer_group);
        let joined = mount.peer_group();
        let founded = joined.filter(|group| !table.has_peers_in(*group));
        table.put(mount, cause);
        self.restate_followers(founded, cause, table);
        self.restate_followers(left.filter(|group| !table.has_peers_in(*group)), cause, table);
    }

    fn restate_followers(&self, group: Option<u32>, cause: &Cause, table: &mut Table) {
        group
            .into_iter()
            .flat_map(|group| self.by_master.get(&group))
            .for_each(|uid| self.restate(uid, cause, table));
    }

    fn restate(&self, uid: Uid, cause: &Cause, table: &mut Table) {
        if let Some((mount, propagation)) =
            table.get(uid).zip(self.propagation(uid, |group| table.has_peers_in(group)))
        {
            table.put(Mount { propagation, ..mount.clone() }, cause);
        }
    }

    pub fn propagation(&self, uid: Uid, has_peers_in: impl Fn(u32) -> bool) -> Option<Text> {
        self.details.get(&uid).map(|details| {
            mountinfo_fields::propagation_of(
                details.group,
                &details.masters,
                details.unbindable,
                has_peers_in,
            )
        })
    }
}

/// Whether a record from the kernel address of `mount` still describes that mount. The kernel may
/// have reused the address for another.
pub fn is_same_mount(mount: &Mount, fields: &MountRecord) -> bool {
    mount.id == fields.id
        && mount.dev == Dev::from_kernel(fields.dev)
        && (fields.unique_id == 0 || fields.unique_id == mount.uid.0)
}

pub fn remove_master(masters: &mut [u32; MASTERS], group: u32) {
    if let Some(index) = masters.iter().position(|master| *master == group) {
        masters[index] = 0;
        masters[index..].rotate_left(1);
    }
}
