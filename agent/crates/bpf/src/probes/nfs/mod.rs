//! The probes that follow each NFS RPC, to find the servers that are slow or have stopped answering.

mod attach;
mod decode;
mod waiters;

use std::{cell::RefCell, net::SocketAddr};

use mountscope_abi::{self as abi, Latency, LatencyKey};
use mountscope_model::event::Process;
use mountscope_sys::procfs::Procfs;

use self::attach::NfsTracepoints;
pub(super) use self::decode::decode;
pub use self::decode::{NfsServer, ServerState};
use super::{Functions, Measurement, OptionalKind, ProbeError, Probes};

/// Attaching can fail while the module is still being loaded, so it is tried this many more times.
const MAX_RETRIES: u32 = 5;

/// What the probes know of each NFS server.
pub struct NfsServers<'a> {
    pub states: &'a [(NfsServer, ServerState)],
    /// Finds the processes that wait for a server. That is slow, so call it only for an alert.
    pub waiters_of: &'a dyn Fn(NfsServer) -> Vec<Process>,
}

#[derive(Default)]
pub(super) enum Nfs {
    #[default]
    Off,
    WaitingForSunrpc {
        tracepoints: NfsTracepoints,
        failures: u32,
    },
    Attached,
}

impl OptionalKind for Nfs {
    fn feature(&self) -> &'static str {
        "nfs"
    }

    /// This only checks that the kernel could have the tracepoints. [`Self::attach_late`] does the rest.
    fn attach(&mut self, probes: &mut Probes, _: Option<&Functions>) -> Result<(), ProbeError> {
        attach::check_possible(&probes.object)?;
        *self = Self::WaitingForSunrpc { tracepoints: NfsTracepoints::default(), failures: 0 };
        Err(ProbeError::NoSunrpcYet)
    }

    fn attach_late(&mut self, probes: &mut Probes) -> Option<Result<(), ProbeError>> {
        let Self::WaitingForSunrpc { tracepoints, failures } = self else { return None };
        match tracepoints.attach(&mut probes.object) {
            Ok(false) => None,
            Ok(true) => {
                *self = Self::Attached;
                Some(Ok(()))
            }
            Err(_) if *failures < MAX_RETRIES => {
                *failures += 1;
                None
            }
            Err(error) => {
                *self = Self::Off;
                Some(Err(error))
            }
        }
    }

    fn measure(
        &mut self,
        probes: &mut Probes,
        procfs: &Procfs,
        show: &mut dyn FnMut(&Measurement<'_>),
    ) {
        if !matches!(self, Self::Attached) {
            return;
        }
        let entries = probes.object.entries::<abi::Server, abi::ServerState>("SERVERS").into_iter();
        let states: Vec<_> = entries.map(|(server, state)| (server.into(), state.into())).collect();
        let probes = RefCell::new(probes);
        let waiters_of = |server| waiters::of(server, &mut probes.borrow_mut(), procfs);
        show(&Measurement::NfsServers(NfsServers { states: &states, waiters_of: &waiters_of }));
    }
}

impl Probes {
    /// The latency of RPCs for each server and procedure, since the NFS probes were attached.
    pub fn nfs_latencies(&self) -> Vec<(SocketAddr, String, Latency)> {
        let entries = self.object.entries::<LatencyKey, Latency>("LATENCIES").into_iter();
        entries
            .map(|(key, latency)| {
                (NfsServer::from(key.server).address, decode::procedure(&key), latency)
            })
            .collect()
    }
}
