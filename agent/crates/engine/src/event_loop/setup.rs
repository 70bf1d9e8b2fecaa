//! Builds an engine from the parts that `assembly` finds to work on this kernel.

use std::sync::Arc;

use mountscope_bpf::{
    kernel::Kernel,
    probes::{self, Functions, ProbeError, ProbeOptions, Probes, calls::Describe},
};
use mountscope_model::{
    answers::{Position, Status},
    event::{CallSource, TableSource},
    features::Features,
    table::Table,
};
use mountscope_sys::{btf::Btf, clock::Now, procfs::Procfs};
use tokio::sync::Notify;

use super::{
    Checks, Descendants, Engine, Options, Pace, ProbeFamily, Scope, SymptomProbes, TableChanges,
    assembly::{Assembly, Off, SetupError, report},
};
use crate::{
    detect::{Detectors, Observation, Settings},
    publisher::Publisher,
    sinks::Hub,
    sources::{Fanotify, Mountinfo, Rescan, Source},
    table_keeper::Keeper,
    tracer::{Coverage, Tracer},
    workload::Names,
};

pub(super) fn assemble(
    options: &Options,
    procfs: Procfs,
    hub: Hub,
    loading: impl FnOnce(Status),
) -> Result<Engine, SetupError> {
    let mountinfo = Mountinfo::new(procfs.clone());
    let wake = Arc::new(Notify::new());
    let home_ns = procfs.namespace("self", "mnt")?;
    let fanotify = options.may_use(TableSource::Fanotify).then(|| Fanotify::new(&procfs));
    let probe_options = ProbeOptions {
        home_ns,
        home_only: options.scope == Scope::Namespace,
        pid_ns: procfs.namespace("self", "pid")?,
        ring_bytes: options.ring_bytes,
        return_instances: options.return_instances,
        follow_descendants: options.descendants != Descendants::Ignore,
        for_steps: options.traces && options.allow(ProbeFamily::Steps).is_ok(),
        for_hooks: options.may_use(TableSource::Hooks) && !matches!(fanotify, Some(Ok(_))),
    };
    let (mut probes, kernel) =
        match options.allow(ProbeFamily::All).and_then(|()| Ok(load(probe_options)?)) {
            Ok((probes, functions, kernel)) => (Ok((probes, functions)), kernel),
            Err(off) => (Err(off.clone()), Err(off)),
        };
    let features = Features::default();
    report(&features, "health", kernel.clone());
    let attach_symptoms = |probes: &mut _, call_source| {
        SymptomProbes::attach(options, probes, &kernel, call_source, &features)
    };
    let mut without_tracing = None;
    if !options.traces {
        probes.iter_mut().for_each(|(probes, _)| probes.give_up_tracing());
        without_tracing = Some(attach_symptoms(&mut probes, CallSource::None));
        probes = probes.and(Err(Off::by_request()));
    }
    let mut assembly =
        Assembly { options, probes, features: features.clone(), describe: Describe::Nothing };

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
    let optional_kinds = assembly.attach_optional_kinds(call_source);
    let symptom_probes =
        without_tracing.unwrap_or_else(|| attach_symptoms(&mut assembly.probes, call_source));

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
        findings: Vec::new(),
        alerts: Vec::new(),
        in_flight: Vec::new(),
        features: assembly.features.list(),
        unchecked: Vec::new(),
        history: None,
        loading: true,
        position: Position { seq: 0, stale: true },
    });
    let mut table = Table::default();
    if let Some(prepared) = source.take() {
        let kind = prepared.kind();
        let loaded = assembly.load(prepared, &mut table);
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

    let Assembly { probes, features, .. } = assembly;
    let probes = report(&features, "calls", probes).map(|(probes, _)| probes);
    let home_only = probe_options.home_only;
    let stuck_after = options.stuck_after;
    let coverage = Coverage { call_source, home_ns, home_only, follows_descendants };
    let mut tracer = Tracer::new(probes, coverage, optional_kinds);
    tracer.attach_late(&features);
    let names = Names::start(options.pod_logs.clone());
    let mut detectors = Detectors::new(Settings { stuck_after, home_ns, mount_max: 0 });
    let now = Now::read();
    for mount in table.uids().filter_map(|uid| table.get(uid)) {
        detectors.observe(&Observation::Mounted(mount, None), &table, now);
    }
    Ok(Engine {
        tracer,
        keeper: Keeper::new(table, source, mountinfo, wake.clone()),
        detectors,
        publisher: Publisher::new(hub, names, home_ns, options.slow)?,
        features,
        procfs,
        table_changes: TableChanges { has_overflowed: true, ..TableChanges::default() },
        alert_follower: None,
        kernel: kernel.ok(),
        symptom_probes,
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
