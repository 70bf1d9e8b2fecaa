//! Adds to the answer of `why` what the findings say of its path, so that it never disagrees with `doctor`.

use std::time::Duration;

use mountscope_engine::findings::{Affected, Draft, Shown};
use mountscope_model::{
    answers::why::{Question, Why},
    event::{FindingKind, Health, Text},
    table::Dev,
};
use tokio::time::Instant;

use super::explain::through_procfs;
use crate::Diagnosis;

/// The mount or the device that an answer is about.
struct Subject {
    /// The namespace in which it was looked up, unless that is the home one.
    container: Option<u32>,
    /// The path itself, and the target of the mount that it lies in.
    paths: Vec<Text>,
    device: Option<Dev>,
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
    fn is_concerned(&self, Draft { kind, affected, .. }: &Draft) -> bool {
        self.meets(*kind, affected)
            || self.container.is_none()
                && affected.host_paths().any(|path| self.paths.contains(path))
            || self.device.is_some() && affected.filesystem == self.device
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
        self.catch_up(Instant::now() + timeout, |draft| subject.is_concerned(draft)).await;
        self.add_findings(why, question);
    }

    pub fn add_findings(&self, why: &mut Why, question: &Question) {
        let subject = self.subject_of(why, question);
        for report in
            self.engine.findings().select(Shown::Present, |draft| subject.is_concerned(draft))
        {
            let finding = report.finding;
            let health =
                Health::of(finding.kind).filter(|_| subject.meets(finding.kind, &report.affected));
            // The answer has a fresh verdict on the filesystem, and a finding adds what is wrong with the mount.
            let is_of_mount = report.affected.filesystem.is_none();
            if let Some(health) = health.filter(|health| is_of_mount && *health < why.health) {
                why.health = health;
                why.health_detail = Some(report.problem);
                why.remedy = Some(finding.remedy.clone());
            } else if health == Some(why.health) {
                why.remedy = Some(finding.remedy.clone());
            }
            why.findings.push(finding);
        }
    }

    fn subject_of(&self, why: &Why, question: &Question) -> Subject {
        let pid = through_procfs(question).map_or(question.pid, |(pid, _)| pid);
        let mnt_ns = pid.and_then(|pid| self.procfs.namespace(pid, "mnt").ok());
        let targets = why.mount.iter().chain(&why.mounts).map(|mount| mount.target.clone());
        Subject {
            container: mnt_ns.filter(|mnt_ns| *mnt_ns != self.engine.coverage().home_ns),
            paths: why.resolved.iter().cloned().chain(targets).collect(),
            device: why.device.as_deref().and_then(Dev::parse),
        }
    }
}
