//! What the executor remembers between operations.
//!
//! None of it is proof that a request is done. It only adds differences that the kernel does not
//! show, and excuses those that the executor itself brought about. A restart forgets all of it.

use std::{
    collections::{BTreeSet, HashMap},
    sync::{Arc, Weak},
};

use crate::{
    event::Text,
    table::{Dev, Table, Uid, path},
    worker::{
        protocol::{Found, Superblock},
        spec::MountSpec,
    },
};

/// The bound of each collection that the table does not bound.
const MOST_ENTRIES: usize = 4096;

/// A mount that the executor made, as it was then.
pub struct Record {
    pub spec: MountSpec,
    pub is_by_helper: bool,
    /// The mount's own options, as mountinfo printed them.
    pub options: Text,
    pub was_read_only: bool,
    /// An overlay's layers.
    pub layers: Vec<Found>,
    /// The mounts that an rbind copied along.
    pub copied: Vec<Uid>,
}

#[derive(Default)]
pub struct Memory {
    made: HashMap<Uid, Arc<Record>>,
    /// What failed mounts made and could not remove, because another operation was using it.
    leftovers: BTreeSet<Text>,
    /// For each target, the disks that were unmounted from it and were not yet seen to be free.
    lingering: HashMap<Text, Vec<Superblock>>,
    /// Held for as long as a worker probes that filesystem.
    probes: HashMap<Dev, Weak<tokio::sync::Mutex<()>>>,
}

impl Memory {
    pub fn note_made(&mut self, uid: Uid, record: Record, table: &Table) {
        if self.made.len() > 2 * table.len() {
            self.made.retain(|uid, _| table.get(*uid).is_some());
        }
        if let Some(mount) = table.get(uid) {
            // The directories on the way to a mount are in use now.
            self.leftovers.retain(|leftover| !path::is_at_or_under(&mount.target, leftover));
            self.lingering.remove(&mount.target);
        }
        self.made.insert(uid, Arc::new(record));
    }

    pub fn record_of(&self, uid: Uid) -> Option<Arc<Record>> {
        self.made.get(&uid).cloned()
    }

    /// Adds what a failed mount of `target` has made. Gives all that is to be removed on the way to
    /// that target, the deepest first.
    pub fn leftovers_for(&mut self, target: &[u8], made: impl Iterator<Item = Text>) -> Vec<Text> {
        if self.leftovers.len() >= MOST_ENTRIES {
            self.leftovers.clear();
        }
        self.leftovers.extend(made);
        path::ancestors(target).filter_map(|step| self.leftovers.get(step).cloned()).collect()
    }

    pub fn forget_leftover(&mut self, path: &Text) {
        self.leftovers.remove(path);
    }

    pub fn lingering_at(&self, target: &Text) -> Vec<Superblock> {
        self.lingering.get(target).cloned().unwrap_or_default()
    }

    pub fn set_lingering(&mut self, target: &Text, disks: Vec<Superblock>) {
        if disks.is_empty() {
            self.lingering.remove(target);
        } else if self.lingering.len() < MOST_ENTRIES {
            self.lingering.insert(target.clone(), disks);
        }
    }

    pub fn turn_to_probe(&mut self, dev: Dev) -> Arc<tokio::sync::Mutex<()>> {
        self.probes.retain(|_, turn| turn.strong_count() > 0);
        let turn = self.probes.get(&dev).and_then(Weak::upgrade).unwrap_or_default();
        self.probes.insert(dev, Arc::downgrade(&turn));
        turn
    }
}
