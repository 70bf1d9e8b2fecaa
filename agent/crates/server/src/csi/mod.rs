//! A CSI node plugin for NFS, through which kubelet has its volumes mounted. It is a front end like
//! `api/`: it translates, and the executor decides.
//!
//! `server` speaks gRPC and lists the methods, `messages` declares what they carry, `node` does the three
//! that concern a volume, and `attributes` reads the volumes of csi-driver-nfs.

mod attributes;
mod messages;
mod node;
mod server;

use std::{path::PathBuf, sync::Arc};

pub use server::serve;
use tokio::sync::watch;

use crate::services::Startup;

/// What kubelet has last said about registering the plugin. `Err` has its reason for refusing.
pub type Registration = Option<Result<(), String>>;

pub struct Plugin {
    /// The driver's name, as PersistentVolumes have it.
    pub name: String,
    pub node: String,
    /// The path of the socket on which it serves CSI.
    pub endpoint: PathBuf,
    pub startup: Startup,
    pub registration: watch::Sender<Registration>,
}

/// One of the plugin's two sockets.
#[derive(Clone)]
pub enum Socket {
    Csi(Arc<Plugin>),
    /// The socket that kubelet finds by itself, and on which it asks where the other one is.
    Registration(Arc<Plugin>),
}

/// Checks a driver's name by CSI's rule. It becomes part of two paths, so the rule matters here too.
pub fn driver_name(name: &str) -> Result<String, &'static str> {
    let is_edge = |character: char| character.is_ascii_alphanumeric();
    let is_valid = name.len() <= 63
        && name.starts_with(is_edge)
        && name.ends_with(is_edge)
        && name.chars().all(|character| is_edge(character) || matches!(character, '-' | '.'));
    is_valid.then(|| name.to_owned()).ok_or(
        "a driver's name has at most 63 letters, digits, dots and dashes, and begins and ends with a \
         letter or a digit, as nfs.csi.k8s.io does",
    )
}
