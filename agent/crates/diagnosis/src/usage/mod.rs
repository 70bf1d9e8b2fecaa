//! Who waits for which volume, and how busy each is: `blocked`, `volumes`, and the metrics of each claim.

mod blocked;
mod claims;
mod volumes;

pub use volumes::{Measuring, VolumeRow};
