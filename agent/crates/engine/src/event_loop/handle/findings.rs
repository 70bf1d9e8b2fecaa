//! Takes in what the judges find, and gives the views of the open findings.

use std::cmp::Reverse;

use mountscope_model::answers::Unchecked;
use mountscope_sys::clock::{self, Monotonic, Now};
use tokio::sync::{mpsc, watch};

use super::{Engine, Handle};
use crate::{
    detect::SilentServer,
    findings::{AlertReport, Draft, FindingReport, MAX_OPEN, Shown},
};

/// The findings that are `wanted`, the worst first.
pub(super) fn reports(
    engine: &Engine,
    shown: Shown,
    wanted: impl Fn(&Draft) -> bool,
) -> Vec<FindingReport> {
    let names = engine.publisher.names.lock();
    let now = clock::monotonic();
    let drafts = engine.detectors.findings.shown(shown, now).filter(|(draft, _)| wanted(draft));
    let mut reports: Vec<FindingReport> =
        drafts.map(|(draft, since)| FindingReport::of(draft, since, now, &names)).collect();
    reports.sort_by_cached_key(|FindingReport { finding, .. }| {
        let first =
            finding.targets.first().or(finding.containers.first().map(|mount| &mount.target));
        (finding.kind, Reverse(finding.pods.len()), first.cloned())
    });
    reports
}

/// The findings and their alerts. [`Handle::findings`] gives them.
pub struct Findings<'a>(pub(super) &'a Handle);

impl Findings<'_> {
    /// The worst comes first.
    pub fn list(&self, shown: Shown) -> Vec<FindingReport> {
        self.select(shown, |_| true)
    }

    pub fn select(&self, shown: Shown, wanted: impl Fn(&Draft) -> bool) -> Vec<FindingReport> {
        reports(&self.0.lock(), shown, wanted)
    }

    /// The faults that are present in whole filesystems.
    pub fn of_filesystems(&self) -> Vec<Draft> {
        let engine = self.0.lock();
        let present = engine.detectors.findings.shown(Shown::Present, clock::monotonic());
        present
            .filter(|(draft, _)| draft.affected.filesystem.is_some())
            .map(|(draft, _)| draft.clone())
            .collect()
    }

    /// Whether any fault is `wanted`, be it a finding already or not.
    pub fn any(&self, wanted: impl Fn(&Draft) -> bool) -> bool {
        self.0.lock().detectors.findings.drafts().any(wanted)
    }

    /// Takes in all that the judges find now, and what they could not check. Gives how many findings did not fit.
    pub fn replace_judged(&self, drafts: Vec<Draft>, mut unchecked: Vec<Unchecked>) -> usize {
        let mut engine = self.0.lock();
        let left_out = engine.detectors.findings.replace_judged(drafts, Now::read());
        if left_out > 0 {
            unchecked.push(Unchecked::because(format!(
                "{left_out} findings beyond the first {MAX_OPEN} are left out"
            )));
        }
        engine.unchecked = unchecked;
        let before = engine.publisher.hub.seq();
        engine.publish_news();
        if engine.publisher.hub.seq() != before {
            engine.wake_for_news();
        }
        left_out
    }

    /// When the judges must look again, for a fault to become a finding or an alert in time.
    pub fn next_due(&self) -> Option<Monotonic> {
        self.0.lock().detectors.findings.next_due()
    }

    /// The faults that have not lasted long enough to be findings, each with when it will have.
    pub fn unsettled(&self) -> Vec<(Draft, Monotonic)> {
        self.0.lock().detectors.findings.unsettled()
    }

    pub fn open_alerts(&self) -> Vec<AlertReport> {
        let engine = self.0.lock();
        let names = engine.publisher.names.lock();
        engine
            .detectors
            .findings
            .alerts(clock::monotonic())
            .iter()
            .map(|alert| alert.to_report(&names))
            .collect()
    }

    /// Gives each alert from now on as it is raised, and each action of `fix`. There can be one follower.
    pub fn follow_alerts(&self) -> mpsc::Receiver<AlertReport> {
        let (sender, receiver) = mpsc::channel(MAX_OPEN);
        self.0.lock().alert_follower = Some(sender);
        receiver
    }

    /// The NFS servers that the probes have seen to answer nothing.
    pub fn silent_servers(&self) -> Vec<SilentServer> {
        self.0.lock().detectors.silent_servers.list()
    }

    /// The value of fs.mount-max, or zero if it could not be read.
    pub fn mount_max(&self) -> u64 {
        self.0.lock().detectors.settings.mount_max
    }

    /// Changes after each of the loop's regular checks, so that checks outside the engine need no
    /// wake-ups of their own. Every receiver sees every check.
    pub fn regular_checks(&self) -> watch::Receiver<()> {
        self.0.lock().checks.done.subscribe()
    }
}
