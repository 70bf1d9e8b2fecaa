//! The jobs that look at the way to an NFS server.

use std::{net::SocketAddr, time::Duration};

use serde::{Deserialize, Serialize};

use crate::spec::HostNamespaces;

/// Says whether a TCP socket, even a closed one, holds data that this server has not acknowledged.
#[derive(Serialize, Deserialize)]
pub struct IsSendingTo {
    pub server: SocketAddr,
    pub namespaces: HostNamespaces,
}

/// Says whether an NFS server answers a null call over TCP in this time.
#[derive(Serialize, Deserialize)]
pub struct PingNfsServer {
    pub server: SocketAddr,
    pub timeout: Duration,
}
