//! Loads the eBPF programs, attaches them, and reads what they report.

mod arch;
mod calls;
mod children;
mod error;
mod flags;
mod functions;
mod hooks;
mod nfs;
mod programs;
mod readers;
mod records;
mod tasks;

use std::{
    fs,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::Weak,
    time::{Duration, Instant},
};

use aya::{
    Ebpf, EbpfLoader,
    maps::{HashMap, Map, MapData, MapError, RingBuf},
    programs::raw_trace_point::RawTracePointLink,
};
use aya_log::EbpfLogger;
use bytemuck::Zeroable;
pub use calls::{CallInFlight, Reconfigured, TracedCall, named_phases};
pub use children::{HelperExit, Wait};
pub use error::ProbeError;
pub use functions::Functions;
pub use hooks::AttachedHooks;
use mountscope_abi::{ABSENT, Counter, Family, Field, InFlight, Offsets, Settings};
pub use nfs::{NfsServer, Waiter};
pub use readers::CountingReaders;
pub use records::{MountState, Record, Returned};

use self::{arch::Architecture, functions::Attachment, tasks::Tasks};
use crate::sys::{
    bpf::Plain,
    btf::Btf,
    clock::Now,
    shared::{Position, Words},
};

const BTF_DIRECTORY: &str = "/sys/kernel/btf";
/// Four times the largest map that is walked.
const MOST_ENTRIES: usize = 32_768;
const FOLLOWED_PROCESSES: u32 = 65_536;
const KERNEL_BTF: &str = "/sys/kernel/btf/vmlinux";
/// Beyond these, the rename of a directory above a mount is found only by healing.
const WATCHED_DENTRIES: u32 = 65_536;
const SKIP_CHECK_PERIOD: Duration = Duration::from_secs(2);
static OBJECT: &[u8] = aya::include_bytes_aligned!("../../../ebpf/probes.o");

#[derive(Clone, Copy)]
pub struct ProbeOptions {
    pub home_ns: u32,
    pub home_only: bool,
    pub pid_ns: u32,
    pub ring_bytes: u32,
    /// Whether the `hooks` source may be used.
    pub for_hooks: bool,
    pub follow_descendants: bool,
}

#[derive(Clone, Copy, Default, Eq, PartialEq)]
pub struct Losses {
    pub calls: u64,
    pub changes: u64,
    pub others: u64,
}

pub struct Probes {
    ebpf: Ebpf,
    settings: Settings,
    ring: RingBuf<MapData>,
    written: Position,
    read: Position,
    logger: EbpfLogger<&'static dyn log::Log>,
    counters: Words,
    tasks: Tasks,
    reported: Losses,
    ring_bytes: usize,
    replies: RingBuf<MapData>,
    /// Records that were taken from the ring but not dealt with.
    held_back: Vec<Record>,
    on_calls: Vec<Attachment>,
    others: Vec<Attachment>,
    counting_readers: Weak<RawTracePointLink>,
    /// Held open, so that looking for a module walks no path.
    btf_directory: OwnedFd,
    nfs_attached: usize,
    /// How often the kernel skipped a call's probe, and when that was asked.
    skipped: (u64, Instant),
}

impl Probes {
    /// Creates the maps and proves that programs can run. Attaches nothing.
    pub fn load(options: ProbeOptions) -> Result<(Self, Functions), ProbeError> {
        let data = fs::read(KERNEL_BTF).map_err(ProbeError::NoBtf)?;
        let btf = Btf::parse(&data, None)?;
        let settings = settings(options, &btf)?;
        require(&settings.offsets, Family::Calls)?;
        let mut ebpf = EbpfLoader::new()
            .btf(None)
            .override_global("SETTINGS", bytemuck::bytes_of(&settings), true)
            .map_max_entries("EVENTS", options.ring_bytes)
            .map_max_entries("WATCHED", if options.for_hooks { WATCHED_DENTRIES } else { 1 })
            .map_max_entries(
                "FOLLOWED",
                if options.follow_descendants { FOLLOWED_PROCESSES } else { 1 },
            )
            .load(OBJECT)
            .map_err(|error| ProbeError::Object(error.into()))?;
        let ring: RingBuf<MapData> = take_map(&mut ebpf, "EVENTS")?;
        let Some(Map::Array(counters)) = ebpf.map("COUNTERS") else {
            return Err(ProbeError::NotInObject("COUNTERS"));
        };
        let counters = Words::of(counters.fd().as_fd()).map_err(ProbeError::Shared)?;
        let mut probes = Self {
            written: Position::of_producer(ring.as_fd()).map_err(ProbeError::Shared)?,
            read: Position::of_consumer(ring.as_fd()).map_err(ProbeError::Shared)?,
            logger: EbpfLogger::init(&mut ebpf).map_err(|_| ProbeError::NotInObject("log"))?,
            counters,
            tasks: Tasks::new(take_map(&mut ebpf, "CGROUP_PATHS")?),
            reported: Losses::default(),
            ring_bytes: options.ring_bytes as usize,
            replies: take_map(&mut ebpf, "REPLIES")?,
            held_back: Vec::new(),
            on_calls: Vec::new(),
            others: Vec::new(),
            counting_readers: Weak::new(),
            btf_directory: fs::File::open(BTF_DIRECTORY).map_err(ProbeError::NoBtf)?.into(),
            nfs_attached: 0,
            skipped: (0, Instant::now()),
            ring,
            settings,
            ebpf,
        };
        probes.run("greet", &[])?;
        probes.logger.flush();
        Ok((probes, Functions::new(&data, &btf)?))
    }

    /// Has the ring signal once, with the first record that finds `bytes` or more waiting.
    pub fn wake_at(&mut self, bytes: usize) {
        self.counters.set(Counter::WakeAt as usize, bytes as u64);
    }

    /// Signals as [`Self::wake_at`] says.
    pub fn ring(&self) -> BorrowedFd<'_> {
        self.ring.as_fd()
    }

    /// The position after every record begun so far.
    pub fn written(&self) -> usize {
        self.written.get()
    }

    pub fn read(&self) -> usize {
        self.read.get()
    }

    pub fn has_read(&self, position: usize) -> bool {
        self.read().wrapping_sub(position) as isize >= 0
    }

    /// The records begun so far, up to any that another CPU is still writing.
    pub fn take_records(&mut self, now: Now) -> Vec<Record> {
        self.logger.flush();
        let end = self.written();
        let mut records = std::mem::take(&mut self.held_back);
        while !self.has_read(end)
            && let Some(bytes) = self.ring.next()
        {
            match records::decode(&bytes, &mut self.tasks, now) {
                Some(record) => records.push(record),
                None => tracing::error!("a probe sent a malformed record of {} bytes", bytes.len()),
            }
        }
        records
    }

    /// These come first in the next batch.
    pub fn put_back(&mut self, records: Vec<Record>) {
        self.held_back = records;
    }

    pub fn ring_bytes(&self) -> usize {
        self.ring_bytes
    }

    /// Since the start.
    pub fn losses(&self) -> Losses {
        let read = |counter: Counter| self.counters.get(counter as usize);
        Losses {
            calls: read(Counter::LostCalls) + self.skipped.0,
            changes: read(Counter::LostChanges),
            others: read(Counter::LostOthers),
        }
    }

    /// What the probes could not report since the last call.
    pub fn take_losses(&mut self) -> Losses {
        if self.skipped.1.elapsed() >= SKIP_CHECK_PERIOD {
            self.skipped = (functions::misses(&self.on_calls), Instant::now());
        }
        let total = self.losses();
        let before = std::mem::replace(&mut self.reported, total);
        Losses {
            calls: total.calls.saturating_sub(before.calls),
            changes: total.changes - before.changes,
            others: total.others - before.others,
        }
    }

    pub fn calls_in_flight(&mut self) -> Vec<CallInFlight> {
        let entries = self.entries::<u32, InFlight>("IN_FLIGHT").into_iter();
        entries
            .filter_map(|(thread, call)| calls::decode_in_flight(thread, &call, &mut self.tasks))
            .collect()
    }

    /// What a hash map holds, while the probes go on changing it.
    fn entries<K: bytemuck::Pod, V: bytemuck::Pod>(&self, name: &str) -> Vec<(K, V)> {
        let Some(map) = self.hash_map::<K, V>(name) else { return Vec::new() };
        // The walk starts over whenever the key that it stands on is removed.
        let mut seen = foldhash::HashSet::default();
        let entries = map
            .iter()
            .take(MOST_ENTRIES)
            .filter_map(Result::ok)
            .map(|(Plain(key), Plain(value))| (key, value));
        entries.filter(|(key, _)| seen.insert(bytemuck::bytes_of(key).to_vec())).collect()
    }

    fn hash_map<K: bytemuck::Pod, V: bytemuck::Pod>(
        &self,
        name: &str,
    ) -> Option<HashMap<&MapData, Plain<K>, Plain<V>>> {
        self.ebpf.map(name)?.try_into().ok()
    }

    pub fn is_in_flight(&self, call: crate::event::CallId) -> bool {
        let found = self
            .hash_map::<u32, InFlight>("IN_FLIGHT")
            .and_then(|calls| calls.get(&Plain(call.thread), 0).ok());
        found.is_some_and(|Plain(found)| found.started == call.started)
    }
}

fn settings(options: ProbeOptions, btf: &Btf<'_>) -> Result<Settings, ProbeError> {
    let mut settings = Settings {
        home_ns: options.home_ns,
        home_only: options.home_only.into(),
        watch_dentries: options.for_hooks.into(),
        follow: options.follow_descendants.into(),
        offsets: resolve(btf),
        pid_ns: options.pid_ns,
        ..Settings::zeroed()
    };
    Architecture::current().ok_or(ProbeError::Architecture)?.configure(&mut settings);
    Ok(settings)
}

fn resolve(btf: &Btf<'_>) -> Offsets {
    std::array::from_fn(|index| btf.query(Field::ALL[index].2).unwrap_or(ABSENT))
}

fn require(offsets: &Offsets, family: Family) -> Result<(), ProbeError> {
    let missing = Field::ALL
        .iter()
        .find(|(field, of, _)| *of == family && offsets[*field as usize] == ABSENT);
    missing.map_or(Ok(()), |(_, _, query)| Err(ProbeError::Missing(query)))
}

fn take_map<T: TryFrom<Map, Error = MapError>>(
    ebpf: &mut Ebpf,
    name: &'static str,
) -> Result<T, ProbeError> {
    Ok(ebpf.take_map(name).ok_or(ProbeError::NotInObject(name))?.try_into()?)
}
