//! Finds out what is wrong on the node, and what to do about it.
//!
//! `evidence` gathers what can be known of the filesystems, the containers and the pods. The `judges` turn that
//! into findings, which the engine keeps. A [`Diagnosis`] does both: all the time in a daemon (`monitor`), and
//! afresh when a person asks (`doctor`). `stack` and `causes` say what a fault comes from. `usage` says who waits for
//! which volume, and how busy each is. [`health`] gives the verdict on one filesystem, and [`why`] explains one path.
//!
//! This crate only looks. It must not change a mount, and must not know how its answers are sent or printed.

mod causes;
mod diagnosis;
mod doctor;
mod evidence;
#[cfg(test)]
mod fixtures;
pub mod health;
mod judges;
mod monitor;
mod sampling;
mod stack;
mod usage;
pub mod why;

pub use diagnosis::{Diagnosis, Reach};
pub use doctor::Examination;
pub use usage::{Measuring, VolumeRow};
