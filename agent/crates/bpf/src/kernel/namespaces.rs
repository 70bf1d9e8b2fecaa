//! Lists the mount namespaces of all processes, each with a number that changes when its mounts do. procfs tells
//! that only to a process that keeps the namespace alive by an open file. It also tells network namespaces that are in
//! use from those that only a mount keeps alive.

use foldhash::{HashMap, HashSet};
use mountscope_sys::clock::Monotonic;

use super::{
    layout::{Layouts, Tasks},
    reading::{Address, Reading},
    superblock_state::{CIFS, SMB2},
    writes,
};

/// A walk that has followed a task which was freed under it is given up after this many.
const MAX_PROCESSES: usize = 1 << 18;

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct NamespaceState {
    /// Changes with each mount, unmount and remount there, also one that came by propagation.
    pub changes: u64,
    /// Its oldest process, as the initial pid namespace numbers it, and when that started.
    pub pid: u32,
    pub started: Monotonic,
}

/// Gives them by their inodes. A namespace that only a later thread of a process is in is left out.
pub fn of_processes(
    layouts: &Layouts,
    reading: &mut Reading<'_>,
) -> Option<HashMap<u32, NamespaceState>> {
    let layout = layouts.tasks.get()?;
    let tasks = processes(layout, reading)?;
    // Most processes share these structs with others, so each is followed only once.
    let mut oldest = HashMap::default();
    let proxies = reading.pointers(&tasks, layout.namespaces);
    let starts = reading.each(&tasks, layout.started);
    for ((task, proxy), started) in tasks.into_iter().zip(proxies).zip(starts) {
        let known = oldest.entry(proxy.0).or_insert((proxy, task, started));
        if started < known.2 {
            *known = (proxy, task, started);
        }
    }
    // A process that is exiting has no namespaces any more.
    let mut oldest: Vec<_> = oldest.into_values().filter(|(proxy, ..)| !proxy.is_null()).collect();
    oldest.sort_by_key(|(.., started)| *started);
    let (proxies, tasks): (Vec<_>, Vec<_>) =
        oldest.iter().map(|(proxy, task, _)| (*proxy, *task)).unzip();
    let namespaces = reading.pointers(&proxies, layout.mount_namespace);
    let inodes = reading.each(&namespaces, layout.namespace_inode);
    let changes = reading.each(&namespaces, layout.namespace_changes);
    let pids = reading.each(&tasks, layout.pid);
    let mut states = HashMap::default();
    for (index, (.., started)) in oldest.into_iter().enumerate() {
        let started = Monotonic::from_nanos(started);
        let state = NamespaceState { changes: changes[index], pid: pids[index] as u32, started };
        states.entry(inodes[index] as u32).or_insert(state);
    }
    Some(states)
}

fn processes(layout: &Tasks, reading: &mut Reading<'_>) -> Option<Vec<Address>> {
    let own_task = reading.own_task()?;
    let own = reading.pointer(own_task.plus(layout.leader));
    let mut tasks = reading.short_list(own.plus(layout.list), layout.list, MAX_PROCESSES)?;
    tasks.push(own);
    Some(tasks)
}

/// The inodes of the network namespaces that have a process.
pub fn networks_in_use(layouts: &Layouts, reading: &mut Reading<'_>) -> Option<HashSet<u32>> {
    let layout = layouts.tasks.get()?;
    let tasks = processes(layout, reading)?;
    let proxies = Vec::from_iter(HashSet::from_iter(reading.pointers(&tasks, layout.namespaces)));
    let networks = reading.pointers(&proxies, layout.network_namespace);
    Some(
        reading
            .each(&networks, layout.network_inode)
            .into_iter()
            .map(|inode| inode as u32)
            .collect(),
    )
}

/// The inode of the network namespace through which an NFS or an SMB filesystem reaches its server.
pub fn network_of(
    superblock: Address,
    layouts: &Layouts,
    reading: &mut Reading<'_>,
) -> Option<u32> {
    let core = &layouts.core;
    let network = match reading.long(superblock.plus(core.super_magic)) {
        writes::NFS => {
            let nfs = layouts.nfs_client.get()?;
            reading
                .follow(superblock, &[core.super_private, nfs.client, nfs.transport, nfs.network])
        }
        CIFS | SMB2 => {
            let smb = layouts.smb.get()?;
            reading.follow(
                superblock,
                &[core.super_private, smb.link, smb.tree, smb.session, smb.server, smb.network?],
            )
        }
        _ => return None,
    };
    Some(reading.int(network.plus(layouts.tasks.get()?.network_inode))).filter(|inode| *inode != 0)
}
