//! Adds to the answers of `why` what a volume rests on, how it was set up, and why it does not come up.

use std::collections::BTreeSet;

use mountscope_engine::{
    findings::Draft,
    set_up::{Step, Streak},
    workload::{Life, Owner, volume_path},
};
use mountscope_model::{
    answers::{
        set_up::{FailedAttempt, FailedMount, TimedStep},
        why::{Why, WorkloadWhy},
    },
    event::{FindingKind, Health, Layer, Pod, Process, StepKind, Text, Time},
    fstype::{Class, FsType},
    remedy,
    table::{Dev, path},
    units,
};
use mountscope_sys::{
    block,
    clock::{self, Monotonic, Now},
};

use crate::{
    Diagnosis,
    judges::{account_for, automounts},
    stack::Assembler,
};

fn wall_time(time: Monotonic) -> Time {
    Now::read().wall_time_of(time).into()
}

fn timed(step: Step, certain: bool) -> TimedStep {
    let Step { kind, started, ended, is_running, target, device, files, process, .. } = step;
    TimedStep {
        kind,
        start: wall_time(started),
        duration_ns: units::nanoseconds(ended - started),
        running: is_running,
        certain,
        target,
        device,
        files,
        process: process.as_deref().cloned(),
    }
}

/// In the order of time. A step that two of a pod's volumes share is there once.
fn in_order(mut steps: Vec<Step>) -> Vec<Step> {
    steps.sort_by_key(|step| (step.started, step.kind));
    steps.dedup_by(|next, step| {
        (next.started, next.kind, &next.target) == (step.started, step.kind, &step.target)
    });
    steps
}

fn device_of(source: &Text) -> Option<Dev> {
    block::device_at(source).map(Dev::from)
}

impl Diagnosis {
    /// `is_at_home` is whether the path was looked up in the home namespace. The answer must have its health already.
    pub(super) fn add_stack_and_set_up(&self, why: &mut Why, is_at_home: bool) {
        let mounted = why.mount.as_ref().and_then(|mount| Dev::parse(&mount.dev));
        if let Some(dev) = mounted.filter(|_| why.exists != Some(false)) {
            why.stack = self.stack_of(dev, why);
        }
        let Some(path) = why.resolved.clone() else { return };
        let device = why.device.as_deref().and_then(Dev::parse);
        let is_its_own = |streak: &Streak| {
            is_at_home && streak.place().is_some_and(|place| [&path, &why.path].contains(&place))
                || device.is_some() && streak.source.as_ref().and_then(device_of) == device
        };
        why.failed_mounts = self.failed_mounts(is_its_own);
        let target = match &why.mount {
            _ if !is_at_home => return explain_private_automount(why),
            Some(mount) if device.is_some() => mount.target.clone(),
            mount => volume_path(&path)
                .map(|volume| volume.root)
                .or(mount.as_ref().map(|mount| mount.target.clone()))
                .unwrap_or(path),
        };
        let steps = self.engine.calls().set_ups(|set_ups, table| {
            let now = clock::monotonic();
            let mut steps = set_ups.steps_of(&target, table, now);
            let unmounted = set_ups.of_unmounted_devices().cloned().chain(set_ups.under_way(now));
            steps.extend(unmounted.filter(|step| device.is_some() && step.number == device));
            steps
        });
        why.timeline = in_order(steps).into_iter().map(|step| timed(step, true)).collect();
    }

    fn stack_of(&self, dev: Dev, why: &Why) -> Vec<Layer> {
        let drafts: Vec<Draft> = self.engine.findings().of_filesystems();
        // A fault of the mount alone, such as a deleted source, is none of the filesystem.
        let is_own = |kind: &FindingKind| {
            !matches!(
                kind,
                FindingKind::Unbacked | FindingKind::Replaced | FindingKind::SourceDeleted
            ) && !drafts.iter().any(|draft| {
                draft.is_from_below && draft.kind == *kind && draft.affected.filesystem == Some(dev)
            })
        };
        let fault =
            if let Health::Faulty(kind) = why.health { Some(kind).filter(is_own) } else { None };
        let mut layers = self.with_evidence(|evidence| {
            Assembler::new(evidence, &drafts).stack_of(dev, &Vec::from_iter(fault)).layers()
        });
        if let Some((top, mount)) = layers.first_mut().zip(why.mount.as_ref()) {
            top.name = mount.target.to_string();
            if why.health == Health::Unknown {
                top.state = why.health.to_string();
            }
        }
        layers
    }

    fn failed_mounts(&self, wanted: impl Fn(&Streak) -> bool) -> Vec<FailedMount> {
        let mut streaks: Vec<Streak> =
            self.engine.calls().set_ups(|set_ups, _| set_ups.failures.all().cloned().collect());
        streaks.retain(wanted);
        streaks.sort_by_key(|streak| streak.began);
        let describe = |streak: Streak| {
            let account = account_for(&streak, &self.checker)?;
            let attempts = streak.attempts.into_iter().map(|attempt| FailedAttempt {
                time: wall_time(attempt.ended),
                error: attempt.error,
                process: Process::clone(&attempt.process),
            });
            Some(FailedMount {
                attempts: attempts.collect(),
                source: streak.source,
                target: streak.target,
                fstype: streak.fstype,
                count: streak.count,
                explanation: format!("the latest has failed {}", account.words),
                remedy: remedy::in_a_sentence(&account.remedies),
            })
        };
        streaks.into_iter().filter_map(describe).collect()
    }

    /// Counts the files in a mount point that has no mount. kubelet cannot remove it while there are any.
    pub async fn look_into_mount_point(&self, why: &mut Why) {
        let Some(path) =
            why.resolved.clone().filter(|_| why.exists == Some(true) && why.device.is_none())
        else {
            return;
        };
        let is_bare = why.mount.as_ref().is_some_and(|mount| mount.target != path);
        // An emptyDir or a ConfigMap is a plain directory by design.
        let is_for_a_driver =
            volume_path(&path).is_some_and(|volume| volume.root == path && volume.needs_mount);
        if is_bare && (is_for_a_driver || why.history.iter().any(|step| step.target == path)) {
            why.files_in_mount_point = self.count_entries(path).await.ok().flatten();
        }
    }

    /// The pods that are known only because their volumes are being set up, or were left behind.
    pub fn owners_of_set_ups(&self) -> BTreeSet<Owner> {
        let mut paths: Vec<Text> = self.engine.calls().set_ups(|set_ups, _| {
            let failing = set_ups.failures.all().filter_map(|streak| streak.place().cloned());
            failing
                .chain(set_ups.under_way(clock::monotonic()).filter_map(|step| step.target))
                .collect()
        });
        paths.extend(self.pods.latest().directories.iter().map(|pod| pod.path.clone()));
        paths.iter().flat_map(|path| self.engine.names().owners_of(path)).collect()
    }

    /// The mount points of kubelet's pods on which nothing is mounted.
    pub fn bare_mount_points(&self) -> Vec<Text> {
        let pods = self.pods.latest();
        let all = pods.directories.iter().flat_map(|pod| &pod.volumes);
        self.engine.last_table(|table| {
            all.filter(|target| table.visible_at(target).is_none()).cloned().collect()
        })
    }

    /// `is_its_own` says whether a path is that of one of the pod's or the claim's volumes.
    pub fn add_set_up_of(&self, answer: &mut WorkloadWhy, is_its_own: impl Fn(&Text) -> bool) {
        self.engine.calls().measure_now();
        answer.failed_mounts = self.failed_mounts(|streak| streak.place().is_some_and(&is_its_own));
        let pods = Vec::from_iter(answer.pod.iter().chain(&answer.pods));
        let starts = self.starts_of_containers(&pods);
        let now = clock::monotonic();
        let (mut steps, others): (Vec<Step>, Vec<Step>) =
            self.engine.calls().set_ups(|set_ups, table| {
                let targets = answer.volumes.iter().filter_map(|why| why.resolved.as_ref());
                let own = targets.flat_map(|target| set_ups.steps_of(target, table, now)).collect();
                (
                    own,
                    set_ups.of_unmounted_devices().cloned().chain(set_ups.under_way(now)).collect(),
                )
            });
        let cluster = self.engine.names().cluster();
        let volumes =
            pods.iter().filter_map(|pod| cluster.pods.get(&pod.uid)).flat_map(|pod| &pod.volumes);
        let names = Vec::from_iter(
            volumes
                .filter_map(|volume| volume.name.clone())
                .filter(|name| name.starts_with("pvc-")),
        );
        // A device is known to be a pod's from an earlier try at mounting it, or from the volume's name in its own.
        let is_its_device = |step: &Step| {
            let tried = answer.failed_mounts.iter().filter_map(|failed| failed.source.as_ref());
            step.number.is_some() && tried.clone().any(|source| device_of(source) == step.number)
                || step.device.as_ref().is_some_and(|device| {
                    names.iter().any(|name| device.to_string().replace("--", "-").contains(name))
                })
        };
        let is_pending = starts.is_empty()
            && pods
                .iter()
                .all(|pod| cluster.pods.get(&pod.uid).is_none_or(|pod| pod.life == Life::Starting));
        let mut unknown = Vec::new();
        for step in others {
            if step.target.as_ref().is_some_and(&is_its_own) || is_its_device(&step) {
                steps.push(step);
            } else if is_pending
                && step.is_running
                && step.target.is_none()
                && !self.is_mounted(step.number)
            {
                unknown.push(step);
            }
        }
        let steps = in_order(steps);
        let container = start_after(&steps, &starts).filter(|_| answer.pod.is_some());
        let known = steps.into_iter().chain(container).map(|step| timed(step, true));
        answer.timeline = known.collect();
        if !answer.timeline.iter().any(|step| step.running) {
            answer.timeline.extend(in_order(unknown).into_iter().map(|step| timed(step, false)));
        }
        answer.timeline.sort_by_key(|step| step.start);
        answer.waits_for =
            answer.timeline.iter().find(|step| step.running).map(|step| match step.certain {
                true => step.in_words(),
                false => format!("{}, if that device is one of its volumes", step.in_words()),
            });
    }

    fn is_mounted(&self, device: Option<Dev>) -> bool {
        device.is_some_and(|dev| self.engine.last_table(|table| table.of_dev(dev).next().is_some()))
    }

    /// When each of these pods' containers that still run was started, the earliest first.
    fn starts_of_containers(&self, pods: &[&Pod]) -> Vec<Monotonic> {
        let containers = self.containers.latest();
        let is_theirs = |cgroup: Option<&Text>| {
            self.engine
                .names()
                .workload_in(cgroup)
                .pod
                .is_some_and(|own| pods.iter().any(|pod| pod.uid == own.uid))
        };
        let theirs =
            containers.all.iter().filter(|container| is_theirs(container.view.cgroup.as_ref()));
        let mut starts: Vec<Monotonic> =
            theirs.filter_map(|container| Some(container.state?.started)).collect();
        starts.sort();
        starts
    }
}

/// The first container that has started after the set-up. A step that has begun after the last of them is no part of
/// that.
fn start_after(steps: &[Step], starts: &[Monotonic]) -> Option<Step> {
    let last = *starts.last()?;
    let ready = steps.iter().filter(|step| step.ended <= last).map(|step| step.ended).max()?;
    let started = *starts.iter().find(|start| **start >= ready)?;
    Some(Step::new(StepKind::Container, started, started, None))
}

/// Whoever asks about such a mount in a container is told so, even before anything has been mounted in it.
fn explain_private_automount(why: &mut Why) {
    let is_private_trigger = why.mount.as_ref().is_some_and(|mount| {
        FsType::named(&*mount.fstype).class == Class::Automount
            && mount.propagation.is_empty()
            && !path::is_at_or_under(&mount.target, b"/proc")
    });
    if is_private_trigger {
        why.health = Health::Faulty(FindingKind::Replaced);
        why.health_detail = Some(automounts::PROBLEM.to_owned());
        why.remedy = Some(automounts::ADVICE.to_owned());
    }
}
