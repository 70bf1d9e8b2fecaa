//! Finds what keeps a mount busy, and its mounts in other namespaces.

pub mod copies;
pub mod files;
