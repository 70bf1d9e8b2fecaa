//! Turns a draft into what people and programs are shown: a finding, an alert's event, or what a Kubernetes Event
//! is made from. This is where its pods and its claims are named.

use std::{collections::BTreeSet, time::Duration};

use mountscope_model::{
    answers::{Finding, FixOffer, OpenAlert, symptoms::BlockedTask},
    event::{
        Alert, AlertKind, Claim, ContainerMount, Event, Facts, FindingKind, FixKind, FixResult,
        Health, Level, Payload, Pod, Process, Time, Volume, Workload,
    },
    remedy::{self, Remedy},
    units,
};

use mountscope_sys::clock::Monotonic;

use super::{Affected, AffectedContainer, Draft, Offer};
use crate::workload::{Owner, Workloads};

/// The most mounts that an alert's event lists, of the host and of containers each.
const MAX_IN_EVENT: usize = 100;

/// A finding, with the lists that have no bound.
pub struct FindingReport {
    pub finding: Finding,
    /// What is wrong, without the name of the mount with which the message begins.
    pub problem: String,
    pub is_symptom: bool,
    pub affected: Affected,
    pub owners: BTreeSet<Owner>,
}

/// What a report to the owners of pods is about.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub enum Topic {
    Alert(AlertKind),
    Fix(FixKind, FixResult),
}

/// An alert or an action of `fix`, in words for the owners of the pods that it concerns.
pub struct AlertReport {
    /// A later alert has a higher id.
    pub id: u64,
    pub kind: Topic,
    pub raised: Time,
    pub facts: Facts,
    /// What is wrong and what to do, without the paths of other tenants' mounts.
    pub words: String,
    pub fix: Option<Offer>,
    pub owners: BTreeSet<Owner>,
}

/// An alert as it stands at one moment. Its draft has the mounts of all its findings.
pub(crate) struct AlertSnapshot {
    pub id: u64,
    pub kind: AlertKind,
    pub raised: Time,
    pub age: Duration,
    pub draft: Draft,
}

/// Why a judge's finding is over, for the event that clears its alert.
pub(super) fn why_over(kind: FindingKind) -> &'static str {
    match kind {
        FindingKind::Unresponsive => {
            "its server has replied or exited, or nothing has it mounted any more"
        }
        FindingKind::WritesUnflushed => "the kernel no longer holds those writes",
        FindingKind::MountFailing => {
            "a mount has succeeded, its pod has gone, or none has been tried for ten minutes"
        }
        FindingKind::Blocked => "no process has been waiting long for it any more",
        FindingKind::Slow => "its requests are no longer slow, or there have been none of late",
        _ => "neither the host nor any container has that fault any more",
    }
}

impl FindingReport {
    pub(crate) fn of(draft: &Draft, since: Time, now: Monotonic, names: &Workloads) -> Self {
        let with_age = |(task, began): &(BlockedTask, Monotonic)| BlockedTask {
            age_ns: units::nanoseconds(now - *began),
            ..task.clone()
        };
        let owners = owners(draft, names);
        let affected = &draft.affected;
        let (remedy, fix) = remedy_and_fix(draft, &owners);
        let finding = Finding {
            id: draft.id.to_string(),
            kind: draft.kind,
            level: draft.kind.level(),
            since: Some(since),
            message: message(draft, &owners, names),
            cause: draft.facts.layer().cloned(),
            remedy,
            fix,
            remedies: draft.remedies.iter().map(Remedy::to_step).collect(),
            targets: affected.targets.iter().take(Finding::MAX_LISTED).cloned().collect(),
            pods: pods(&owners),
            claims: claims(&owners),
            containers: containers(affected, Finding::MAX_LISTED, names),
            blocked: draft
                .sufferers
                .blocked
                .iter()
                .take(Finding::MAX_LISTED)
                .map(with_age)
                .collect(),
            errors: draft.sufferers.failing.clone(),
            latency_ns: draft.facts.latency_ns,
        };
        let problem = draft.problem.clone();
        Self { finding, problem, is_symptom: draft.is_symptom, affected: affected.clone(), owners }
    }
}

impl AlertSnapshot {
    pub fn to_report(&self, names: &Workloads) -> AlertReport {
        let draft = &self.draft;
        AlertReport {
            id: self.id,
            kind: Topic::Alert(self.kind),
            fix: draft.fix,
            raised: self.raised,
            facts: Facts { finding: Some(draft.kind), ..draft.facts.clone() },
            words: format!(
                "{}. To fix it, {}",
                draft.problem,
                remedy::without_commands(&draft.remedies)
            ),
            owners: owners(draft, names),
        }
    }

    pub fn to_open_alert(&self, names: &Workloads) -> OpenAlert {
        let draft = &self.draft;
        let owners = owners(draft, names);
        let facts = Facts {
            finding: Some(draft.kind),
            health: Health::of(draft.kind),
            age_ns: Some(units::nanoseconds(self.age)),
            targets: Some(draft.affected.targets.iter().take(MAX_IN_EVENT).cloned().collect()),
            pods: Some(pods(&owners).into_iter().take(MAX_IN_EVENT).collect()),
            claims: Some(claims(&owners).into_iter().take(MAX_IN_EVENT).collect()),
            containers: Some(containers(&draft.affected, MAX_IN_EVENT, names)),
            ..draft.facts.clone()
        };
        OpenAlert {
            alert: Alert { id: self.id.to_string(), kind: self.kind, facts },
            since: self.raised,
            message: format!(
                "{}. To fix it, {}",
                message(draft, &owners, names),
                remedy_and_fix(draft, &owners).0
            ),
            process: draft.process.as_deref().cloned(),
            workload: workload(draft, &owners, names),
        }
    }

    /// The event that raises the alert, or with the reason why it is over, the one that clears it.
    pub fn to_event(&self, why_over: Option<&str>, names: &Workloads) -> Event {
        let OpenAlert { alert, message, workload, .. } = self.to_open_alert(names);
        let alert = Box::new(alert);
        let level = if let AlertKind::Of(kind) = self.kind {
            kind.level()
        } else {
            self.draft.kind.level()
        };
        let mut event = match why_over {
            None => Event::new(self.raised, Payload::Alert { alert }).at_level(level, message),
            Some(why) => {
                let place = place(&self.draft, &owners(&self.draft, names), names);
                let place = place.map(|place| format!(" for {place}")).unwrap_or_default();
                Event::now(Payload::AlertCleared { alert })
                    .at_level(Level::Info, format!("{} is over{place}: {why}", self.kind))
            }
        };
        event.body.workload = workload.into();
        event.by(self.draft.process.clone())
    }
}

fn remedy_and_fix(draft: &Draft, owners: &BTreeSet<Owner>) -> (String, Option<FixOffer>) {
    let fix = draft.fix.and_then(|offer| offer.for_finding(draft, &pods(owners)));
    let offered = draft.fix.zip(fix.as_ref()).map(|(offer, fix)| offer.in_words(&fix.command));
    (remedy::in_a_sentence(&draft.remedies) + &offered.unwrap_or_default(), fix)
}

fn pods(owners: &BTreeSet<Owner>) -> Vec<Pod> {
    Vec::from_iter(owners.iter().map(|owner| owner.pod.clone()).collect::<BTreeSet<Pod>>())
}

fn claims(owners: &BTreeSet<Owner>) -> Vec<Claim> {
    Vec::from_iter(
        owners.iter().filter_map(|owner| owner.claim.clone()).collect::<BTreeSet<Claim>>(),
    )
}

fn workload_of(container: &AffectedContainer, names: &Workloads) -> Workload {
    names.of(None, Some(&Process { cgroup: container.cgroup.clone(), ..Process::default() }))
}

fn containers(affected: &Affected, limit: usize, names: &Workloads) -> Vec<ContainerMount> {
    let describe = |mount: &AffectedContainer| {
        let Workload { pod, container, .. } = workload_of(mount, names);
        let AffectedContainer { mnt_ns, pid, name, target, .. } = mount.clone();
        ContainerMount { mnt_ns, pid, name, target, pod, container }
    };
    affected.containers.iter().take(limit).map(describe).collect()
}

/// The pods that a fault concerns, each with the volume and the claim through which it does.
fn owners(draft: &Draft, names: &Workloads) -> BTreeSet<Owner> {
    let affected = &draft.affected;
    let targets = affected.targets.iter().chain(&draft.facts.target);
    let mut owners: BTreeSet<Owner> = targets.flat_map(|target| names.owners(target)).collect();
    if let Some(process) = &draft.process {
        // kubelet and CSI drivers make their calls on behalf of other pods.
        if owners.is_empty() {
            owners.extend(names.of(None, Some(process)).pod.map(Owner::only));
        }
        return owners;
    }
    let former: BTreeSet<Owner> =
        affected.former_targets.iter().flat_map(|target| names.owners(target)).collect();
    for container in &affected.containers {
        owners.extend(owners_of_container(container, &former, names));
    }
    if affected.is_empty() {
        owners.extend(former);
    }
    // A pod whose mounts have gone still cannot end while one of its threads waits.
    let tasks =
        draft.sufferers.blocked.iter().filter(|(task, _)| task.dying || affected.is_empty());
    owners.extend(tasks.filter_map(|(task, _)| task.pod.clone()).map(Owner::only));
    let with_volume: BTreeSet<Pod> = owners
        .iter()
        .filter(|owner| owner.volume.is_some())
        .map(|owner| owner.pod.clone())
        .collect();
    owners.retain(|owner| owner.volume.is_some() || !with_volume.contains(&owner.pod));
    owners
}

/// A container's mount does not say which volume it is. Its source, its pod's spec or the host's past may.
fn owners_of_container(
    container: &AffectedContainer,
    former: &BTreeSet<Owner>,
    names: &Workloads,
) -> Vec<Owner> {
    let pod = workload_of(container, names).pod;
    let may_be_its = |owner: &Owner| pod.as_ref().is_none_or(|pod| pod.uid == owner.pod.uid);
    let path = container.source.as_ref().unwrap_or(&container.target);
    let mut owners: Vec<Owner> = names.owners(path).into_iter().filter(may_be_its).collect();
    if owners.is_empty() {
        owners.extend(
            pod.as_ref().and_then(|pod| names.owner_of_mount_path(&pod.uid, &container.target)),
        );
    }
    if owners.is_empty() && container.source.is_none() {
        owners.extend(former.iter().filter(|owner| may_be_its(owner)).cloned());
    }
    if owners.is_empty() {
        owners.extend(pod.map(Owner::only));
    }
    owners
}

/// One of the owners, if they all depend on the same volume and the fault is that volume's own.
fn sole_volume<'a>(
    draft: &Draft,
    owners: &'a BTreeSet<Owner>,
    names: &Workloads,
) -> Option<&'a Owner> {
    let first = owners.first().filter(|owner| owner.volume.is_some() && !owner.is_inside)?;
    let is_same = |owner: &Owner| {
        (&owner.volume, &owner.claim) == (&first.volume, &first.claim)
            && (owner.claim.is_some() || owner.pod == first.pod)
    };
    let is_volume = draft
        .affected
        .targets
        .first()
        .is_none_or(|target| names.of(Some(target), None).volume.is_some());
    (is_volume && owners.iter().all(is_same)).then_some(first)
}

/// The claim, the volume or the mount that a finding is about, unless its own words name that.
fn place(draft: &Draft, owners: &BTreeSet<Owner>, names: &Workloads) -> Option<String> {
    let heading = draft.heading.as_ref()?;
    let users = match &pods(owners)[..] {
        [only] => format!("the pod {only}"),
        all => units::counted(all.len() as u64, "pod"),
    };
    Some(match sole_volume(draft, owners, names) {
        Some(Owner { claim: Some(claim), .. }) => format!("the claim {claim} of {users}"),
        Some(Owner { volume: Some(volume), .. }) => format!("the volume {volume} of {users}"),
        _ => heading.place.clone(),
    })
}

fn message(draft: &Draft, owners: &BTreeSet<Owner>, names: &Workloads) -> String {
    let Some(place) = place(draft, owners, names) else { return draft.problem.clone() };
    let filesystem = draft.heading.as_ref().and_then(|heading| heading.filesystem.as_ref());
    let filesystem = filesystem.map(|filesystem| format!(" ({filesystem})"));
    format!("{place}{}: {}", filesystem.unwrap_or_default(), draft.problem)
}

/// The pod and the volume at the top of an alert's event, by which a log pipeline can route it.
fn workload(draft: &Draft, owners: &BTreeSet<Owner>, names: &Workloads) -> Workload {
    let mut workload = names.of(draft.facts.target.as_ref(), draft.process.as_deref());
    if let [only] = &pods(owners)[..] {
        workload.pod.get_or_insert_with(|| only.clone());
    }
    if let Some(owner) = sole_volume(draft, owners, names) {
        let volumes =
            draft.affected.host_paths().filter_map(|path| names.of(Some(path), None).volume);
        let known = volumes
            .filter(|volume| volume.name == owner.volume)
            .max_by_key(|volume| volume.plugin.is_some());
        let claim = owner.claim.as_ref().map(|claim| claim.name.clone());
        workload.volume.get_or_insert(known.unwrap_or(Volume {
            name: owner.volume.clone(),
            claim,
            ..Volume::default()
        }));
    }
    workload
}
