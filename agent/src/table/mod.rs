//! The mounts of one namespace, indexed so that neither a change nor a lookup walks them all.
//!
//! No I/O happens here. A source makes the changes, and the daemon takes them from the journal.

mod cover;
mod index;
mod mount;
pub mod mountinfo;
pub mod path;
mod propagation;
mod queries;
pub mod saved;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeSet, VecDeque},
    sync::Arc,
};

use foldhash::{HashMap, HashSet};
pub use index::Index;
pub use mount::{Dev, Mount, Uid, split_nfs_source, split_option, split_options};

use crate::event::{self, CallId, Process, Text, Time};

/// What brought a change about, as far as is known.
#[derive(Clone, Debug, Default)]
pub struct Cause {
    pub time: Option<Time>,
    pub call: Option<CallId>,
    pub process: Option<Arc<Process>>,
}

/// A mount in its place among the others.
#[derive(Clone, Debug)]
pub struct Entry {
    pub mount: Arc<Mount>,
    pub covered: bool,
    /// Whether a mount further up cuts the way to its target. One on top of it does not.
    shadowed: bool,
    /// Its position in mountinfo, relative to the others.
    rank: u64,
}

impl Entry {
    fn new(mount: Mount) -> Self {
        Self { rank: mount.uid.0, mount: Arc::new(mount), covered: false, shadowed: false }
    }

    pub fn to_event(&self) -> event::Mount {
        self.mount.to_event(self.covered)
    }
}

#[derive(Debug)]
pub enum Change {
    Added(Entry),
    Removed(Entry),
    Changed { now: Entry, previous: Entry },
}

#[derive(Default)]
pub struct Table {
    entries: HashMap<Uid, Entry>,
    /// Two mounts share an id only for a moment, or in a file that was typed by hand.
    by_id: Index<u32, Uid>,
    /// With whether each is covered, so that the visible one comes first.
    by_target: Index<Text, (bool, Uid)>,
    by_dev: Index<Dev, Uid>,
    by_data: Index<(Dev, Option<Text>), Uid>,
    /// The mounts that depend on a server.
    served: BTreeSet<Uid>,
    peers: Index<u32, Uid>,
    followers: Index<u32, Uid>,
    /// Each mount's parent id, target and uid.
    children: BTreeSet<(u32, Text, Uid)>,
    /// How many mounts lack a field that only their filesystem can print.
    incomplete: usize,
    journal: VecDeque<(Change, Cause)>,
}

impl Table {
    /// A table of mounts that are in mountinfo's order.
    pub fn from_mounts(mounts: Vec<Mount>) -> Self {
        let mut table = Self::default();
        let mut rank = 0;
        for mount in mounts {
            rank = mount.uid.0.max(rank + 1);
            table.link(Entry { rank, ..Entry::new(mount) });
        }
        table.cover_all();
        table
    }

    /// Adds a mount, in the order of uids, or updates the one with its uid.
    pub fn put(&mut self, mount: Mount, cause: &Cause) {
        if self.get(mount.uid).is_some_and(|known| *known == mount) {
            return;
        }
        let previous = self.unlink(mount.uid);
        let mut entry = match &previous {
            Some(previous) => Entry { mount: Arc::new(mount), ..*previous },
            None => Entry::new(mount),
        };
        (entry.shadowed, entry.covered) = self.cover_of(&entry.mount);
        self.link(entry.clone());

        let mut affected = self.neighbours(&entry.mount);
        affected.extend(self.children_of(entry.mount.id));
        let change = match previous {
            Some(previous) => {
                affected.extend(self.neighbours(&previous.mount));
                Change::Changed { now: entry, previous }
            }
            None => Change::Added(entry),
        };
        self.journal.push_back((change, cause.clone()));
        self.update_cover(affected, cause);
    }

    /// Updates a mount of which more has become known. That is no change, so it is not journalled.
    pub fn put_quietly(&mut self, mount: Mount) {
        if let Some(entry) = self.unlink(mount.uid) {
            self.link(Entry { mount: Arc::new(mount), ..entry });
        }
    }

    pub fn is_complete(&self) -> bool {
        self.incomplete == 0
    }

    pub fn remove(&mut self, uid: Uid, cause: &Cause) {
        let Some(entry) = self.unlink(uid) else { return };
        let mut affected = self.neighbours(&entry.mount);
        affected.extend(self.children_of(entry.mount.id));
        self.journal.push_back((Change::Removed(entry), cause.clone()));
        self.update_cover(affected, cause);
    }

    /// Reports a mount that had gone before it could be put in.
    pub fn note_transient(&mut self, mount: Mount, cause: &Cause) {
        let entry = Entry::new(mount);
        self.journal.push_back((Change::Added(entry.clone()), cause.clone()));
        self.journal.push_back((Change::Removed(entry), Cause::default()));
    }

    /// Becomes `mounts`, which are in mountinfo's order, and journals the differences.
    pub fn replace(&mut self, mounts: Vec<Mount>) {
        let old = std::mem::replace(self, Self::from_mounts(mounts));
        let gone = old.select(|mount| !self.entries.contains_key(&mount.uid));
        let mut changes: Vec<Change> = gone.into_iter().rev().map(Change::Removed).collect();
        for now in self.select(|_| true) {
            match old.entries.get(&now.mount.uid) {
                None => changes.push(Change::Added(now)),
                Some(previous)
                    if previous.mount == now.mount && previous.covered == now.covered => {}
                Some(previous) => changes.push(Change::Changed { now, previous: previous.clone() }),
            }
        }
        self.journal = old.journal;
        self.journal.extend(changes.into_iter().map(|change| (change, Cause::default())));
    }

    /// Takes the oldest change.
    pub fn take_change(&mut self) -> Option<(Change, Cause)> {
        self.journal.pop_front()
    }

    fn link(&mut self, entry: Entry) {
        let (mount, uid) = (&entry.mount, entry.mount.uid);
        self.incomplete += usize::from(!mount.is_complete());
        self.by_id.insert(mount.id, uid);
        self.by_target.insert(mount.target.clone(), (entry.covered, uid));
        self.by_dev.insert(mount.dev, uid);
        self.served.extend(mount.is_served().then_some(uid));
        self.by_data.insert((mount.dev, mount.root.clone()), uid);
        if let Some(group) = mount.peer_group() {
            self.peers.insert(group, uid);
        }
        for group in mount.followed_groups() {
            self.followers.insert(group, uid);
        }
        // The root of a namespace is its own parent, but not its own child.
        if mount.parent != mount.id {
            self.children.insert((mount.parent, mount.target.clone(), uid));
        }
        self.entries.insert(uid, entry);
    }

    fn unlink(&mut self, uid: Uid) -> Option<Entry> {
        let entry = self.entries.remove(&uid)?;
        let mount = &entry.mount;
        self.incomplete -= usize::from(!mount.is_complete());
        self.by_id.remove(&mount.id, uid);
        self.by_target.remove(&mount.target, (entry.covered, uid));
        self.by_dev.remove(&mount.dev, uid);
        self.served.remove(&uid);
        self.by_data.remove(&(mount.dev, mount.root.clone()), uid);
        if let Some(group) = mount.peer_group() {
            self.peers.remove(&group, uid);
        }
        for group in mount.followed_groups() {
            self.followers.remove(&group, uid);
        }
        self.children.remove(&(mount.parent, mount.target.clone(), uid));
        Some(entry)
    }

    /// `top` and all mounts below it, each after its parent.
    pub fn subtree(&self, top: Uid) -> Vec<Uid> {
        let mut found = vec![top];
        // Parent ids from a file, or read at different moments, can form a circle.
        let mut seen = HashSet::from_iter([top]);
        let mut next = 0;
        while let Some(mount) = found.get(next).and_then(|uid| self.get(*uid)) {
            found.extend(self.children_of(mount.id).filter(|child| seen.insert(*child)));
            next += 1;
        }
        found
    }
}
