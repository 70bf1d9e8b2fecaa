//! What the executor remembers between operations.
//!
//! None of it is proof that a request is done. It only adds differences that the kernel does not
//! show, and excuses those that the executor itself brought about. A restart forgets all of it.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

use crate::{
    event::Text,
    table::{Dev, Table, Uid, path, split_option},
    worker::{
        protocol::{Found, Superblock},
        spec::MountSpec,
    },
};

/// The most entries in `leftovers` and in `released`. `made` is bounded by the size of the table.
const MOST_ENTRIES: usize = 4096;

/// A mount that the executor made, as it was then.
#[derive(Clone)]
pub struct Record {
    /// The request, sealed so that no secret is kept.
    pub spec: MountSpec,
    pub is_by_helper: bool,
    /// The mount's own options, as mountinfo printed them.
    pub options: Text,
    /// The options that the filesystem has been given, by the request and by remounts since.
    pub filesystem_options: Vec<Text>,
    pub was_read_only: bool,
    /// For an overlay, the directories that were its layers when it was mounted.
    pub layers: Vec<Found>,
    /// The mounts that an rbind copied along.
    pub copied: Vec<Uid>,
}

/// A disk whose last mount the executor has removed. A repeated unmount reports on it again.
#[derive(Clone)]
pub struct Released {
    pub target: Text,
    pub disk: Superblock,
    /// The reason why the disk was not flushed, if it was not. Some of its data may then be
    /// unwritten.
    pub doubt: Option<String>,
    /// Whether a check has since found that the kernel no longer uses the disk.
    pub is_free: bool,
}

#[derive(Default)]
pub struct Memory {
    /// The mounts that the executor made.
    made: HashMap<Uid, Arc<Record>>,
    /// The directories and files that were created for mounts that then failed, and that could not
    /// be removed yet, as when another operation was using them.
    leftovers: BTreeSet<Text>,
    released: Vec<Released>,
}

impl Memory {
    pub fn note_made(&mut self, uid: Uid, record: Record, table: &Table) {
        if self.made.len() > 2 * table.len() {
            self.made.retain(|uid, _| table.get(*uid).is_some());
        }
        if let Some(mount) = table.get(uid) {
            // The directories on the way to a mount are in use now.
            self.leftovers.retain(|leftover| !path::is_at_or_under(&mount.target, leftover));
            self.released
                .retain(|it| it.target != mount.target || !it.is_free && it.disk.dev != mount.dev);
        }
        self.made.insert(uid, Arc::new(record));
    }

    pub fn record_of(&self, uid: Uid) -> Option<Arc<Record>> {
        self.made.get(&uid).cloned()
    }

    /// Where the executor has published the volume with this id, if that mount is still there.
    pub fn target_of_volume(&self, volume: &Text, table: &Table) -> Option<Text> {
        let is_of_volume = |record: &Record| {
            record.spec.publication.as_ref().is_some_and(|it| it.volume == *volume)
        };
        let mut mounts = self.made.iter().filter(|(_, record)| is_of_volume(record));
        mounts.find_map(|(uid, _)| Some(table.get(*uid)?.target.clone()))
    }

    /// Records a remount in each of the filesystem's `mounts`. Its options replace the remembered
    /// ones that have the same keys.
    pub fn note_remount(&mut self, mounts: impl Iterator<Item = Uid>, options: &[Text]) {
        for uid in mounts {
            let Some(record) = self.made.get_mut(&uid) else { continue };
            let given = &mut Arc::make_mut(record).filesystem_options;
            given
                .retain(|old| options.iter().all(|new| split_option(new).0 != split_option(old).0));
            given.extend_from_slice(options);
        }
    }

    /// Records the paths that were `made` for a failed mount on `target`. Returns all the leftovers
    /// at or above that target, the deepest first, for the caller to remove.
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

    pub fn note_released(&mut self, released: Released) {
        self.released.retain(|it| it.target != released.target || it.disk.dev != released.disk.dev);
        if self.released.len() >= MOST_ENTRIES {
            let oldest_free = self.released.iter().position(|it| it.is_free);
            self.released.remove(oldest_free.unwrap_or(0));
        }
        self.released.push(released);
    }

    /// Forgets the free disks of a target, once something else has been unmounted from it.
    pub fn forget_free_at(&mut self, target: &Text) {
        self.released.retain(|it| !it.is_free || it.target != *target);
    }

    pub fn released_from(&self, is_wanted: impl Fn(&Text) -> bool) -> Vec<Released> {
        self.released.iter().filter(|it| is_wanted(&it.target)).cloned().collect()
    }

    pub fn note_free(&mut self, dev: Dev) {
        self.released.iter_mut().filter(|it| it.disk.dev == dev).for_each(|it| it.is_free = true);
    }
}
