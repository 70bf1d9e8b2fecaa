//! Decodes what the NFS probes report, and what they keep in their maps.

use std::net::{IpAddr, SocketAddr};

use mountscope_abi::{self as abi, LatencyKey, Stage, TimeoutRecord};
use mountscope_model::event::{NfsTimeout, Text, TimeoutStage};
use mountscope_sys::clock::Monotonic;

use crate::probes::{
    Report,
    shared::bytes::{Reader, until_nul},
};

const NFS_PORT: u16 = 2049;

/// An NFS server. The same address can be another server in another network namespace.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub struct NfsServer {
    pub address: SocketAddr,
    pub net_ns: u32,
}

impl From<abi::Server> for NfsServer {
    fn from(server: abi::Server) -> Self {
        let [a, b, c, d, ..] = server.address;
        let ip = if i32::from(server.family) == libc::AF_INET {
            IpAddr::from([a, b, c, d])
        } else {
            IpAddr::from(server.address)
        };
        // The port is zero until rpcbind has answered, and the answer is almost always NFS's own.
        let port = Some(u16::from_be(server.port)).filter(|port| *port != 0).unwrap_or(NFS_PORT);
        Self { address: SocketAddr::new(ip, port), net_ns: server.net_ns }
    }
}

/// What tells whether a server has stopped answering.
#[derive(Clone, Copy, Debug)]
pub struct ServerState {
    /// How many RPCs to the server are in flight.
    pub pending: u64,
    /// When the server's current silence began. It has had requests since then, and answered none.
    pub silent_since: Monotonic,
    pub last_reply: Monotonic,
    /// When an RPC last ended, answered or not.
    pub last_end: Monotonic,
}

impl From<abi::ServerState> for ServerState {
    fn from(state: abi::ServerState) -> Self {
        Self {
            pending: state.pending,
            silent_since: Monotonic::from_nanos(state.silent_since),
            last_reply: Monotonic::from_nanos(state.last_reply),
            last_end: Monotonic::from_nanos(state.last_end),
        }
    }
}

pub fn decode(mut reader: Reader<'_>) -> Option<Report> {
    let record: TimeoutRecord = reader.take()?;
    let address = NfsServer::from(record.key.server).address;
    let stage = match Stage::from_repr(record.stage)? {
        Stage::Minor => TimeoutStage::Minor,
        Stage::Major => TimeoutStage::Major,
        Stage::GaveUp => TimeoutStage::GaveUp,
    };
    Some(Report::NfsTimeout(NfsTimeout {
        server: address.ip().to_string(),
        port: address.port(),
        stage,
        procedure: procedure(&record.key),
        count: 1,
    }))
}

/// The name of an RPC's procedure. The kernel has none for its ping, which is the NULL procedure.
pub fn procedure(key: &LatencyKey) -> String {
    Some(until_nul(&key.procedure))
        .filter(|name| !name.is_empty())
        .map_or_else(|| "NULL".to_owned(), |name| Text::copy(name).to_string())
}
