//! Finds the processes that serve FUSE connections, and learns how they end.

use std::{
    io::Read,
    os::fd::{AsFd, OwnedFd},
    sync::Arc,
};

use aya::{
    maps::{HashMap as KernelMap, MapData},
    programs::raw_trace_point::RawTracePointLink,
};
use mountscope_abi::{Family, FuseServer, FuseServerState};
use mountscope_model::{event::Process, table::Dev};
use mountscope_sys::{
    bpf::{self, Plain},
    mapped_memory::Words,
    sysfs,
};

use super::{
    Functions, ProbeError, Probes,
    shared::{
        bytes::Reader,
        tasks::{Processes, Tasks},
    },
};
use crate::kernel::Kernel;

/// The size of the map of exits.
const MAX_EXITS: usize = 1024;

pub struct FuseServerFinder {
    iterator: OwnedFd,
    kernel: Kernel,
    tasks: Tasks,
    state: Words,
    /// A command that only looks once has no need for these.
    exits: Option<Exits>,
}

struct Exits {
    wanted: KernelMap<MapData, u32, u8>,
    seen: KernelMap<MapData, u32, Plain<FuseServer>>,
    _link: RawTracePointLink,
}

/// A process that has a connection open.
#[derive(Clone, PartialEq)]
pub struct ServerProcess {
    /// Its pid in the initial pid namespace.
    pub id: u32,
    pub process: Arc<Process>,
}

#[derive(Clone, PartialEq)]
pub struct ServerExit {
    pub server: ServerProcess,
    /// The connection, for a process that [`FuseServerFinder::list`] has never given.
    pub dev: Option<Dev>,
    pub how: Ending,
}

#[derive(Clone, Copy, Eq, PartialEq)]
pub enum Ending {
    Code(u8),
    Signal(i32),
    OutOfMemory,
}

impl Probes {
    pub fn fuse_server_finder(
        &mut self,
        functions: &Functions,
        kernel: Kernel,
        follows_exits: bool,
    ) -> Result<FuseServerFinder, ProbeError> {
        let object = &mut self.object;
        object.require(Family::Helpers)?;
        object.require(Family::Errors)?;
        let iterator = object.iterator("list_fuse_servers", "task_file", functions)?;
        let exits = if follows_exits {
            Some(Exits {
                _link: object.link_raw("fuse_server_exit", "sched_process_exit")?,
                wanted: object.take_map("FUSE_SERVERS")?,
                seen: object.take_map("FUSE_EXITS")?,
            })
        } else {
            None
        };
        let state = object.shared_array("FUSE_SERVER_STATE")?;
        let mut finder =
            FuseServerFinder { iterator, kernel, tasks: object.tasks()?, state, exits };
        if sysfs::file("fs/fuse").is_ok() {
            finder.give_offsets();
        }
        Ok(finder)
    }
}

impl FuseServerFinder {
    /// FUSE must have been loaded.
    fn give_offsets(&mut self) {
        let Some(offsets) = self.kernel.fuse_device_offsets() else { return };
        let slots = [
            FuseServerState::DeviceOwner,
            FuseServerState::OwnerConnection,
            FuseServerState::ConnectionDev,
        ];
        slots
            .into_iter()
            .zip(offsets)
            .for_each(|(slot, offset)| self.state.set(slot as usize, offset));
        self.state.set(FuseServerState::HasOffsets as usize, 1);
    }

    /// Looks at every descriptor in our pid namespace, and has the exits of the servers reported from now on. Call it
    /// only once a FUSE filesystem is mounted.
    pub fn list(&mut self) -> Result<Vec<(Dev, ServerProcess)>, ProbeError> {
        self.give_offsets();
        let mut bytes = Vec::new();
        let file = bpf::iterate(self.iterator.as_fd()).map_err(std::io::Error::from);
        file.and_then(|mut file| file.read_to_end(&mut bytes)).map_err(ProbeError::Iterate)?;
        let mut reader = Reader(&bytes);
        let mut servers = Vec::new();
        while let Some(FuseServer { task, dev, .. }) = reader.take() {
            if let Some(exits) = &mut self.exits {
                let _ = exits.wanted.insert(task.global_tid, 0, 0);
            }
            let server = ServerProcess { id: task.global_tid, process: self.tasks.process(&task) };
            servers.push((Dev::from_kernel(dev), server));
        }
        // A server has a descriptor for each of its threads.
        servers.sort_by_key(|(dev, server)| (*dev, server.id));
        servers.dedup_by_key(|(dev, server)| (*dev, server.id));
        Ok(servers)
    }

    /// This makes no syscall while no server exits.
    pub fn take_exits(&mut self) -> Vec<ServerExit> {
        let has_news = self.state.get(FuseServerState::HasNews as usize) != 0;
        let Some(exits) = self.exits.as_mut().filter(|_| has_news) else { return Vec::new() };
        self.state.set(FuseServerState::HasNews as usize, 0);
        let seen: Vec<_> = exits.seen.iter().take(MAX_EXITS).filter_map(Result::ok).collect();
        let describe = |(id, Plain(exit)): (u32, Plain<FuseServer>)| {
            let _ = exits.seen.remove(&id);
            let how = match (exit.status & 0x7f).cast_signed() {
                0 => Ending::Code((exit.status >> 8) as u8),
                libc::SIGKILL if exit.is_oom_victim != 0 => Ending::OutOfMemory,
                signal => Ending::Signal(signal),
            };
            let server = ServerProcess { id, process: self.tasks.process(&exit.task) };
            ServerExit { server, dev: (exit.dev != 0).then(|| Dev::from_kernel(exit.dev)), how }
        };
        seen.into_iter().map(describe).collect()
    }
}

/// Such as `killed by SIGKILL`.
impl std::fmt::Display for Ending {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match *self {
            Self::Code(code) => write!(formatter, "exited with code {code}"),
            Self::OutOfMemory => formatter.write_str("killed by the OOM killer"),
            Self::Signal(number) => match nix::sys::signal::Signal::try_from(number) {
                Ok(signal) => write!(formatter, "killed by {signal}"),
                Err(_) => write!(formatter, "killed by signal {number}"),
            },
        }
    }
}
