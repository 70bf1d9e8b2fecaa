//! The NFS probes. They attach once the kernel has sunrpc, which is often a module.

use std::{
    fs::File,
    io::Read,
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use aya::maps::Array;
use mountscope_abi::{
    self as abi, Family, Latency, LatencyKey, Offsets, Rpc, ServerState, Stage, TimeoutRecord,
};
use nix::{
    fcntl::{AtFlags, OFlag, openat},
    sys::stat::Mode,
    unistd::{AccessFlags, faccessat},
};

use super::{ProbeError, Probes, records::until_nul, tasks::Processes};
use crate::{
    event::{NfsTimeout, Process, Text, TimeoutStage},
    sys::btf::Btf,
};

/// Ends first, so that no RPC begins whose end would go unseen. Each has a program of its name.
const TRACEPOINTS: [&str; 6] = [
    "rpc_task_end",
    "rpc_request",
    "xprt_timer",
    "rpc_timeout_status",
    "rpc_call_rpcerror",
    "rpc_connect_status",
];
const NFS_PORT: u16 = 2049;

/// As the client tells servers apart.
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
        // Until rpcbind has answered, the port is unknown, and almost always turns out to be this.
        let port = Some(u16::from_be(server.port)).filter(|port| *port != 0).unwrap_or(NFS_PORT);
        Self { address: SocketAddr::new(ip, port), net_ns: server.net_ns }
    }
}

/// Who waits for an RPC.
pub enum Waiter {
    Known(Arc<Process>),
    /// A kernel thread runs it, for the process with this pid in the initial namespace.
    Owner(u32),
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

/// Only the kernel's ping has no name.
fn procedure(key: &LatencyKey) -> String {
    Some(until_nul(&key.procedure))
        .filter(|name| !name.is_empty())
        .map_or_else(|| "NULL".to_owned(), |name| Text::copy(name).to_string())
}

impl Probes {
    /// False if sunrpc is not loaded yet.
    pub fn attach_nfs(&mut self) -> Result<bool, ProbeError> {
        let read = |name: &str| {
            let mut bytes = Vec::new();
            File::from(openat(
                &self.btf_directory,
                name,
                OFlag::O_RDONLY | OFlag::O_CLOEXEC,
                Mode::empty(),
            )?)
            .read_to_end(&mut bytes)
            .map(|_| bytes)
        };
        // This is there also if sunrpc is built in. Its types prove nothing: the kernel proper can
        // have them while it is a module.
        if faccessat(
            &self.btf_directory,
            "../../module/sunrpc",
            AccessFlags::F_OK,
            AtFlags::empty(),
        )
        .is_err()
        {
            return Ok(false);
        }
        let mut offsets = self.settings.offsets;
        if let Ok(module) = read("sunrpc") {
            let kernel = read("vmlinux").map_err(ProbeError::NoBtf)?;
            offsets = super::resolve(&Btf::parse(&module, Some(&Btf::parse(&kernel, None)?))?);
        }
        super::require(&offsets, Family::Nfs)?;
        let mut late: Array<_, Offsets> = self
            .ebpf
            .map_mut("LATE_OFFSETS")
            .ok_or(ProbeError::NotInObject("LATE_OFFSETS"))?
            .try_into()?;
        late.set(0, offsets, 0)?;
        // The module may still have been loading at an earlier try.
        while let Some(tracepoint) = TRACEPOINTS.get(self.nfs_attached) {
            self.attach_raw(tracepoint, tracepoint)?;
            self.nfs_attached += 1;
        }
        Ok(true)
    }

    pub fn nfs_servers(&self) -> Vec<(NfsServer, ServerState)> {
        self.entries::<abi::Server, ServerState>("SERVERS")
            .into_iter()
            .map(|(server, state)| (server.into(), state))
            .collect()
    }

    pub fn nfs_waiters(&mut self, server: NfsServer) -> Vec<Waiter> {
        let rpcs = self
            .entries::<u64, Rpc>("RPCS")
            .into_iter()
            .filter(|(_, rpc)| NfsServer::from(rpc.server) == server);
        rpcs.map(|(_, rpc)| {
            if rpc.task.global_tid == 0 {
                Waiter::Owner(rpc.owner as u32)
            } else {
                Waiter::Known(self.tasks.process(&rpc.task))
            }
        })
        .collect()
    }

    /// By server and procedure, since the probes were attached.
    pub fn nfs_latencies(&self) -> Vec<(SocketAddr, String, Latency)> {
        let entries = self.entries::<LatencyKey, Latency>("LATENCIES");
        entries
            .into_iter()
            .map(|(key, latency)| (NfsServer::from(key.server).address, procedure(&key), latency))
            .collect()
    }
}
