//! Words what `mountscope fix` can do about a finding, and what it has done.

use std::{collections::BTreeSet, sync::Arc};

use mountscope_model::{
    answers::FixOffer,
    event::{
        Event, Facts, FixAction, FixKind, FixResult, Level, Payload, Pod, Process, Text, Time,
        Workload,
    },
};

use super::{AlertReport, Draft, Topic};
use crate::workload::{Owner, Workloads, pod_directory_of};

/// What `fix` can do about a finding.
#[derive(Clone, Copy)]
pub struct Offer {
    pub action: FixKind,
    pub needs_force: bool,
}

impl Offer {
    /// The command that plans it for one pod.
    pub fn command_for(self, pod: &Pod) -> String {
        self.command(&format!(" --pod {}", Text::from(pod.to_string()).for_shell()))
    }

    fn command(self, subject: &str) -> String {
        format!("mountscope fix{}{subject}", if self.needs_force { " --force" } else { "" })
    }

    /// This is `None` if it has to be forced, and there is nothing to name it by.
    pub(super) fn for_finding(self, draft: &Draft, pods: &[Pod]) -> Option<FixOffer> {
        let affected = &draft.affected;
        let of_path = |path: &[u8]| self.command(&format!(" {}", Text::copy(path).for_shell()));
        let in_container = affected
            .containers
            .first()
            .map(|mount| [format!("/proc/{}/root", mount.pid).as_bytes(), &mount.target].concat());
        let sources = BTreeSet::from_iter(affected.host_paths());
        let command = match (self.action, pods, affected.targets.first()) {
            (FixKind::Unmount, _, target) => of_path(pod_directory_of(target?)?.0),
            (_, [only], _) => self.command_for(only),
            (FixKind::Rebind, ..) if sources.len() == 1 && pods.is_empty() => {
                of_path(sources.first()?)
            }
            (FixKind::Rebind, ..) => self.command(""),
            (_, _, Some(target)) => of_path(target),
            _ => in_container
                .map(|path| of_path(&path))
                .or(pods.first().map(|pod| self.command_for(pod)))?,
        };
        let dev = affected.filesystem.map(|dev| dev.to_string());
        Some(FixOffer { action: self.action, needs_force: self.needs_force, command, dev })
    }

    /// What follows the other remedies in their sentence.
    pub fn in_words(self, command: &str) -> String {
        let purpose = match self.action {
            FixKind::Rebind => {
                "if the host has a working mount of it, see whether the containers can be repaired in place"
            }
            FixKind::Unmount => "have them unmounted",
            FixKind::Abort => "have that connection aborted",
            FixKind::Shutdown => {
                "if that server is gone for good, and you can lose the unflushed writes, shut the mount down"
            }
        };
        format!(". Or {purpose}: `{command}` prints the plan, and --yes carries it out")
    }
}

/// The event for an action that has ended, and what the owners of its pods are told.
pub(crate) fn views_of(
    action: FixAction,
    requester: Arc<Process>,
    names: &Workloads,
) -> (Event, AlertReport) {
    let mut owners: BTreeSet<Owner> =
        action.targets.iter().flat_map(|target| names.owners(target)).collect();
    let others =
        action.pods.iter().filter(|pod| owners.iter().all(|owner| owner.pod.uid != pod.uid));
    owners.extend(Vec::from_iter(others.cloned().map(Owner::only)));
    // The action's own message can name other tenants' paths.
    let outcome = match (action.action, action.result) {
        (FixKind::Rebind, FixResult::Done) => {
            "its dead mount has been replaced with a working one. Files that were open stay dead until they are \
             opened again"
        }
        (FixKind::Unmount, FixResult::Done) => "what its pod had left behind has been unmounted",
        (FixKind::Abort, FixResult::Done) => {
            "its hung FUSE connection has been aborted, so it has to be mounted afresh"
        }
        (FixKind::Shutdown, FixResult::Done) => {
            "it has been shut down, and has lost its unflushed writes, so it has to be mounted afresh"
        }
        (_, FixResult::Failed) => "an attempt to repair it has failed",
        _ => "it was not repaired, since that would not be safe or has not helped",
    };
    let time = Time::now();
    let report = AlertReport {
        id: time.as_serial_number(),
        kind: Topic::Fix(action.action, action.result),
        raised: time,
        facts: Facts::default(),
        words: format!("{outcome}. That was asked for by {}", requester.with_parent()),
        fix: None,
        owners,
    };
    let pods = BTreeSet::from_iter(report.owners.iter().map(|owner| owner.pod.clone()));
    let mut workload = Workload::default();
    if pods.len() == 1 {
        workload =
            Workload { pod: pods.into_iter().next(), ..names.of(action.targets.first(), None) };
    }
    let level = if action.result == FixResult::Done { Level::Info } else { Level::Warn };
    let message = format!("{} {}: {}", action.action, action.result, action.message);
    let mut event = Event::new(time, Payload::Fix { fix: action.into() }).at_level(level, message);
    event.body.requested_by = Some(requester);
    event.body.workload = workload.into();
    (event, report)
}
