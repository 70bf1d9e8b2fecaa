//! Notes which filesystems have had a change in the table, so that the diagnosis need look again only at those.

use std::sync::Arc;

use foldhash::HashSet;
use mountscope_model::table::{Change, Dev, Mount};

const MAX_FILESYSTEMS: usize = 1 << 16;
/// Beyond this many in one list, a mount is left out. That only costs the name of a volume that a container has kept,
/// or delays a health check.
const MAX_LISTED: usize = 4096;

/// What has happened in the table since this was last taken.
#[derive(Default)]
pub struct TableChanges {
    pub filesystems: HashSet<Dev>,
    /// Whether `filesystems` may lack some.
    pub has_overflowed: bool,
    pub removed: Vec<Arc<Mount>>,
    /// The new mounts that have a server.
    pub added_remote: Vec<Arc<Mount>>,
}

impl TableChanges {
    pub(super) fn note(&mut self, change: &Change) {
        let mount = &change.entry().mount;
        if self.filesystems.len() < MAX_FILESYSTEMS {
            self.filesystems.insert(mount.dev);
        } else {
            self.has_overflowed = true;
        }
        let list = match change {
            Change::Removed(_) => &mut self.removed,
            Change::Added(_) if mount.is_remote() => &mut self.added_remote,
            _ => return,
        };
        if list.len() < MAX_LISTED {
            list.push(mount.clone());
        }
    }
}
