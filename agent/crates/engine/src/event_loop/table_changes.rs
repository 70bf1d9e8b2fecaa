//! Notes which filesystems have had a change in the table, so that the diagnosis need look again only at those.

use std::sync::Arc;

use foldhash::HashSet;
use mountscope_model::table::{Change, Dev, Mount};

const MAX_FILESYSTEMS: usize = 1 << 16;
/// Beyond this many, a removed mount is left out. That only costs the name of a volume that a container has kept.
const MAX_REMOVED: usize = 4096;

/// What has happened in the table since this was last taken.
#[derive(Default)]
pub struct TableChanges {
    pub filesystems: HashSet<Dev>,
    /// Whether `filesystems` may lack some.
    pub has_overflowed: bool,
    pub removed: Vec<Arc<Mount>>,
}

impl TableChanges {
    pub(super) fn note(&mut self, change: &Change) {
        let mount = &change.entry().mount;
        if self.filesystems.len() < MAX_FILESYSTEMS {
            self.filesystems.insert(mount.dev);
        } else {
            self.has_overflowed = true;
        }
        if matches!(change, Change::Removed(_)) && self.removed.len() < MAX_REMOVED {
            self.removed.push(mount.clone());
        }
    }
}
