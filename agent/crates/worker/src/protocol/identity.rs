//! What tells one filesystem or file from another.

use mountscope_model::{
    event::{Text, unescape},
    fstype::{Driver, FsType},
    table::{self, Dev},
};
use serde::{Deserialize, Serialize};

/// A mounted filesystem, as mountinfo names it.
#[derive(Clone, Debug, Eq, PartialEq, Serialize, Deserialize)]
pub struct Superblock {
    pub dev: Dev,
    pub fstype: Text,
    pub source: Text,
    pub is_read_only: bool,
}

impl Superblock {
    pub fn is_btrfs(&self) -> bool {
        FsType::named(&*self.fstype).driver == Driver::Btrfs
    }

    pub fn of(mount: &table::Mount) -> Self {
        Self {
            dev: mount.dev,
            fstype: mount.fstype.clone(),
            source: Text::copy(&unescape(mount.source.as_deref().unwrap_or_default())),
            is_read_only: mount.has_super_option(b"ro") == Some(true),
        }
    }
}

/// Identifies a file or a directory. The inode number can be reused once nothing keeps the file
/// alive.
#[derive(Clone, Copy, Debug, Eq, PartialEq, Serialize, Deserialize)]
pub struct FileId {
    pub dev: Dev,
    pub inode: u64,
}

/// What a worker found at a path.
#[derive(Clone, Copy, Debug, Eq, PartialEq, Serialize, Deserialize)]
pub enum Found {
    Missing,
    /// It exists, but its filesystem would not describe it.
    Undescribed,
    /// It exists. `owner` is its uid and gid, as the mount's id mapping shows them.
    File {
        id: FileId,
        owner: (u32, u32),
    },
}
