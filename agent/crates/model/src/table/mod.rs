//! The mounts of one namespace, indexed so that neither a change nor a lookup visits them all.
//!
//! No I/O happens here. A source (see `sources/`) tells the table what has changed. The table
//! queues each change in its *journal*, from which the daemon takes them to publish as events.

mod cover;
mod index;
mod mount;
pub mod mountinfo;
pub mod path;
mod pattern;
mod proc_mounts;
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
pub use mount::{Dev, Mount, Uid, split_option, split_options};
pub use pattern::Pattern;

use crate::event::{self, CallId, Process, Text, Time};

/// When a change happened, and which call and process made it, as far as these are known.
#[derive(Clone, Debug, Default)]
pub struct Cause {
    pub time: Option<Time>,
    pub call: Option<CallId>,
    pub process: Option<Arc<Process>>,
}

/// A mount, with the facts about it that depend on the other mounts in the table.
#[derive(Clone, Debug)]
pub struct Entry {
    pub mount: Arc<Mount>,
    /// Whether other mounts hide it, so that its target path does not lead to it.
    pub covered: bool,
    /// Whether a mount on a directory above its target hides it. A mount that is stacked directly
    /// on it covers it, but does not shadow it.
    shadowed: bool,
    /// A sort key that puts the mounts in the order in which mountinfo lists them.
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

impl Change {
    /// The mount that has come, gone or changed. For one that has changed, this is its new state.
    pub fn entry(&self) -> &Entry {
        match self {
            Self::Added(entry) | Self::Removed(entry) | Self::Changed { now: entry, .. } => entry,
        }
    }
}

#[derive(Default)]
pub struct Table {
    entries: HashMap<Uid, Entry>,
    /// The mounts by mountinfo's mount id. The kernel reuses ids, so two mounts can share one here
    /// for a moment. They can also do so in a file that was typed by hand.
    by_id: Index<u32, Uid>,
    /// The mounts by target. Each value begins with `covered`, so that the visible mount sorts
    /// first.
    by_target: Index<Text, (bool, Uid)>,
    by_dev: Index<Dev, Uid>,
    /// The mounts by what they show: a device, and the directory of it that is their root.
    by_data: Index<(Dev, Option<Text>), Uid>,
    /// The mounts that depend on a server.
    remote: BTreeSet<Uid>,
    /// The members of each peer group.
    peers: Index<u32, Uid>,
    /// The slaves of each peer group: the mounts that name it in `master:` or `propagate_from:`.
    followers: Index<u32, Uid>,
    /// Each mount as `(parent id, target, uid)`, so that a range of this set is a mount's children.
    children: BTreeSet<(u32, Text, Uid)>,
    /// How many mounts lack a field that only their filesystem can print.
    incomplete: usize,
    /// The changes that have not been taken yet, oldest first.
    journal: VecDeque<(Change, Cause)>,
}

impl Table {
    /// Builds a table from mounts that are in mountinfo's order. The journal starts empty.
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

    /// Adds a mount, or updates the one that has its uid, and journals the change. A new mount is
    /// listed in the order of its uid.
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

    /// Forgets the options of a mount's superblock, which have changed. That is journalled even if they
    /// were not known before.
    pub fn outdate_super_options(&mut self, uid: Uid, cause: &Cause) {
        let Some(entry) = self.entries.get(&uid).cloned() else { return };
        if entry.mount.super_options.is_some() {
            return self.put(Mount { super_options: None, ..Mount::clone(&entry.mount) }, cause);
        }
        self.journal
            .push_back((Change::Changed { now: entry.clone(), previous: entry }, cause.clone()));
    }

    /// Fills in fields of a mount that were unknown. The mount itself has not changed, so nothing
    /// is journalled.
    pub fn put_quietly(&mut self, mount: Mount) {
        if let Some(entry) = self.unlink(mount.uid) {
            self.link(Entry { mount: Arc::new(mount), ..entry });
        }
    }

    /// Whether every field of every mount is known.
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

    /// Journals the addition and the removal of a mount that was unmounted before it could be
    /// added.
    pub fn note_transient(&mut self, mount: Mount, cause: &Cause) {
        let entry = Entry::new(mount);
        self.journal.push_back((Change::Added(entry.clone()), cause.clone()));
        self.journal.push_back((Change::Removed(entry), Cause::default()));
    }

    /// Replaces all mounts by `mounts`, which are in mountinfo's order, and journals the
    /// differences.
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

    /// Takes the oldest change out of the journal.
    pub fn take_change(&mut self) -> Option<(Change, Cause)> {
        self.journal.pop_front()
    }

    /// Stores an entry and adds it to every index.
    fn link(&mut self, entry: Entry) {
        let mount = &entry.mount;
        let uid = entry.mount.uid;
        self.incomplete += usize::from(!mount.is_complete());
        self.by_id.insert(mount.id, uid);
        self.by_target.insert(mount.target.clone(), (entry.covered, uid));
        self.by_dev.insert(mount.dev, uid);
        self.remote.extend(mount.is_remote().then_some(uid));
        self.by_data.insert((mount.dev, mount.root.clone()), uid);
        if let Some(group) = mount.peer_group() {
            self.peers.insert(group, uid);
        }
        for group in mount.master_groups() {
            self.followers.insert(group, uid);
        }
        // The root of a namespace is its own parent, but not its own child.
        if mount.parent != mount.id {
            self.children.insert((mount.parent, mount.target.clone(), uid));
        }
        self.entries.insert(uid, entry);
    }

    /// Takes an entry out of the table and out of every index.
    fn unlink(&mut self, uid: Uid) -> Option<Entry> {
        let entry = self.entries.remove(&uid)?;
        let mount = &entry.mount;
        self.incomplete -= usize::from(!mount.is_complete());
        self.by_id.remove(&mount.id, uid);
        self.by_target.remove(&mount.target, (entry.covered, uid));
        self.by_dev.remove(&mount.dev, uid);
        self.remote.remove(&uid);
        self.by_data.remove(&(mount.dev, mount.root.clone()), uid);
        if let Some(group) = mount.peer_group() {
            self.peers.remove(&group, uid);
        }
        for group in mount.master_groups() {
            self.followers.remove(&group, uid);
        }
        self.children.remove(&(mount.parent, mount.target.clone(), uid));
        Some(entry)
    }

    /// `top` and all mounts below it, each after its parent.
    pub fn subtree(&self, top: Uid) -> Vec<Uid> {
        let mut found = vec![top];
        // Parent ids can form a cycle if they come from a file, or were read at different moments.
        let mut seen = HashSet::from_iter([top]);
        let mut next = 0;
        while let Some(mount) = found.get(next).and_then(|uid| self.get(*uid)) {
            found.extend(self.children_of(mount.id).filter(|child| seen.insert(*child)));
            next += 1;
        }
        found
    }
}
