//! The job that asks about block devices.

use mountscope_model::table::Dev;
use serde::{Deserialize, Serialize};

/// Asks the device mapper for the status of these devices. The answer for one that has gone is empty.
#[derive(Serialize, Deserialize)]
pub struct ReadMapperStatus(pub Vec<Dev>);

/// One target of a device-mapper device, such as a `thin-pool`, with its line in `dmsetup status`.
#[derive(Clone, Eq, PartialEq, Serialize, Deserialize)]
pub struct MapperTarget {
    pub kind: String,
    pub status: String,
}
