//! Remembers what kubelet's `vol_data.json` files say about the CSI volumes that are mounted. No I/O
//! happens here: the files are on a filesystem that may hang, so a worker reads them.

use std::{
    collections::VecDeque,
    hash::BuildHasher,
    sync::LazyLock,
    time::{Duration, Instant},
};

use foldhash::{HashMap, HashSet, quality::RandomState};
use mountscope_model::{event::Text, kubelet::VolumeFile};

use super::{
    cluster::digest_of,
    paths::{self, Role, VolumeClues},
};

const MAX_FILES: usize = 8192;
/// One of the latest [`MAX_RECENT`] volumes that is mounted again within this time does not have its
/// file read again.
const FRESH_FOR: Duration = Duration::from_secs(5);
const MAX_RECENT: usize = 16;
/// How many files are read in one job.
const BATCH: usize = 256;
/// The files of volumes that have been unmounted are forgotten once there may be this many.
const TIDY_AFTER: usize = 256;

/// Tells one volume's file from the others, whatever kubelet's root is. It is a hash with a random seed,
/// so that each event can make one without allocating.
#[derive(Clone, Copy, Eq, Hash, PartialEq)]
pub struct Key(u64);

impl Key {
    fn new(scope: Option<&str>, name: &str) -> Self {
        static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::default);
        Self(HASHER.hash_one((scope, name)))
    }

    pub(super) fn of(pod: Option<&str>, clues: &VolumeClues<'_>) -> Option<Self> {
        // The path of a subPath does not tell its plugin.
        let name =
            clues.digest.or(clues.name).filter(|_| clues.is_csi() || clues.plugin.is_none())?;
        let is_of_pod = matches!(clues.role, Role::Published | Role::Inside);
        Some(Self::new(if is_of_pod { pod } else { clues.driver }, name))
    }
}

struct Entry {
    driver: Box<str>,
    /// The key that this volume has where it is staged.
    staged: Key,
}

#[derive(Default)]
pub struct VolumeFiles {
    entries: HashMap<Key, Entry>,
    /// The names of volumes by the keys that they have where they are staged, since only that path lacks it.
    names: HashMap<Key, Box<str>>,
    /// The targets of the mounts whose files are still to be read.
    unread: VecDeque<(Key, Text)>,
    recent: VecDeque<(Key, Instant)>,
    added_since_tidying: usize,
}

impl VolumeFiles {
    /// Queues the file of the volume on `target` to be read, and says whether it did.
    pub(super) fn ask_for(&mut self, key: Key, target: &Text) -> bool {
        let now = Instant::now();
        let is_fresh = self.recent.iter().any(|(other, at)| *other == key && now - *at < FRESH_FOR);
        if is_fresh || self.unread.len() >= MAX_FILES {
            return false;
        }
        self.recent.truncate(MAX_RECENT - 1);
        self.recent.push_front((key, now));
        self.unread.push_back((key, target.clone()));
        true
    }

    pub fn has_unread(&self) -> bool {
        !self.unread.is_empty()
    }

    /// Takes the paths of some of the files that are to be read.
    pub fn take_unread(&mut self) -> Vec<(Key, String)> {
        let file_of = |(key, target): (Key, Text)| {
            let target = str::from_utf8(&target).ok()?;
            let clues = paths::read(target);
            Some((key, clues.volume?.data_file(target, clues.pod)?))
        };
        let taken = self.unread.drain(..BATCH.min(self.unread.len())).filter_map(file_of).collect();
        self.unread.shrink_to_fit();
        taken
    }

    pub(super) fn learn(&mut self, key: Key, VolumeFile { driver, name, handle }: VolumeFile) {
        // A file that finds no room counts too, so that room is made for later ones.
        self.added_since_tidying += 1;
        if self.entries.len() < MAX_FILES {
            let staged = handle.map_or(key, |handle| Key::new(Some(&driver), &digest_of(&handle)));
            self.names.extend(name.map(|name| (staged, name.into())));
            self.entries.insert(key, Entry { driver: driver.into(), staged });
        }
    }

    /// The driver and the name of a volume, as far as they are known.
    pub(super) fn describe(&self, key: Key) -> (Option<&str>, Option<&str>) {
        let entry = self.entries.get(&key);
        let name = self.names.get(&entry.map_or(key, |entry| entry.staged));
        (entry.map(|entry| &*entry.driver), name.map(|name| &**name))
    }

    pub(super) fn is_untidy(&self) -> bool {
        self.added_since_tidying >= TIDY_AFTER
    }

    pub(super) fn keep_only(&mut self, mounted: &HashSet<Key>) {
        self.entries.retain(|key, _| mounted.contains(key));
        let staged: HashSet<Key> = self.entries.values().map(|entry| entry.staged).collect();
        self.names.retain(|key, _| mounted.contains(key) || staged.contains(key));
        self.added_since_tidying = 0;
    }
}
