//! What is known of the node, kept between looks so that only what has changed is looked at again.

pub mod calls;
pub mod containers;
pub mod deleted;
pub mod devices;
pub mod filesystems;
pub mod fuse_servers;
pub mod gatherer;
pub mod leaks;
pub mod pods;
pub mod symptoms;
