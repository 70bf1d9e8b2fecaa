//! Loads the eBPF programs of `ebpf/probes`, attaches them, and reads what they report.
//!
//! The rest of the agent uses [`Probes`], which only puts these parts together. Each part imports
//! only from those that are listed after it.
//!
//! - `attach` knows which program goes on which tracepoint or kernel function.
//! - `ring` reads the ring buffer through which the probes send their records.
//! - `inbox` receives those records. It has `decode` turn them into our types, and `losses` count
//!   the ones that are missing.
//! - `shedding` collects the counts of the calls that were left out of a flood.
//! - `memory` reads the kernel's memory, by running programs.
//! - `object` owns the loaded programs and maps.
//! - `attachment` puts a program on a kernel function, through fentry or a kprobe.
//! - `arch`, `offsets` and `functions` know what differs between kernels.
//! - `error` says why a probe is not running, and what would help.

mod arch;
mod attach;
mod attachment;
mod decode;
mod error;
mod functions;
mod inbox;
mod losses;
mod memory;
mod object;
mod offsets;
mod ring;
mod shedding;

use std::{
    net::SocketAddr,
    os::fd::{AsFd, BorrowedFd},
    sync::Arc,
};

pub use attach::{hooks::AttachedHooks, readers::CountingReaders};
pub use attachment::Mechanism;
use aya::maps::{MapData, RingBuf};
pub use decode::{
    MountState, Record, Returned,
    bases::Base,
    calls::{CallInFlight, Reconfigured, TracedCall, named_phases},
    children::{HelperExit, Wait},
    nfs::{NfsServer, Waiter},
};
pub use error::ProbeError;
pub use functions::Functions;
pub use losses::Losses;
pub use memory::KernelMemory;
use mountscope_abi::{Family, InFlight, Latency, LatencyKey, Reader, Rpc, Server, ServerState};
pub use object::ProbeOptions;
pub use offsets::kernel_btf;
pub use shedding::ShedCalls;

use self::{
    attach::{nfs::NfsTracepoints, readers::ReaderProbe},
    attachment::Attachment,
    decode::tasks::{Processes, Tasks},
    inbox::Inbox,
    object::Object,
    ring::Ring,
    shedding::Shedding,
};
use crate::{
    event::{CallId, Process},
    sys::{btf::Btf, clock::Now},
};

pub struct Probes {
    object: Object,
    ring: Ring,
    /// A second, small ring, in which the programs that the agent runs itself leave their answers.
    replies: RingBuf<MapData>,
    inbox: Inbox,
    shedding: Shedding,
    /// The probes on the functions of calls. Each time that the kernel skips one, a call is lost.
    on_calls: Vec<Attachment>,
    /// The other probes on functions.
    others: Vec<Attachment>,
    nfs: NfsTracepoints,
    readers: ReaderProbe,
}

/// Loading and attaching. The functions in `attach` say more about each feature.
impl Probes {
    /// Creates the maps, and runs one program to prove that this is allowed. Attaches nothing.
    pub fn load(options: ProbeOptions, btf: &Btf<'_>) -> Result<Self, ProbeError> {
        let mut object = Object::load(options, btf)?;
        let (cgroups, counters) =
            (object.take_map("CGROUP_PATHS")?, object.shared_array("COUNTERS")?);
        let mut probes = Self {
            ring: Ring::open(&mut object, options.ring_bytes as usize)?,
            replies: object.take_map("REPLIES")?,
            inbox: Inbox::new(Tasks::new(cgroups), counters),
            shedding: Shedding::new(object.shared_array("COUNTERS")?),
            on_calls: Vec::new(),
            others: Vec::new(),
            nfs: NfsTracepoints::default(),
            readers: ReaderProbe::default(),
            object,
        };
        probes.object.run("greet", &[])?;
        probes.object.flush_log();
        Ok(probes)
    }

    pub fn kernel_memory(&mut self) -> Result<KernelMemory, ProbeError> {
        KernelMemory::load(&mut self.object)
    }

    pub fn attach_tracepoint_calls(&mut self, describe: bool) -> Result<(), ProbeError> {
        attach::calls::by_tracepoints(&mut self.object, describe)
    }

    pub fn attach_function_calls(
        &mut self,
        functions: &Functions,
        describe: bool,
    ) -> Result<(), ProbeError> {
        self.on_calls = attach::calls::by_functions(&mut self.object, functions, describe)?;
        self.inbox.losses.ignore_skipped_calls(attachment::misses(&self.on_calls));
        Ok(())
    }

    pub fn attach_phases(&mut self, functions: &Functions) -> Result<(), ProbeError> {
        self.others.extend(attach::calls::phases(&mut self.object, functions)?);
        Ok(())
    }

    /// Fails unless the probes can find and describe a mount by the id in a fanotify event.
    pub fn can_describe_by_id(&self) -> Result<(), ProbeError> {
        self.object.require(Family::Mounts)?;
        self.object.require(Family::Sightings)
    }

    /// Attaches the probe that reports each mount at the moment when fanotify is told of it. Such a
    /// report is called a sighting. Without it, a short-lived mount is gone before we can ask.
    pub fn attach_sightings(&mut self, functions: &Functions) -> Result<(), ProbeError> {
        functions.require("fsnotify_mnt", 3)?;
        self.others.extend(self.object.attach_to_function(
            "sighting",
            "fsnotify_mnt",
            functions,
        )?);
        Ok(())
    }

    /// Attaches the probe that says which superblock a remount has changed, wherever that was made.
    pub fn attach_remounts(&mut self, functions: &Functions) -> Result<(), ProbeError> {
        let name = "reconfigure_super";
        functions.require(name, 1)?;
        self.others.extend(self.object.attach_to_function(name, name, functions)?);
        Ok(())
    }

    /// Gets sightings from a tracepoint instead, which only the newest kernels have.
    pub fn attach_tracepoint_sightings(&mut self) -> Result<(), ProbeError> {
        self.object.attach_raw("fsnotify", "fsnotify")
    }

    pub fn attach_hooks(
        &mut self,
        functions: &Functions,
        left_out: Option<&str>,
    ) -> Result<AttachedHooks, ProbeError> {
        attach::hooks::all(&mut self.object, functions, left_out)
    }

    pub fn attach_children(&mut self, functions: Option<&Functions>) -> Result<(), ProbeError> {
        self.others.extend(attach::children::helpers(&mut self.object, functions)?);
        Ok(())
    }

    pub fn follow_descendants(&mut self) -> Result<(), ProbeError> {
        attach::children::descendants(&mut self.object)
    }

    pub fn can_trace_nfs(&self) -> Result<(), ProbeError> {
        attach::nfs::check_possible(&self.object)
    }

    /// Attaches the NFS probes, or gives `false` if the module sunrpc is not loaded yet.
    pub fn attach_nfs(&mut self) -> Result<bool, ProbeError> {
        self.nfs.attach(&mut self.object)
    }

    /// Times reads of mountinfo and copies of namespaces, until the returned guard is dropped.
    pub fn count_readers(&mut self) -> Result<CountingReaders, ProbeError> {
        self.readers.attach(&mut self.object)
    }
}

/// Reading the records that the probes send.
impl Probes {
    /// The descriptor to poll for records. It wakes its poller only as [`Self::wake_at`] has asked.
    pub fn ring(&self) -> BorrowedFd<'_> {
        self.ring.as_fd()
    }

    /// The size of the ring.
    pub fn ring_bytes(&self) -> usize {
        self.ring.capacity()
    }

    /// Asks for one wake-up, from the first probe that sends a record while `bytes` or more are
    /// already waiting in the ring. With zero, that is the very next record.
    pub fn wake_at(&mut self, bytes: usize) {
        self.ring.wake_at(bytes);
    }

    /// Asks for one wake-up at the next urgent record, however few bytes are waiting, or withdraws that.
    pub fn wake_if_urgent(&mut self, is_wanted: bool) {
        self.ring.wake_if_urgent(is_wanted);
    }

    /// How many records have told of a change about which the kernel must be asked while it lasts.
    pub fn urgent_records(&self) -> u64 {
        self.ring.urgent_records()
    }

    /// The position in the ring after every record that a probe has begun to write.
    pub fn written(&self) -> usize {
        self.ring.written()
    }

    /// The position in the ring after every record that the agent has taken.
    pub fn read(&self) -> usize {
        self.ring.read()
    }

    /// Whether every record before `position`, which came from [`Self::written`], has been taken.
    pub fn has_read(&self, position: usize) -> bool {
        self.ring.has_read(position)
    }

    /// Takes the records that were begun before this call, in order. It stops early at one that a
    /// probe on another CPU is still writing, and [`Self::has_read`] tells whether it did.
    pub fn take_records(&mut self, now: Now) -> Vec<Record> {
        self.object.flush_log();
        self.ring.drain(|bytes| self.inbox.receive(bytes, now));
        self.inbox.take_records()
    }

    /// Returns records that were taken and not dealt with. They come first in the next batch.
    pub fn put_back(&mut self, records: Vec<Record>) {
        self.inbox.put_back(records);
    }

    /// All that was lost since the probes were loaded.
    pub fn losses(&self) -> Losses {
        self.inbox.losses.total()
    }

    /// What was lost since this method was last called.
    pub fn take_losses(&mut self) -> Losses {
        self.inbox.losses.check_skipped_calls(|| attachment::misses(&self.on_calls));
        self.inbox.losses.take_new()
    }
}

/// Reading the maps in which the probes keep their state.
impl Probes {
    /// The calls that were left out of floods since this method was last called.
    pub fn take_shed(&mut self) -> Vec<ShedCalls> {
        self.shedding.take_new(&mut self.object, &mut self.inbox.tasks)
    }

    pub fn calls_in_flight(&mut self) -> Vec<CallInFlight> {
        let entries = self.object.entries::<u32, InFlight>("IN_FLIGHT").into_iter();
        let tasks = &mut self.inbox.tasks;
        entries
            .filter_map(|(thread, call)| decode::calls::decode_in_flight(thread, &call, tasks))
            .collect()
    }

    pub fn is_in_flight(&self, call: CallId) -> bool {
        let found = self.object.get::<u32, InFlight>("IN_FLIGHT", call.thread);
        found.is_some_and(|found| found.started == call.started)
    }

    /// When a mount namespace was created, on the monotonic clock.
    pub fn birth_of(&self, mnt_ns: u32) -> Option<u64> {
        self.object.get("BIRTHS", mnt_ns)
    }

    pub fn nfs_servers(&self) -> Vec<(NfsServer, ServerState)> {
        let entries = self.object.entries::<Server, ServerState>("SERVERS").into_iter();
        entries.map(|(server, state)| (server.into(), state)).collect()
    }

    /// Who waits for each RPC to `server` that is in flight.
    pub fn nfs_waiters(&mut self, server: NfsServer) -> Vec<Waiter> {
        let rpcs = self.object.entries::<u64, Rpc>("RPCS").into_iter();
        rpcs.filter(|(_, rpc)| NfsServer::from(rpc.server) == server)
            .map(|(_, rpc)| decode::nfs::decode_waiter(&rpc, &mut self.inbox.tasks))
            .collect()
    }

    /// The latency of RPCs for each server and procedure, since the NFS probes were attached.
    pub fn nfs_latencies(&self) -> Vec<(SocketAddr, String, Latency)> {
        let entries = self.object.entries::<LatencyKey, Latency>("LATENCIES").into_iter();
        entries
            .map(|(key, latency)| {
                (NfsServer::from(key.server).address, decode::nfs::procedure(&key), latency)
            })
            .collect()
    }

    /// Each process that has read /proc/mounts or mountinfo or has copied a namespace. Its sums
    /// add up every period in which [`Self::count_readers`] was in force.
    pub fn readers(&mut self) -> Vec<(Arc<Process>, Reader)> {
        let entries = self.object.entries::<u32, Reader>("READERS").into_iter();
        entries.map(|(_, reader)| (self.inbox.tasks.process(&reader.task), reader)).collect()
    }
}

/// Running a program once, to tell the probes something or to ask them.
impl Probes {
    /// Ends the call of a thread that was waiting for a teardown, if the thread has since run in
    /// user space or been stopped. The tracepoints would notice only at its next syscall.
    pub fn finish_if_computing(&mut self, thread: u32) -> Result<(), ProbeError> {
        self.object.run("finish_if_computing", &[thread.into()])
    }

    /// Makes the hooks follow the calling thread's mount namespace. While `on`, they also send a
    /// record for each mount that this thread reads from mountinfo.
    pub fn set_snapshot(&mut self, on: bool) -> Result<(), ProbeError> {
        self.object.run("set_snapshot", &[on.into()])
    }

    /// Makes the hooks forget the namespace that they follow. Call it before that namespace is
    /// destroyed, since they know it only by its address.
    pub fn stop_following(&mut self) -> Result<(), ProbeError> {
        self.object.run("stop_following", &[])
    }

    /// Whether the kernel's count of the namespace's mounts differs from what the hooks reported.
    pub fn is_miscounted(&mut self) -> Result<bool, ProbeError> {
        self.object.run("is_miscounted", &[])?;
        Ok(self.replies.next().is_some())
    }

    /// The unique ids of the mounts in the calling thread's namespace, in order. The probe takes no lock, so
    /// there is an answer only if it finds as many as the kernel has counted.
    pub fn mount_ids(&mut self) -> Option<Vec<u64>> {
        let mut ids: Vec<u64> = Vec::new();
        loop {
            self.object.run("next_mount_id", &[ids.last().copied().unwrap_or(0)]).ok()?;
            let [id, count]: [u64; 2] =
                bytemuck::try_pod_read_unaligned(&self.replies.next()?).ok()?;
            if id == 0 || ids.len() as u64 >= count {
                return (id == 0 && ids.len() as u64 == count).then_some(ids);
            }
            ids.push(id);
        }
    }

    /// The present state of the mount with this unique id, in the calling thread's namespace. The probe
    /// takes no lock, so it may miss a mount while others come and go.
    pub fn describe_by_id(
        &mut self,
        id: u64,
        now: Now,
    ) -> Result<Option<Box<MountState>>, ProbeError> {
        self.ask_about_mount("describe_by_id", id, now)
    }

    /// The present state of the mount at `address`, if that is a mount in the home namespace.
    pub fn poll_mount(
        &mut self,
        address: u64,
        now: Now,
    ) -> Result<Option<Box<MountState>>, ProbeError> {
        self.ask_about_mount("poll_mount", address, now)
    }

    /// Runs a program that replies with the record of one mount, if it finds that mount.
    fn ask_about_mount(
        &mut self,
        program: &'static str,
        argument: u64,
        now: Now,
    ) -> Result<Option<Box<MountState>>, ProbeError> {
        self.object.run(program, &[argument])?;
        Ok(self.replies.next().and_then(|bytes| self.inbox.receive_mount_reply(&bytes, now)))
    }
}
