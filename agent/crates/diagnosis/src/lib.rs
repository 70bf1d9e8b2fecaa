//! Says whether filesystems work, and what to do if they do not. [`health`] checks one filesystem, [`why`]
//! explains one path, and [`doctor`] examines the whole node.
//!
//! This crate only looks. It must not change a mount, and must not know how its answers are sent or printed.

pub mod doctor;
#[cfg(test)]
mod fixtures;
pub mod health;
pub mod why;
