//! The jobs that ask a filesystem whether it works.

use mountscope_model::table::Dev;
use serde::{Deserialize, Serialize};

use crate::findings::Place;

/// Asks a filesystem for its free space, which only its server can tell if it has one.
#[derive(Clone, Serialize, Deserialize)]
pub struct HealthCheck {
    pub place: Place,
    pub dev: Dev,
    /// Whether the mount itself may be opened if it cannot be cloned. It cannot be unmounted meanwhile.
    pub may_hold: bool,
}

/// Asks filesystems that are in memory for their free space.
#[derive(Serialize, Deserialize)]
pub struct Measure(pub Vec<Place>);
