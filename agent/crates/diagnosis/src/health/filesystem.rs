//! The filesystem that a health check is about, and the mount through which it is reached.

use std::sync::Arc;

use mountscope_model::table::{Dev, Entry, Mount, Table};

use super::statfs::{Holding, obstacle_to_check};

/// A filesystem to examine, with one of its mounts.
#[derive(Clone)]
pub struct FilesystemToCheck {
    pub mount: Arc<Mount>,
    /// The thread that sees the mount at its target, unless it is in our own namespace.
    pub thread: Option<u32>,
    pub is_covered: bool,
    /// Whether it can be written to, through this mount or through another.
    pub is_writable: bool,
    /// The remote filesystems that the path to the mount leads through.
    pub behind: Vec<Dev>,
}

impl FilesystemToCheck {
    pub fn new(entry: &Entry, table: &Table, thread: Option<u32>) -> Self {
        Self {
            mount: entry.mount.clone(),
            thread,
            is_covered: entry.covered,
            is_writable: entry.mount.is_writable(),
            behind: table.remote_above(&entry.mount).map(|above| above.dev).collect(),
        }
    }

    /// The mount's own filesystem, followed by the remote ones that the path to it leads through.
    pub fn with_those_above(entry: &Entry, table: &Table, thread: Option<u32>) -> Vec<Self> {
        let above = table.entries_of(table.remote_above(&entry.mount).map(|mount| mount.uid));
        [entry].into_iter().chain(&above).map(|entry| Self::new(entry, table, thread)).collect()
    }

    /// Filesystems that are easier to reach sort first.
    pub fn difficulty(&self) -> impl Ord + use<> {
        (
            self.is_covered,
            obstacle_to_check(&self.mount, Holding::Forbidden).is_some(),
            self.behind.len(),
        )
    }
}
