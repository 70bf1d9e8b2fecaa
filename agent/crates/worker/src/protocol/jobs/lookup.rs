//! The jobs that resolve, confirm and remove paths.

use mountscope_model::{event::Text, table::Dev};
use serde::{Deserialize, Serialize};

use crate::{findings::Place, protocol::ExpectedTarget};

/// Resolves the symlinks and `..` in a path. It is not confined to the allowed directories.
#[derive(Serialize, Deserialize)]
pub struct Follow(pub Text);

/// Checks that the kernel has at the target what the table has there.
#[derive(Serialize, Deserialize)]
pub struct Confirm {
    pub target: ExpectedTarget,
    pub roots: Vec<Text>,
}

/// Removes an empty directory, and says whether there was anything to remove.
#[derive(Serialize, Deserialize)]
pub struct Remove {
    pub path: Text,
    /// Whether an empty regular file is removed too.
    pub takes_file: bool,
}

/// Looks up these names, one below the other, from the root of a mount.
#[derive(Serialize, Deserialize)]
pub struct LookUp {
    pub place: Place,
    pub names: Vec<Text>,
}

/// Looks for a symlink or a mount point among these names below the root of a mount. Unlike [`LookUp`],
/// it is safe on a filesystem whose health is not known.
#[derive(Serialize, Deserialize)]
pub struct Locate {
    pub place: Place,
    pub names: Vec<Text>,
    /// Whether nothing is mounted inside the mount, so that only a symlink is to be looked for.
    pub has_no_children: bool,
    pub is_remote: bool,
    /// Whether the mount is entered only if the cache shows a symlink on the path.
    pub is_spared: bool,
    /// The filesystem whose lock must be taken to look up what is not cached. Without one, nothing is asked.
    pub may_ask: Option<Dev>,
}

/// Counts what lies in a directory, up to 1,000. The answer is `None` if there is no such directory.
#[derive(Serialize, Deserialize)]
pub struct CountEntries(pub Text);
