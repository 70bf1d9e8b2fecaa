//! Adds to each finding the threads that wait for its filesystem, and the programs that get errors from it.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::HashMap;
use mountscope_bpf::{
    kernel::{Activity, Basis},
    probes::errors::FailedCall,
};
use mountscope_engine::{
    Handle,
    findings::{Draft, Sufferers},
};
use mountscope_model::{
    answers::symptoms::{BlockedTask, During, FailingProgram},
    event::{FindingKind, Pod, Process, Workload},
    table::Dev,
    units,
};
use mountscope_sys::clock;

use super::Evidence;
use crate::evidence::{
    containers::Containers,
    filesystems::{AllMounts, UsedMount},
    symptoms::waits::Waiting,
};

/// How many of the waiting processes an alert names.
const MAX_WAITERS: usize = 100;

/// Finds the drafts that are about a filesystem, by their indexes.
pub struct Explanations<'a> {
    by_filesystem: HashMap<Dev, Vec<usize>>,
    /// Those about an NFS server that has no mount, each with its address.
    of_servers: Vec<(usize, &'a str)>,
}

impl<'a> Explanations<'a> {
    pub fn of(drafts: &'a [Draft]) -> Self {
        let mut explanations = Self { by_filesystem: HashMap::default(), of_servers: Vec::new() };
        for (index, draft) in drafts.iter().enumerate() {
            match (draft.affected.filesystem, &draft.facts.server) {
                (Some(dev), _) => explanations.by_filesystem.entry(dev).or_default().push(index),
                (None, Some(server)) if draft.kind == FindingKind::Unresponsive => {
                    explanations.of_servers.push((index, server));
                }
                (None, _) => {}
            }
        }
        explanations
    }

    /// Those about the filesystem itself, about one under it, or about its server.
    pub fn for_filesystem(&self, dev: Dev, evidence: &Evidence<'_>) -> BTreeSet<usize> {
        let layers = evidence.filesystems.with_layers(dev);
        let own = layers.filter_map(|layer| self.by_filesystem.get(&layer)).flatten().copied();
        let server =
            (!self.of_servers.is_empty()).then(|| evidence.checker.writes.server_of(dev)).flatten();
        let address = server.map(|server| server.ip().to_string());
        let of_server =
            self.of_servers.iter().filter(|(_, other)| Some(*other) == address.as_deref());
        own.chain(of_server.map(|(index, _)| *index)).collect()
    }
}

pub fn add(evidence: &Evidence<'_>, drafts: &mut [Draft]) {
    let Evidence { engine, containers, symptoms, .. } = evidence;
    let explanations = Explanations::of(drafts);
    let mut known = HashMap::<Dev, BTreeSet<usize>>::default();
    let mut drafts_of = |dev: Dev| {
        known.entry(dev).or_insert_with(|| explanations.for_filesystem(dev, evidence)).clone()
    };
    let mut all = BTreeMap::<usize, Sufferers>::new();
    for waiting in symptoms.waits.listed() {
        for index in drafts_of(waiting.place.dev) {
            let (task, _) = describe_task(waiting, engine, containers);
            all.entry(index).or_default().blocked.push((task, waiting.since));
        }
    }
    for (dev, errors) in
        symptoms.errors.filesystems.iter().filter(|(_, errors)| !errors.programs.is_empty())
    {
        for index in drafts_of(*dev) {
            let programs = errors
                .programs
                .iter()
                .map(|(call, count, _)| describe_program(call, *count, engine));
            all.entry(index).or_default().failing.extend(programs);
        }
    }
    for (index, sufferers) in all {
        let draft = &mut drafts[index];
        if draft.kind != FindingKind::Slow {
            draft.problem.extend(why_pods_stay(&sufferers));
        }
        if draft.facts.waiters.as_ref().is_none_or(Vec::is_empty) && !sufferers.blocked.is_empty() {
            let waiters = sufferers.blocked.iter().take(MAX_WAITERS);
            draft.facts.waiters = Some(waiters.map(|(task, _)| task.process.clone()).collect());
        }
        draft.sufferers = sufferers.into();
    }
}

/// A sentence about the threads that have been killed and cannot end, if there are any.
fn why_pods_stay(sufferers: &Sufferers) -> Option<String> {
    let dying = || sufferers.blocked.iter().map(|(task, _)| task).filter(|task| task.dying);
    let first = dying().min_by_key(|task| task.pod.is_none())?;
    let consequence =
        match BTreeSet::<&Pod>::from_iter(dying().filter_map(|task| task.pod.as_ref())).len() {
            0 => String::new(),
            1 => first.pod.as_ref().map(|pod| format!(", so the pod {pod} stays Terminating"))?,
            pods => format!(", so {} stay Terminating", units::counted(pods as u64, "pod")),
        };
    Some(format!(
        ". The process {} cannot exit until its wait for this filesystem ends{consequence}",
        first.process
    ))
}

pub fn describe_task(
    waiting: &Waiting,
    engine: &Handle,
    containers: &Containers,
) -> (BlockedTask, UsedMount) {
    let Waiting { wait, place, since, .. } = waiting;
    let Workload { pod, container, .. } = engine.names().workload_in(wait.process.cgroup.as_ref());
    let used = engine.last_table(|home| {
        AllMounts { home, containers }.identify(place.dev, place.mount, pod.as_ref())
    });
    let task = BlockedTask {
        process: Process::clone(&wait.process),
        pod,
        container,
        volume: used
            .target
            .as_ref()
            .and_then(|target| engine.names().workload_of(target, None).volume),
        during: match wait.activity {
            Activity::Call => During::Syscall,
            Activity::PageFault => During::PageFault,
            Activity::Exit => During::Exit,
        },
        syscall: wait.syscall.map(str::to_owned),
        path: place.path.clone(),
        target: used.target.clone(),
        dev: place.dev.to_string(),
        fstype: place.fstype.clone(),
        age_ns: units::nanoseconds(clock::monotonic() - *since),
        killable: wait.is_killable,
        dying: wait.is_dying,
        certain: wait.basis == Basis::Certain,
    };
    (task, used)
}

fn describe_program(call: &FailedCall, count: u64, engine: &Handle) -> FailingProgram {
    let cgroup = call.process.as_ref().and_then(|process| process.cgroup.as_ref());
    let Workload { pod, container, .. } = engine.names().workload_in(cgroup);
    FailingProgram {
        process: call.process.as_deref().cloned(),
        pod,
        container,
        error: call.errno.into(),
        syscall: call.syscall.map(|syscall| syscall.name.to_owned()),
        path: call.path.clone(),
        count,
    }
}
