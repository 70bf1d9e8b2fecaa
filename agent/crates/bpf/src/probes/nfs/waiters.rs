//! Names the processes that wait for an NFS server.

use std::collections::BTreeMap;

use mountscope_abi::Rpc;
use mountscope_model::event::Process;
use mountscope_sys::procfs::Procfs;

use super::NfsServer;
use crate::probes::{Probes, shared::tasks::Processes};

/// The kernel gives the host's own pid namespace this fixed inode.
const INITIAL_PID_NS: u32 = 0xEFFF_FFFC;

/// The processes that wait for a reply from `server`, each named once.
pub fn of(server: NfsServer, probes: &mut Probes, procfs: &Procfs) -> Vec<Process> {
    // An RPC's owner is a pid of the host, which means nothing in another pid namespace.
    let shares_pids = procfs.namespace("self", "pid").is_ok_and(|ns| ns == INITIAL_PID_NS);
    let describe = |rpc: Rpc| {
        if rpc.task.global_tid != 0 {
            return Some(Process::clone(&probes.inbox.tasks.process(&rpc.task)));
        }
        // A kernel thread runs this RPC on behalf of its owner.
        let pid = rpc.owner as u32;
        let comm = procfs.line(&format!("{pid}/comm")).ok().filter(|_| shares_pids)?;
        Some(Process { pid: Some(pid), comm: Some(comm.into()), ..Process::default() })
    };
    let rpcs = probes.object.entries::<u64, Rpc>("RPCS").into_iter().map(|(_, rpc)| rpc);
    let distinct: BTreeMap<_, Process> = rpcs
        .filter(|rpc| NfsServer::from(rpc.server) == server)
        .filter_map(describe)
        .map(|process| ((process.pid, process.comm.clone()), process))
        .collect();
    distinct.into_values().collect()
}
