//! Where the table has a path, which a worker compares with where the kernel has it.

use mountscope_model::{
    event::Text,
    table::{self, Table},
};
use serde::{Deserialize, Serialize};

/// The mount in which a walk along a path ends. For a path that does not exist, that is the mount
/// in which it would be made.
#[derive(Clone, Copy, Debug, Eq, PartialEq, Serialize, Deserialize)]
pub struct Location {
    /// The id that mountinfo shows.
    pub mount: u32,
    /// Whether the walk ends on the root of that mount, so that the path is a mount point.
    pub is_root: bool,
}

impl Location {
    /// Where the table has `path`. This is `None` if no mount in the table contains it, as in a
    /// chroot whose own mount the kernel does not show.
    pub fn in_table(table: &Table, path: &[u8]) -> Option<Self> {
        let mount = &table.containing(path)?.mount;
        Some(Self { mount: mount.id, is_root: *mount.target == *path })
    }

    /// Whether this location, which the kernel gave, agrees with the table's. If the table has
    /// none, any location will do that is not a mount point.
    pub fn is_as_expected(self, expected: Option<Self>) -> bool {
        expected.map_or(!self.is_root, |expected| expected == self)
    }
}

/// A path, with the mount that the table has it in. A worker checks that against the kernel.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ExpectedTarget {
    pub path: Text,
    pub location: Option<Location>,
}

impl ExpectedTarget {
    pub fn in_table(table: &Table, path: &Text) -> Self {
        Self { path: path.clone(), location: Location::in_table(table, path) }
    }

    pub fn of(mount: &table::Mount) -> Self {
        Self {
            path: mount.target.clone(),
            location: Some(Location { mount: mount.id, is_root: true }),
        }
    }
}
