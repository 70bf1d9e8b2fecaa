//! The jobs that ask a filesystem whether it works.

use mountscope_model::table::Dev;
use serde::{Deserialize, Serialize};

use crate::findings::Place;

/// Asks a filesystem for its free space, which only its server can tell if it has one.
#[derive(Clone, Serialize, Deserialize)]
pub struct HealthCheck {
    pub place: Place,
    pub dev: Dev,
    pub access: Access,
}

/// How a health check reaches its filesystem.
#[derive(Clone, Serialize, Deserialize)]
pub enum Access {
    /// Through a clone of the mount, so that the mount itself can be unmounted while a server keeps us waiting.
    Clone,
    /// The same, or if the mount cannot be cloned, through the mount itself.
    CloneOrMount,
    /// Through the mount itself. A clone of a disk's mount would let an unmount return with the disk still claimed.
    Mount,
    /// Through the device, for the quota of one project.
    Quota { device: String, project: u32 },
}

/// Asks filesystems that are in memory for their free space.
#[derive(Serialize, Deserialize)]
pub struct Measure(pub Vec<Place>);
