//! Attaches the NFS probes once the kernel has loaded sunrpc, and names who waits for a server.

use std::collections::BTreeMap;

use crate::{
    errors::one_line,
    event::Process,
    features::Features,
    probes::{NfsServer, Probes, Waiter},
    sys::procfs::Procfs,
};

/// Attaching can fail while the module is still being loaded, so it is tried this many more times.
const MOST_RETRIES: u32 = 5;
/// The kernel gives the host's own pid namespace this fixed inode.
const INITIAL_PID_NS: u32 = 0xEFFF_FFFC;

/// How the NFS probes stand.
#[derive(Clone, Copy, Eq, PartialEq)]
pub enum NfsProbes {
    Off,
    WaitingForSunrpc { failures: u32 },
    Attached,
}

impl NfsProbes {
    /// Attaches the probes if they were waiting for sunrpc and it is there now.
    pub fn attach_if_possible(&mut self, probes: &mut Probes, features: &mut Features) {
        let Self::WaitingForSunrpc { failures } = self else { return };
        match probes.attach_nfs() {
            Ok(false) => {}
            Ok(true) => {
                *self = Self::Attached;
                features.on("nfs");
            }
            Err(_) if *failures < MOST_RETRIES => *failures += 1,
            Err(error) => {
                *self = Self::Off;
                features.off("nfs", one_line(&error), error.remedy());
            }
        }
    }
}

/// The processes that wait for a reply from `server`, each named once.
pub fn nfs_waiters(server: NfsServer, probes: &mut Probes, procfs: &Procfs) -> Vec<Process> {
    // An RPC's owner is a pid of the host, which means nothing in another pid namespace.
    let shares_pids = procfs.namespace("self", "pid").is_ok_and(|ns| ns == INITIAL_PID_NS);
    let describe = |waiter| match waiter {
        Waiter::Known(process) => Some(Process::clone(&process)),
        Waiter::Owner(pid) => Some(Process {
            pid: Some(pid),
            comm: Some(procfs.line(&format!("{pid}/comm")).ok().filter(|_| shares_pids)?.into()),
            ..Process::default()
        }),
    };
    let distinct: BTreeMap<_, Process> = probes
        .nfs_waiters(server)
        .into_iter()
        .filter_map(describe)
        .map(|process| ((process.pid, process.comm.clone()), process))
        .collect();
    distinct.into_values().collect()
}
