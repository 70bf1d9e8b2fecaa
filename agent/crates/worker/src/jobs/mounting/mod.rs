//! Makes mounts, changes them, and examines one that a repeated request finds on its target.

pub mod attributes;
mod bind;
mod context;
pub mod examine;
mod filesystem;
pub mod helper;
mod host_options;
pub mod mount;
mod overlay;
mod permissions;
pub mod remount;
mod smb_login;
mod subvolume;
