//! Remembers what kubelet's `vol_data.json` files say about the CSI volumes that are mounted. No I/O
//! happens here: the files are on a filesystem that may hang, so a worker reads them.

use std::time::{Duration, Instant};

use foldhash::{HashMap, HashSet};
use serde::{Deserialize, Serialize};

use super::{
    cluster::digest_of,
    paths::{Role, VolumeClues},
};

const MOST_FILES: usize = 8192;
/// A volume that is mounted again within this time does not have its file read again.
const FRESH_FOR: Duration = Duration::from_secs(5);
/// The files of volumes that have been unmounted are forgotten once there may be this many.
const TIDY_AFTER: usize = 256;

/// The content of one file. That of a staged volume has no name.
#[derive(Clone, Serialize, Deserialize)]
pub struct VolumeFile {
    #[serde(rename = "driverName")]
    pub driver: String,
    #[serde(rename = "specVolID")]
    pub name: Option<String>,
    #[serde(rename = "volumeHandle")]
    pub handle: Option<String>,
}

/// Tells one volume's file from the others, whatever kubelet's root is.
#[derive(Clone, Eq, Hash, PartialEq)]
pub struct Key(String);

impl Key {
    pub(super) fn of(pod: Option<&str>, clues: &VolumeClues<'_>) -> Option<Self> {
        // The path of a subPath does not tell its plugin.
        let name =
            clues.digest.or(clues.name).filter(|_| clues.is_csi() || clues.plugin.is_none())?;
        let scope =
            if matches!(clues.role, Role::Published | Role::Inside) { pod } else { clues.driver };
        Some(Self([scope.unwrap_or_default(), name].join("/")))
    }
}

struct Entry {
    asked: Instant,
    driver: Option<String>,
    name: Option<String>,
    /// The key that this volume has where it is staged.
    staged: Option<Key>,
}

#[derive(Default)]
pub struct VolumeFiles {
    entries: HashMap<Key, Entry>,
    /// The names of staged volumes, which the files in their pods' directories have given.
    staged_names: HashMap<Key, String>,
    unread: Vec<(Key, String)>,
    added_since_tidying: usize,
}

impl VolumeFiles {
    /// Queues a file to be read, and says whether it did.
    pub(super) fn ask_for(&mut self, key: Key, path: impl FnOnce() -> Option<String>) -> bool {
        let (now, entry) = (Instant::now(), self.entries.get(&key));
        let is_needed =
            entry.map_or(self.entries.len() < MOST_FILES, |entry| now - entry.asked >= FRESH_FOR);
        let Some(path) = (is_needed && self.unread.len() < MOST_FILES).then(path).flatten() else {
            return false;
        };
        self.added_since_tidying += usize::from(entry.is_none());
        let new = Entry { asked: now, driver: None, name: None, staged: None };
        self.entries.entry(key.clone()).or_insert(new).asked = now;
        self.unread.push((key, path));
        true
    }

    /// Takes the paths of the files that are to be read.
    pub fn take_unread(&mut self) -> Vec<(Key, String)> {
        std::mem::take(&mut self.unread)
    }

    pub(super) fn learn(&mut self, key: &Key, VolumeFile { driver, name, handle }: VolumeFile) {
        let Some(entry) = self.entries.get_mut(key) else { return };
        entry.staged = handle.map(|handle| Key(format!("{driver}/{}", digest_of(&handle))));
        self.staged_names.extend(entry.staged.clone().zip(name.clone()));
        (entry.driver, entry.name) = (Some(driver), name);
    }

    /// The driver and the name of a volume, as far as they are known.
    pub(super) fn describe(&self, key: &Key) -> (Option<&str>, Option<&str>) {
        let entry = self.entries.get(key);
        let staged = entry.and_then(|entry| entry.staged.as_ref()).unwrap_or(key);
        let name = entry.and_then(|it| it.name.as_ref()).or_else(|| self.staged_names.get(staged));
        (entry.and_then(|entry| entry.driver.as_deref()), name.map(String::as_str))
    }

    pub(super) fn is_untidy(&self) -> bool {
        self.added_since_tidying >= TIDY_AFTER
    }

    pub(super) fn keep_only(&mut self, mounted: &HashSet<Key>) {
        self.entries.retain(|key, _| mounted.contains(key));
        let staged: HashSet<&Key> = self.entries.values().flat_map(|it| &it.staged).collect();
        self.staged_names.retain(|key, _| mounted.contains(key) || staged.contains(key));
        self.added_since_tidying = 0;
    }
}
