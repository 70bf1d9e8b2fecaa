//! The jobs that remove mounts, and make sure that their data is written.

use mountscope_model::event::Text;
use serde::{Deserialize, Serialize};

use crate::{
    protocol::{ExpectedTarget, Superblock},
    spec::UnmountMode,
};

/// Unmounts one mount, and answers with the flushes that have failed.
#[derive(Serialize, Deserialize)]
pub struct Unmount {
    pub target: ExpectedTarget,
    pub how: UnmountMode,
    /// Whether the filesystem depends on a server, which must then not be asked anything.
    pub is_remote: bool,
    /// Whether a filesystem may lose its last mount, so that its teardown can take long.
    pub may_tear_down: bool,
    /// The mounts whose filesystems are to be flushed once they have been detached.
    pub flush: Vec<ExpectedTarget>,
    pub roots: Vec<Text>,
}

#[derive(Serialize, Deserialize)]
pub struct FlushFailure {
    pub target: Text,
    pub cause: String,
}

/// Checks that a mount's server answers, and has it take all the writes that are cached. If the server
/// refuses them, the answer is that refusal.
#[derive(Serialize, Deserialize)]
pub struct Flush {
    pub target: ExpectedTarget,
    /// Whether there is nothing to flush, so that the server need only answer.
    pub skips_sync: bool,
    pub roots: Vec<Text>,
}

/// Says whether the kernel still has a filesystem alive on a device.
#[derive(Serialize, Deserialize)]
pub struct IsInUse(pub Superblock);
