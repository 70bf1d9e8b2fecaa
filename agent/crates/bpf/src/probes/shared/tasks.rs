//! Turns a [`Task`], which is how a probe describes a thread, into the [`Process`] of an event.

use std::sync::Arc;

use aya::maps::{HashMap as KernelMap, MapData};
use foldhash::HashMap;
use mountscope_abi::{CGROUP_PATH_BYTES, Task};
use mountscope_model::{
    event::{Parent, Process, Text},
    table::path,
};

use super::bytes::until_nul;

const MAX_CGROUPS: usize = 4096;

/// Looks up the process of a task. This is a trait so that tests can decode without a kernel map.
pub trait Processes {
    fn process(&mut self, task: &Task) -> Arc<Process>;
}

pub struct Tasks {
    /// The map in which the probes store the path of each cgroup that they meet.
    paths: KernelMap<MapData, u64, [u8; CGROUP_PATH_BYTES]>,
    /// The paths that were read from that map, so that each costs only one syscall.
    cgroups: HashMap<u64, Text>,
    /// The latest task and its process, since one thread often causes many records in a row.
    last: Option<(Task, Arc<Process>)>,
}

impl Tasks {
    pub fn new(paths: KernelMap<MapData, u64, [u8; CGROUP_PATH_BYTES]>) -> Self {
        Self { paths, cgroups: HashMap::default(), last: None }
    }

    fn cgroup(&mut self, key: u64) -> Option<Text> {
        if let Some(path) = self.cgroups.get(&key) {
            return Some(path.clone());
        }
        let bytes = self.paths.get(&key, 0).ok()?;
        let names: Vec<&[u8]> =
            bytes.split(|byte| *byte == 0).take_while(|name| !name.is_empty()).collect();
        if self.cgroups.len() >= MAX_CGROUPS {
            self.cgroups.clear();
        }
        Some(self.cgroups.entry(key).or_insert(path::join(b"/", names.into_iter().rev())).clone())
    }
}

impl Processes for Tasks {
    fn process(&mut self, task: &Task) -> Arc<Process> {
        if let Some((_, process)) = self.last.as_ref().filter(|(last, _)| last == task) {
            return process.clone();
        }
        let visible = |pid: u32| (pid != 0).then_some(pid);
        let process = Arc::new(Process {
            pid: visible(task.pid),
            tid: visible(task.tid),
            comm: Some(Text::copy(until_nul(&task.comm))),
            uid: Some(task.uid),
            cgroup: self.cgroup(task.cgroup),
            parent: (task.parent_comm[0] != 0).then(|| Parent {
                pid: visible(task.parent_pid),
                comm: Some(Text::copy(until_nul(&task.parent_comm))),
            }),
            is_descendant: task.is_descendant != 0,
        });
        self.last = Some((*task, process.clone()));
        process
    }
}

/// Stands in for [`Tasks`] in tests, and knows nothing about any process.
#[cfg(test)]
pub struct Anonymous;

#[cfg(test)]
impl Processes for Anonymous {
    fn process(&mut self, _: &Task) -> Arc<Process> {
        Arc::default()
    }
}
