//! Adds to the answer of `why` what the findings say of its path, so that it never disagrees with `doctor`.

use std::time::Duration;

use mountscope_engine::findings::{Affected, Draft, Shown};
use mountscope_model::{
    answers::{
        Finding, Unchecked,
        symptoms::DEFAULT_LONGER,
        why::{Question, Why},
    },
    event::{FindingKind, Health, Text},
    fstype::{Class, FsType},
    table::Dev,
};
use mountscope_sys::block;
use tokio::time::Instant;

use super::explain::through_procfs;
use crate::{Diagnosis, health::CheckOptions};

/// The mount or the device that an answer is about.
struct Subject {
    /// The namespace in which it was looked up, unless that is the home one.
    container: Option<u32>,
    /// The path itself, and the target of the mount that it lies in.
    paths: Vec<Text>,
    device: Option<Dev>,
    /// The filesystem of that mount.
    mounted: Option<Dev>,
}

impl Subject {
    /// Whether a process that uses the path meets the fault.
    fn meets(&self, kind: FindingKind, affected: &Affected) -> bool {
        match self.container {
            Some(mnt_ns) => affected
                .containers
                .iter()
                .any(|mount| mount.mnt_ns == mnt_ns && self.paths.contains(&mount.target)),
            None => {
                kind != FindingKind::Replaced
                    && affected.targets.iter().any(|target| self.paths.contains(target))
            }
        }
    }

    /// Whether it meets the fault, or the containers that were given it do.
    fn is_concerned(&self, Draft { kind, affected, facts, .. }: &Draft) -> bool {
        self.meets(*kind, affected)
            || self.container.is_none()
                && affected.host_paths().any(|path| self.paths.contains(path))
            || self.device.is_some() && affected.filesystem == self.device
            || *kind == FindingKind::MountFailing
                && self.device.is_some()
                && facts.source.as_ref().and_then(|source| block::device_at(source)).map(Dev::from)
                    == self.device
    }
}

impl Diagnosis {
    /// Brings the findings up to date, in `timeout` at most, and adds those that concern an answer.
    pub async fn add_current_findings(
        &self,
        why: &mut Why,
        question: &Question,
        timeout: Duration,
    ) {
        let subject = self.subject_of(why, question);
        let deadline = Instant::now() + timeout;
        let own = subject.mounted.or(subject.device);
        let layers = self.filesystems.lock().layers_of(own);
        let is_watched = |dev: Dev| own == Some(dev) || layers.contains(&dev);
        // A filesystem in memory or a view of the kernel has no symptom that its state would not show.
        let can_suffer = why.mount.as_ref().is_some_and(|mount| {
            !matches!(FsType::named(&*mount.fstype).class, Class::Virtual | Class::Memory)
        });
        let watched = can_suffer.then_some(is_watched);
        let unseen = self.catch_up(deadline, |draft| subject.is_concerned(draft), watched).await;
        if question.may_ask {
            self.ask_layers(subject.mounted, deadline).await;
        }
        self.engine.calls().measure_now();
        self.add_findings(why, question);
        if subject.container.is_none() {
            self.look_into_mount_point(why).await;
        }
        why.complete &= unseen.is_empty();
        why.unchecked.extend(unseen);
    }

    /// An overlay answers a health check without its lower layers, so those that have a server are asked by themselves.
    async fn ask_layers(&self, overlay: Option<Dev>, deadline: Instant) {
        let layers = {
            let filesystems = self.filesystems.lock();
            filesystems.to_check(&filesystems.layers_of(overlay), |layer| layer.mount.is_remote())
        };
        if !layers.is_empty() {
            self.checker.examine(&layers, CheckOptions::for_a_person(deadline, true)).await;
            self.look_at_changes().await;
            self.judge();
        }
    }

    pub fn add_findings(&self, why: &mut Why, question: &Question) {
        let subject = self.subject_of(why, question);
        for report in
            self.engine.findings().select(Shown::Present, |draft| subject.is_concerned(draft))
        {
            let finding = report.finding;
            let health =
                Health::of(finding.kind).filter(|_| subject.meets(finding.kind, &report.affected));
            // The answer has a fresh verdict on the filesystem. A finding adds its symptoms, and the faults of
            // the mount or of a layer.
            let is_of_mount = report.is_symptom
                || report
                    .affected
                    .filesystem
                    .is_none_or(|dev| Some(dev) != subject.mounted.or(subject.device));
            if let Some(health) = health.filter(|health| is_of_mount && *health < why.health) {
                why.health = health;
                why.health_detail = Some(report.problem);
                why.remedy = Some(finding.remedy.clone());
            } else if health == Some(why.health) {
                why.health_detail = Some(report.problem);
                why.remedy = Some(finding.remedy.clone());
            }
            why.findings.push(finding);
        }
        why.blocked = self.tasks_waiting(DEFAULT_LONGER, |dev| {
            [subject.mounted, subject.device].contains(&Some(dev))
        });
        why.blocked.truncate(Finding::MAX_LISTED);
        let unknown_layer = self.filesystems.lock().unknown_layer_of(subject.mounted);
        if let Some(reason) = unknown_layer.filter(|_| why.health == Health::Ok) {
            why.health = Health::Unknown;
            why.complete = false;
            why.unchecked.push(Unchecked::because(&reason));
            why.health_detail = Some(reason);
        }
        self.add_stack_and_set_up(why, subject.container.is_none());
    }

    fn subject_of(&self, why: &Why, question: &Question) -> Subject {
        let pid = through_procfs(question).map_or(question.pid, |(pid, _)| pid);
        let mnt_ns = pid.and_then(|pid| self.procfs.namespace(pid, "mnt").ok());
        let targets = why.mount.iter().chain(&why.mounts).map(|mount| mount.target.clone());
        Subject {
            container: mnt_ns.filter(|mnt_ns| *mnt_ns != self.engine.coverage().home_ns),
            paths: why.resolved.iter().cloned().chain(targets).collect(),
            mounted: why.mount.as_ref().and_then(|mount| Dev::parse(&mount.dev)),
            device: why.device.as_deref().and_then(Dev::parse),
        }
    }
}
