//! The filesystem that a health check is about, and the mount through which it is reached.

use std::sync::Arc;

use foldhash::HashMap;
use mountscope_model::{
    event::Text,
    table::{Dev, Entry, Mount, Table, path},
};

/// What of a filesystem one verdict is about.
#[derive(Clone, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub enum Part {
    Whole,
    /// One directory, which on NFS can be stale while the others are not.
    Directory(Text),
    /// The same, with the kernel's address for it. A directory that was made again on the server has the old name, and
    /// works, while the containers that were given the old one stay stale.
    Root(Text, u64),
    /// The directories that share this project's quota.
    Project(u32),
}

/// What the kernel's memory tells of the parts of one filesystem, each by the id of a mount.
pub enum Parts {
    /// It enforces the quotas of projects.
    Projects(HashMap<u32, u32>),
    /// It is NFS.
    Roots(HashMap<u32, u64>),
}

impl Part {
    pub fn of(mount: &Mount, parts: Option<&Parts>) -> Self {
        match parts {
            Some(Parts::Projects(projects)) => {
                projects.get(&mount.id).map_or(Self::Whole, |project| Self::Project(*project))
            }
            Some(Parts::Roots(roots)) if roots.contains_key(&mount.id) => {
                Self::Root(mount.directory(), roots[&mount.id])
            }
            _ if mount.is_nfs() || mount.has_super_option(b"prjquota") == Some(true) => {
                Self::Directory(mount.directory())
            }
            _ => Self::Whole,
        }
    }
}

/// A filesystem to examine, with one of its mounts.
#[derive(Clone)]
pub struct FilesystemToCheck {
    pub mount: Arc<Mount>,
    pub part: Part,
    /// The thread that sees the mount at its target, unless it is in our own namespace.
    pub thread: Option<u32>,
    pub is_covered: bool,
    /// Whether it can be written to, through this mount or through another.
    pub is_writable: bool,
    /// The remote filesystems that the path to the mount leads through.
    pub behind: Vec<Dev>,
    pub is_under_automounter: bool,
}

/// Whether a health check may open a mount that cannot be cloned. Nobody can unmount it meanwhile.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Holding {
    Allowed,
    Forbidden,
}

impl FilesystemToCheck {
    pub fn new(entry: &Entry, table: &Table, thread: Option<u32>) -> Self {
        Self {
            mount: entry.mount.clone(),
            part: Part::of(&entry.mount, None),
            thread,
            is_covered: entry.covered,
            is_writable: entry.mount.is_writable(),
            behind: table.remote_above(&entry.mount).map(|above| above.dev).collect(),
            is_under_automounter: table.is_under_automounter(&entry.mount),
        }
    }

    /// The mount's own filesystem, followed by the remote ones that the path to it leads through.
    pub fn with_those_above(entry: &Entry, table: &Table, thread: Option<u32>) -> Vec<Self> {
        let above = table.entries_of(table.remote_above(&entry.mount).map(|mount| mount.uid));
        [entry].into_iter().chain(&above).map(|entry| Self::new(entry, table, thread)).collect()
    }

    /// Filesystems that are easier to reach sort first. The easiest have the default value.
    pub fn difficulty(&self) -> (bool, bool, usize, bool) {
        let is_barred =
            self.mount.is_remote() && obstacle_to_check(&self.mount, Holding::Forbidden).is_some();
        (self.is_covered, is_barred, self.behind.len(), self.is_under_automounter)
    }

    /// The path by which root on the host reaches the mount, whichever namespace it is in.
    pub fn path_from_host(&self) -> Text {
        match self.thread {
            Some(thread) => path::join(
                format!("/proc/{thread}/root").as_bytes(),
                path::components(&self.mount.target),
            ),
            None => self.mount.target.clone(),
        }
    }
}

/// Why a remote mount cannot be checked, if it cannot.
pub fn obstacle_to_check(mount: &Mount, holding: Holding) -> Option<&'static str> {
    // The kernel itself answers for another user's FUSE mount, whatever state its server is in.
    let is_private = mount.is_fuse()
        && mount.has_super_option(b"allow_other") == Some(false)
        && mount.has_super_option(b"user_id=0") == Some(false);
    if is_private {
        return Some(
            "it is another user's FUSE mount without allow_other, whose server only that user can ask",
        );
    }
    (holding == Holding::Forbidden && mount.propagation.ends_with(b"unbindable"))
        .then_some("it is unbindable, so asking its server could make somebody's unmount fail")
}
