//! Runs the iterator that lists the threads which may be waiting for a filesystem. `kernel/waits` makes sense of them.

use std::{
    io::Read,
    os::fd::{AsFd, OwnedFd},
    sync::Arc,
};

use aya::maps::{Array, HashMap as KernelMap, MapData};
use foldhash::HashMap;
use mountscope_abi::{Family, SYMBOL_BYTES, Sleeper, SleeperDetails, Task};
use mountscope_model::event::Process;
use mountscope_sys::bpf;

use super::{
    Functions, ProbeError, Probes,
    shared::{
        bytes::{Reader, until_nul},
        tasks::{Processes, Tasks},
    },
};

const MAX_NAMES: usize = 8192;

/// A sleeping thread, with the details of its sleep if they have not been reported before.
pub type Listed = (Sleeper, Option<Box<SleeperDetails>>);

pub struct TaskIterator {
    link: OwnedFd,
    reported: KernelMap<MapData, u32, u64>,
    tasks: Tasks,
    name_function: OwnedFd,
    symbol: Array<MapData, [u8; SYMBOL_BYTES]>,
    names: HashMap<u64, Arc<str>>,
}

impl Probes {
    pub fn task_iterator(&mut self, functions: &Functions) -> Result<TaskIterator, ProbeError> {
        let object = &mut self.object;
        object.require(Family::Blocked)?;
        let refused = |error| ProbeError::NoIterator(Box::new(error));
        Ok(TaskIterator {
            name_function: object.program("name_function").map_err(refused)?,
            link: object.iterator("list_sleepers", "task", functions).map_err(refused)?,
            reported: object.take_map("REPORTED_SLEEPS")?,
            symbol: object.take_map("SYMBOL")?,
            tasks: object.tasks()?,
            names: HashMap::default(),
        })
    }
}

impl TaskIterator {
    /// The sleeping threads of our pid namespace that are not plainly idle.
    pub fn list(&mut self) -> Result<Vec<Listed>, ProbeError> {
        let mut bytes = Vec::new();
        let file = bpf::iterate(self.link.as_fd()).map_err(std::io::Error::from);
        file.and_then(|mut file| file.read_to_end(&mut bytes)).map_err(ProbeError::Iterate)?;
        let mut reader = Reader(&bytes);
        let next = || {
            let sleeper: Sleeper = reader.take()?;
            let details = if sleeper.has_details != 0 { Some(reader.take()?) } else { None };
            Some((sleeper, details.map(Box::new)))
        };
        Ok(std::iter::from_fn(next).collect())
    }

    /// Has the details of a thread's sleep reported once more.
    pub fn forget(&mut self, global_tid: u32) {
        let _ = self.reported.remove(&global_tid);
    }

    pub fn process(&mut self, task: &Task) -> Arc<Process> {
        self.tasks.process(task)
    }

    /// The name of the kernel function at an address, as in `fuse_lookup` or `nfs_getattr [nfs]`.
    pub fn function_at(&mut self, address: u64) -> Arc<str> {
        if self.names.len() >= MAX_NAMES {
            self.names.clear();
        }
        let ask = || {
            bpf::run(self.name_function.as_fd(), &[address]).ok()?;
            Some(String::from_utf8_lossy(until_nul(&self.symbol.get(&0, 0).ok()?)).into())
        };
        self.names.entry(address).or_insert_with(|| ask().unwrap_or_default()).clone()
    }
}
