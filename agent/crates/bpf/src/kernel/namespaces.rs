//! Lists the mount namespaces of all processes, each with a number that changes when its mounts do. procfs tells
//! that only to a process that keeps the namespace alive by an open file.

use foldhash::HashMap;
use mountscope_sys::clock::Monotonic;

use super::{layout::Layouts, reading::Reading};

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
    let own_task = reading.own_task()?;
    let own = reading.pointer(own_task.plus(layout.leader));
    let mut tasks = reading.short_list(own.plus(layout.list), layout.list, MAX_PROCESSES)?;
    tasks.push(own);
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
