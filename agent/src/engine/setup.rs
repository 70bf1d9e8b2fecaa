//! Builds an engine from the parts that `assembly` finds to work on this kernel.

use std::sync::Arc;

use tokio::sync::Notify;

use super::{
    Checks, Descendants, Engine, Options, Pace, ProbeFamily, Scope,
    assembly::{Assembly, Off, SetupError},
};
use crate::{
    answers::{Position, Status},
    detect::{Diagnosis, Observation, Settings},
    event::TableSource,
    features::Features,
    keeper::Keeper,
    kernel::Kernel,
    probes::{self, Functions, ProbeError, ProbeOptions, Probes},
    publisher::Publisher,
    sinks::Hub,
    sources::{Fanotify, Mountinfo, Rescan, Source},
    sys::{btf::Btf, clock::Now, procfs::Procfs},
    table::Table,
    tracer::{Coverage, Tracer},
    vitals::Vitals,
    workload::Workloads,
};

pub(super) fn assemble(
    options: &Options,
    procfs: Procfs,
    hub: Hub,
    loading: impl FnOnce(Status),
) -> Result<Engine, SetupError> {
    let (mountinfo, wake) = (Mountinfo::new(procfs.clone()), Arc::new(Notify::new()));
    let home_ns = procfs.namespace("self", "mnt")?;
    let fanotify = options.may_use(TableSource::Fanotify).then(|| Fanotify::new(&procfs));
    let probe_options = ProbeOptions {
        home_ns,
        home_only: options.scope == Scope::Namespace,
        pid_ns: procfs.namespace("self", "pid")?,
        ring_bytes: options.ring_bytes,
        return_instances: options.return_instances,
        follow_descendants: options.descendants != Descendants::Ignore,
        for_hooks: options.may_use(TableSource::Hooks) && !matches!(fanotify, Some(Ok(_))),
    };
    let (probes, kernel) =
        match options.allow(ProbeFamily::All).and_then(|()| Ok(load(probe_options)?)) {
            Ok((_, _, kernel)) if !options.traces => (Err(Off::by_request()), kernel),
            Ok((probes, functions, kernel)) => (Ok((probes, functions)), kernel),
            Err(off) => (Err(off.clone()), Err(off)),
        };
    let mut assembly = Assembly { options, probes, features: Features::default(), describe: false };
    let kernel = assembly.features.record("health", kernel);

    // A source is prepared first, because it decides which probes go on calls. It loads its table
    // only once those are attached, so that no change can fall in between.
    let mut source = None;
    if let Some(fanotify) = fanotify {
        let prepared = assembly.prepare_fanotify(fanotify);
        source = assembly.accept(TableSource::Fanotify, prepared)?;
    }
    if probe_options.for_hooks {
        let prepared = assembly.prepare_hooks(&mountinfo);
        source = assembly.accept(TableSource::Hooks, prepared)?;
    }
    let call_source = assembly.attach_calls()?;
    let follows_descendants = assembly.follow_descendants()?;
    let mut nfs = assembly.attach_others(call_source);

    loading(Status {
        version: env!("CARGO_PKG_VERSION").to_owned(),
        node: hub.origin.node.clone(),
        instance: hub.origin.instance.clone(),
        pid: std::process::id(),
        mnt_ns: home_ns,
        table_source: source.as_ref().map_or(TableSource::Rescan, Source::kind),
        call_source,
        mounts: 0,
        mountinfo_reads: 0,
        lost: 0,
        alerts: Vec::new(),
        in_flight: Vec::new(),
        features: assembly.features.list.clone(),
        unchecked: Vec::new(),
        history: None,
        loading: true,
        position: Position { seq: 0, stale: true },
    });
    let mut table = Table::default();
    if let Some(prepared) = source.take() {
        let (kind, loaded) = (prepared.kind(), assembly.load(prepared, &mut table));
        source = assembly.accept(kind, loaded)?;
    }
    let source = match source {
        Some(source) => source,
        None => {
            let mut rescan = Rescan::new(mountinfo.clone(), wake.clone())?;
            rescan.resync(&mut table)?;
            Source::Rescan(rescan.into())
        }
    };
    // The mounts that are there at the start are not reported as changes.
    while table.take_change().is_some() {}

    let Assembly { probes, mut features, .. } = assembly;
    let mut probes = features.record("calls", probes).map(|(probes, _)| probes);
    if let Some(probes) = &mut probes {
        nfs.attach_if_possible(probes, &mut features);
    }
    let (home_only, stuck_after) = (probe_options.home_only, options.stuck_after.as_nanos() as u64);
    let coverage = Coverage { call_source, home_ns, home_only, follows_descendants };
    let workloads = Workloads::start(options.pod_logs.clone());
    let mut diagnosis = Diagnosis::new(Settings { stuck_after, home_ns, home_only, mount_max: 0 });
    let now = Now::read();
    for mount in table.uids().filter_map(|uid| table.get(uid)) {
        diagnosis.observe_early(&Observation::Mounted(mount, None), &table, now);
    }
    Ok(Engine {
        tracer: Tracer::new(probes, coverage, nfs),
        keeper: Keeper::new(table, source, mountinfo, wake.clone()),
        diagnosis,
        publisher: Publisher::new(hub, workloads, home_ns, options.slow)?,
        features,
        procfs,
        vitals: Vitals::new(kernel.clone(), stuck_after),
        kernel,
        unchecked: Vec::new(),
        checks: Checks::new(options.stuck_after),
        pace: Pace::new(wake),
    })
}

fn load(options: ProbeOptions) -> Result<(Probes, Functions, Result<Kernel, Off>), ProbeError> {
    let data = probes::kernel_btf()?;
    let btf = Btf::parse(&data, None)?;
    let mut probes = Probes::load(options, &btf)?;
    let kernel = probes.kernel_memory().and_then(|memory| Kernel::new(memory, &btf));
    Ok((probes, Functions::new(&data, &btf)?, kernel.map_err(Off::from)))
}
