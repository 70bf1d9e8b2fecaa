//! The eBPF object, `ebpf/probes.o`, once it is in the kernel: its programs and its maps.
//!
//! Loading the object creates the maps. A program is loaded only when it is first used, so one
//! that this kernel refuses costs only its own feature.

use std::os::fd::{AsFd, OwnedFd};

use aya::{
    Ebpf, EbpfLoader, VerifierLogLevel,
    maps::{Array, HashMap, Map, MapData, MapError, ProgramArray},
    programs::{
        FExit, Iter, Program, RawTracePoint, RawTracePointRunOptions, TestRun,
        raw_trace_point::RawTracePointLink,
    },
};
use aya_log::EbpfLogger;
use bytemuck::{Pod, Zeroable};
use mountscope_abi::{Family, Offsets, Settings};
use mountscope_sys::{
    bpf::{self, Plain},
    btf::Btf,
    mapped_memory::Words,
};

use super::{
    arch::Architecture,
    attachment::{Attacher, Attachment},
    change_calls,
    error::ProbeError,
    functions::Functions,
    offsets,
    tasks::Tasks,
};

/// Where a walk over a hash map gives up. It is four times the size of the largest that is walked.
const MAX_ENTRIES: usize = 32_768;
/// How many descendants of the agent can be marked at once.
const MAX_DESCENDANTS: u32 = 65_536;
/// How many directories the `hooks` source can watch for renames. The rename of any other directory
/// above a mount is found only when the source next checks every mount against the kernel.
const WATCHED_DENTRIES: u32 = 65_536;
static OBJECT: &[u8] = aya::include_bytes_aligned!("../../../../../../ebpf/probes.o");

/// What the probes must be told before they are loaded. None of it can change afterwards.
#[derive(Clone, Copy)]
pub struct ProbeOptions {
    /// The inode of the home namespace, which is the mount namespace whose table is kept.
    pub home_ns: u32,
    /// Whether calls and helpers in other mount namespaces are unwanted.
    pub home_only: bool,
    /// The inode of the pid namespace whose pids the probes report.
    pub pid_ns: u32,
    pub ring_bytes: u32,
    /// Whether the `hooks` source may be used.
    pub for_hooks: bool,
    /// Whether walks and freezes may be wanted.
    pub for_steps: bool,
    /// Whether the probes may be asked to mark the agent's descendants.
    pub follow_descendants: bool,
    /// How many calls of one function a return probe can follow at once.
    pub return_instances: u32,
}

pub struct Object {
    ebpf: Ebpf,
    offsets: Offsets,
    logger: EbpfLogger<&'static dyn log::Log>,
    attacher: Attacher,
}

impl Object {
    /// Creates the maps, and gives the programs their settings. Attaches nothing.
    pub fn load(options: ProbeOptions, btf: &Btf<'_>) -> Result<Self, ProbeError> {
        let mut settings = Settings {
            home_ns: options.home_ns,
            home_only: options.home_only.into(),
            watch_dentries: options.for_hooks.into(),
            mark_descendants: options.follow_descendants.into(),
            offsets: offsets::resolve(btf),
            pid_ns: options.pid_ns,
            ..Settings::zeroed()
        };
        Architecture::current()?.configure(&mut settings);
        if options.for_steps {
            settings.change_calls = change_calls::codes();
        }
        offsets::require(&settings.offsets, Family::Calls)?;
        let mut ebpf = EbpfLoader::new()
            .btf(None)
            // This still gives the reason for a refusal. Logging each instruction can take minutes.
            .verifier_log_level(VerifierLogLevel::STATS)
            .override_global("SETTINGS", bytemuck::bytes_of(&settings), true)
            .map_max_entries("EVENTS", options.ring_bytes)
            .map_max_entries("WATCHED", if options.for_hooks { WATCHED_DENTRIES } else { 1 })
            .map_max_entries(
                "DESCENDANTS",
                if options.follow_descendants { MAX_DESCENDANTS } else { 1 },
            )
            .load(OBJECT)
            .map_err(ProbeError::of_object)?;
        let logger = EbpfLogger::init(&mut ebpf).map_err(|_| ProbeError::NotInObject("log"))?;
        Ok(Self {
            ebpf,
            offsets: settings.offsets,
            logger,
            attacher: Attacher::new(options.return_instances),
        })
    }

    /// The offsets that the programs were given at load.
    pub fn offsets(&self) -> &Offsets {
        &self.offsets
    }

    /// Fails if this kernel lacks a field that the probes of `family` read.
    pub fn require(&self, family: Family) -> Result<(), ProbeError> {
        offsets::require(&self.offsets, family)
    }

    /// Passes whatever the programs have logged on to the agent's own log.
    pub fn flush_log(&mut self) {
        self.logger.flush();
    }

    /// Attaches a program to a raw tracepoint for as long as the object lives.
    pub fn attach_raw(&mut self, name: &'static str, tracepoint: &str) -> Result<(), ProbeError> {
        self.raw_program(name)?.attach(tracepoint).map(drop).map_err(ProbeError::on(tracepoint))
    }

    /// Attaches a program to a raw tracepoint until the returned link is dropped.
    pub fn link_raw(
        &mut self,
        name: &'static str,
        tracepoint: &str,
    ) -> Result<RawTracePointLink, ProbeError> {
        let program = self.raw_program(name)?;
        let link = program.attach(tracepoint).and_then(|link| program.take_link(link));
        link.map_err(ProbeError::on(tracepoint))
    }

    /// Runs a program once, on the calling thread, and returns when it has finished.
    pub fn run(&mut self, name: &'static str, arguments: &[u64]) -> Result<(), ProbeError> {
        let mut options = RawTracePointRunOptions::new();
        options.args[..arguments.len()].copy_from_slice(arguments);
        self.raw_program(name)?.test_run(options).map(drop).map_err(ProbeError::on(name))
    }

    /// Loads a raw tracepoint program, and hands over its descriptor, which outlives the object.
    pub fn program(&mut self, name: &'static str) -> Result<OwnedFd, ProbeError> {
        let program = self.raw_program(name)?;
        let descriptor =
            program.fd().and_then(|descriptor| Ok(descriptor.as_fd().try_clone_to_owned()?));
        let _ = program.unload();
        descriptor.map_err(ProbeError::on(name))
    }

    /// Loads a program that iterates `over` the tasks or their files, and gives the link from which it is run.
    pub fn iterator(
        &mut self,
        name: &'static str,
        over: &str,
        functions: &Functions,
    ) -> Result<OwnedFd, ProbeError> {
        let program: &mut Iter = self.find(name)?;
        program.load(over, functions.ids()).map_err(ProbeError::on(name))?;
        let descriptor = program.fd().map_err(ProbeError::on(name))?;
        bpf::link_iterator(descriptor.as_fd()).map_err(|errno| ProbeError::Iterate(errno.into()))
    }

    fn find<'a, T>(&'a mut self, name: &'static str) -> Result<T, ProbeError>
    where
        T: TryFrom<&'a mut Program>,
    {
        let program = self.ebpf.program_mut(name).and_then(|program| program.try_into().ok());
        program.ok_or(ProbeError::NotInObject(name))
    }

    /// Finds a raw tracepoint program, and loads it if this is its first use.
    fn raw_program(&mut self, name: &'static str) -> Result<&mut RawTracePoint, ProbeError> {
        let program: &mut RawTracePoint = self.find(name)?;
        if program.fd().is_err() {
            program.load().map_err(ProbeError::on(name))?;
        }
        Ok(program)
    }

    /// Attaches a probe to a kernel function, by the mechanism that `functions` names.
    pub fn attach_to_function(
        &mut self,
        name: &'static str,
        function: &str,
        functions: &Functions,
    ) -> Result<Vec<Attachment>, ProbeError> {
        self.attacher.attach(&mut self.ebpf, name, function, functions)
    }

    /// Makes an fexit program the one in the program array `map`. It can then be called by those that are on
    /// functions with the same prototype as `function`.
    pub fn set_tail_call(
        &mut self,
        map: &'static str,
        name: &'static str,
        function: &str,
        functions: &Functions,
    ) -> Result<(), ProbeError> {
        let program: &mut FExit = self.find(name)?;
        program.load(function, functions.ids()).map_err(ProbeError::on(name))?;
        let descriptor = program.fd().and_then(|descriptor| Ok(descriptor.try_clone()?));
        let descriptor = descriptor.map_err(ProbeError::on(name))?;
        let _ = program.unload();
        let map = self.ebpf.map_mut(map).ok_or(ProbeError::NotInObject(map))?;
        Ok(ProgramArray::try_from(map)?.set(0, &descriptor, 0)?)
    }

    /// A program that uses one of these cannot be loaded afterwards.
    pub fn close_maps(&mut self, names: &[&str]) {
        names.iter().for_each(|name| drop(self.ebpf.take_map(name)));
    }

    /// Hands a map over to the caller. It cannot be found by its name afterwards.
    pub fn take_map<T: TryFrom<Map, Error = MapError>>(
        &mut self,
        name: &'static str,
    ) -> Result<T, ProbeError> {
        Ok(self.ebpf.take_map(name).ok_or(ProbeError::NotInObject(name))?.try_into()?)
    }

    /// A reader of the tasks that the probes describe. Each goes on working after the object has been dropped.
    pub fn tasks(&self) -> Result<Tasks, ProbeError> {
        const NAME: &str = "CGROUP_PATHS";
        let Some(Map::LruHashMap(paths)) = self.ebpf.map(NAME) else {
            return Err(ProbeError::NotInObject(NAME));
        };
        let descriptor = paths.fd().as_fd().try_clone_to_owned().map_err(MapError::from)?;
        Ok(Tasks::new(Map::LruHashMap(MapData::from_fd(descriptor)?).try_into()?))
    }

    /// Maps an array into memory, so that using it takes no syscall.
    pub fn shared_array(&self, name: &'static str) -> Result<Words, ProbeError> {
        let Some(Map::Array(array)) = self.ebpf.map(name) else {
            return Err(ProbeError::NotInObject(name));
        };
        Words::of(array.fd().as_fd()).map_err(ProbeError::Shared)
    }

    /// Gives the programs the offsets in a module, which may have been loaded after they were.
    pub fn set_late_offsets(&mut self, offsets: Offsets) -> Result<(), ProbeError> {
        let map =
            self.ebpf.map_mut("LATE_OFFSETS").ok_or(ProbeError::NotInObject("LATE_OFFSETS"))?;
        Ok(Array::<_, Offsets>::try_from(map)?.set(0, offsets, 0)?)
    }

    /// The value of one key in a hash map.
    pub fn get<K: Pod, V: Pod>(&self, name: &str, key: K) -> Option<V> {
        self.hash_map(name)?.get(&Plain(key), 0).ok().map(|Plain(value)| value)
    }

    /// The entries of a hash map. The probes go on changing it meanwhile, so this is no snapshot.
    pub fn entries<K: Pod, V: Pod>(&self, name: &str) -> Vec<(K, V)> {
        let Some(map) = self.hash_map::<K, V>(name) else { return Vec::new() };
        // If a probe removes the key that the walk has reached, the kernel starts the walk over.
        // So a key can come more than once, and the walk needs a limit.
        let mut seen = foldhash::HashSet::default();
        let entries = map
            .iter()
            .take(MAX_ENTRIES)
            .filter_map(Result::ok)
            .map(|(Plain(key), Plain(value))| (key, value));
        entries.filter(|(key, _)| seen.insert(bytemuck::bytes_of(key).to_vec())).collect()
    }

    /// Removes a key from a hash map, if it is there.
    pub fn remove<K: Pod, V: Pod>(&mut self, name: &str, key: K) {
        if let Some(Ok(mut map)) =
            self.ebpf.map_mut(name).map(HashMap::<_, Plain<K>, Plain<V>>::try_from)
        {
            let _ = map.remove(&Plain(key));
        }
    }

    fn hash_map<K: Pod, V: Pod>(
        &self,
        name: &str,
    ) -> Option<HashMap<&MapData, Plain<K>, Plain<V>>> {
        self.ebpf.map(name)?.try_into().ok()
    }
}
