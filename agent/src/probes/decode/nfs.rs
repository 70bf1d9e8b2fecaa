//! Decodes what the NFS probes report, and what they keep in their maps.

use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use mountscope_abi::{self as abi, LatencyKey, Rpc, Stage, TimeoutRecord};

use super::{bytes::until_nul, tasks::Processes};
use crate::event::{NfsTimeout, Process, Text, TimeoutStage};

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

/// Who waits for an RPC.
pub enum Waiter {
    Known(Arc<Process>),
    /// A kernel thread runs the RPC, for the process with this pid in the initial pid namespace.
    Owner(u32),
}

pub fn decode_waiter(rpc: &Rpc, tasks: &mut impl Processes) -> Waiter {
    if rpc.task.global_tid == 0 {
        Waiter::Owner(rpc.owner as u32)
    } else {
        Waiter::Known(tasks.process(&rpc.task))
    }
}

pub fn decode_timeout(record: &TimeoutRecord) -> Option<NfsTimeout> {
    let address = NfsServer::from(record.key.server).address;
    let stage = match Stage::from_repr(record.stage)? {
        Stage::Minor => TimeoutStage::Minor,
        Stage::Major => TimeoutStage::Major,
        Stage::GaveUp => TimeoutStage::GaveUp,
    };
    Some(NfsTimeout {
        server: address.ip().to_string(),
        port: address.port(),
        stage,
        procedure: procedure(&record.key),
        count: 1,
    })
}

/// The name of an RPC's procedure. The kernel has none for its ping, which is the NULL procedure.
pub fn procedure(key: &LatencyKey) -> String {
    Some(until_nul(&key.procedure))
        .filter(|name| !name.is_empty())
        .map_or_else(|| "NULL".to_owned(), |name| Text::copy(name).to_string())
}
