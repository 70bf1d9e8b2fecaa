//! `doctor`: gathers all the evidence afresh, and gives the findings that follow from it.
//!
//! The gathering runs side by side against one deadline. Whatever is not done by then is named in the report,
//! so that the absence of a finding always means that something was checked.

use std::{sync::atomic::Ordering, time::Duration};

use foldhash::{HashMap, HashSet};
use mountscope_engine::{
    Fields, View,
    findings::{Draft, FindingReport, Id, Shown},
};
use mountscope_model::{
    answers::{Unchecked, doctor::Checked},
    event::{CallSource, FindingKind, Health},
    table::{Dev, Uid},
    units,
};
use mountscope_sys::clock;
use tokio::time::{Instant, sleep, timeout_at};

use crate::{
    Diagnosis,
    evidence::{filesystems::Pace, gatherer::Depth, leaks},
    health::CheckOptions,
};

/// How often a fault is looked at again while it is too young to be a finding.
const SETTLING_CHECK_PERIOD: Duration = Duration::from_millis(100);

/// Filesystems of unknown health, each with the mounts that it had in the home namespace. Those tell it from a later
/// filesystem with the same number.
type Unknown = HashMap<Dev, Vec<Uid>>;

/// The result of an examination.
#[derive(Default)]
pub struct Examination {
    /// The worst comes first.
    pub findings: Vec<FindingReport>,
    pub unchecked: Vec<Unchecked>,
    pub checked: Checked,
}

impl Diagnosis {
    /// Examines every mount in every namespace of the node.
    pub async fn examine(&self, timeout: Duration) -> Examination {
        let engine = &self.engine;
        let deadline = Instant::now() + timeout;
        let is_monitored = self.is_monitored.load(Ordering::Relaxed);
        let start = async {
            let slot = self.examinations.acquire().await;
            if is_monitored {
                // The rename of a directory above a mount makes no event.
                engine.reconcile();
            }
            engine.names().await_pod_names().await;
            engine.current_table(Fields::Complete, |_| ()).await;
            slot
        };
        let Ok(_slot) = timeout_at(deadline, start).await else {
            let unchecked =
                vec![Unchecked::because("the time ran out before anything could be checked")];
            return Examination { unchecked, ..Examination::default() };
        };
        let leaks = async {
            if is_monitored { Ok(Vec::new()) } else { leaks::watch(engine, deadline).await }
        };
        let ((has_containers, unknown), mut unchecked, writes, leaks) = tokio::join!(
            self.examine_filesystems(deadline),
            self.gather_pods_and_calls(deadline),
            self.checker.writes.search(&self.procfs, deadline),
            leaks
        );
        unchecked.extend(
            (!has_containers).then(|| {
                Unchecked::because("the time ran out before all containers had been read")
            }),
        );
        unchecked.extend(writes.err().map(Unchecked::because));
        match leaks {
            Ok(leaks) => *self.watched_leaks.lock() = leaks,
            Err(undecided) => unchecked.extend(undecided),
        }
        unchecked.extend(self.settle(deadline, |_| true).await);
        unchecked.extend(self.await_symptoms(deadline, |_| true).await);
        let is_stale = self.look_at_current_table(deadline).await;
        if !self.refresh_causes(Depth::Everything, [], deadline).await {
            unchecked.push(Unchecked::because(
                "the time ran out before all block devices had been read",
            ));
        }
        if let left_out @ 1.. = self.judge() {
            unchecked.push(Unchecked::because(format!("{left_out} further findings are left out")));
        }
        // A server that counted as silent while the symptoms were watched may have answered somebody since.
        if !is_monitored && unchecked.is_empty() {
            unchecked = self.by_reason(self.slow_to_answer(|_| true));
        }
        unchecked.extend(is_stale.then(|| {
            Unchecked::because("the mount table is being reloaded, and may be out of date")
        }));
        let unchecked =
            [self.unknown_health(unknown, deadline).await, self.failures(), unchecked].concat();
        Examination {
            findings: engine.findings().list(Shown::Present),
            unchecked,
            checked: self.counts(),
        }
    }

    /// The findings that need no health check, and those that the monitor has.
    pub async fn examine_without_asking(&self, timeout: Duration) -> Examination {
        let unchecked = self.catch_up(Instant::now() + timeout, |_| true, Some(|_| true)).await;
        Examination {
            findings: self.engine.findings().list(Shown::Present),
            unchecked: [self.failures(), unchecked].concat(),
            checked: self.counts(),
        }
    }

    /// Brings the findings up to date without sending a health check, and waits for those that are `wanted` to settle.
    /// A daemon has little to do for that. Gives what could not be seen of the symptoms of the `watched` filesystems.
    pub(crate) async fn catch_up(
        &self,
        deadline: Instant,
        wanted: impl Fn(&Draft) -> bool,
        watched: Option<impl Fn(Dev) -> bool>,
    ) -> Vec<Unchecked> {
        if !self.is_monitored.load(Ordering::Relaxed) {
            tokio::join!(
                self.containers.refresh(Depth::Everything, deadline),
                self.pods.refresh(Depth::Everything, deadline)
            );
            self.poll_all().await;
            self.settle(deadline, wanted).await;
        }
        let mut unchecked = Vec::new();
        if let Some(watched) = watched {
            unchecked = self.await_symptoms(deadline, &watched).await;
            let suspects = Vec::from_iter(
                self.filesystems.lock().backings.keys().copied().filter(|dev| watched(*dev)),
            );
            if !self.refresh_causes(Depth::Routine, suspects, deadline).await {
                unchecked.push(Unchecked::because(
                    "the time ran out before its block devices had been read",
                ));
            }
        }
        self.poll_all().await;
        self.judge();
        unchecked
    }

    pub(crate) async fn poll_all(&self) {
        self.look_at_changes().await;
        for pace in [Pace::Often, Pace::Seldom] {
            self.filesystems.lock().poll(pace, &self.procfs);
        }
        self.look_at_outdated().await;
    }

    /// Gives whether the table may be out of date.
    async fn look_at_current_table(&self, deadline: Instant) -> bool {
        let table = timeout_at(
            deadline,
            self.engine.current_table(Fields::Known, |view| view.position.stale),
        )
        .await;
        self.poll_all().await;
        table.unwrap_or(true)
    }

    /// Gives whether all containers were read, and the filesystems whose health it has left unknown.
    async fn examine_filesystems(&self, deadline: Instant) -> (bool, Unknown) {
        // However many namespaces there are, half of the time is left for asking the filesystems.
        let halfway = Instant::now() + deadline.saturating_duration_since(Instant::now()) / 2;
        self.filesystems.lock().sweep();
        let (has_containers, ()) =
            tokio::join!(self.containers.refresh(Depth::Everything, halfway), self.poll_all());
        self.look_at_changes().await;
        let (parts, mut unknown) = {
            let filesystems = self.filesystems.lock();
            let parts = filesystems.to_check(&filesystems.needing_examination(), |_| true);
            let all = filesystems
                .unknown()
                .map(|(dev, _)| dev)
                .chain(parts.iter().map(|part| part.mount.dev));
            let mut unknown: Unknown = self
                .engine
                .last_table(|table| all.map(|dev| (dev, table.of_dev(dev).collect())).collect());
            unknown.retain(|dev, mounts| {
                !mounts.is_empty() || filesystems.containers.has(*dev) || filesystems.is_layer(*dev)
            });
            (parts, unknown)
        };
        let verdicts =
            self.checker.examine(&parts, CheckOptions::for_a_person(deadline, true)).await;
        let mut known: HashSet<Dev> = parts.iter().map(|part| part.mount.dev).collect();
        for (part, _) in
            parts.iter().zip(verdicts).filter(|(_, verdict)| verdict.health() == Health::Unknown)
        {
            known.remove(&part.mount.dev);
        }
        unknown.retain(|dev, _| !known.contains(dev));
        (has_containers, unknown)
    }

    async fn gather_pods_and_calls(&self, deadline: Instant) -> Vec<Unchecked> {
        let coverage = self.engine.coverage();
        // Probes that see every namespace miss only the calls that the monitor has found at its start.
        let has_searched = self.sleeping_calls.latest().seen != clock::Monotonic::ZERO;
        let are_calls_known =
            has_searched && coverage.call_source != CallSource::None && !coverage.home_only;
        let calls = async {
            are_calls_known && self.sleeping_calls.latest().calls.is_empty()
                || self
                    .sleeping_calls
                    .refresh(
                        if are_calls_known { Depth::Routine } else { Depth::Everything },
                        deadline,
                    )
                    .await
        };
        let (has_pods, has_calls) =
            tokio::join!(self.pods.refresh(Depth::Everything, deadline), calls);
        let missing = [
            (has_pods, "kubelet's pods could be checked"),
            (has_calls, "stuck mount calls could be ruled out"),
        ];
        missing
            .into_iter()
            .filter(|(is_done, _)| !is_done)
            .map(|(_, what)| Unchecked::because(format!("the time ran out before {what}")))
            .collect()
    }

    /// Watches the faults that are too young to be findings, until each has lasted or has gone.
    async fn settle(&self, deadline: Instant, wanted: impl Fn(&Draft) -> bool) -> Vec<Unchecked> {
        self.look_at_changes().await;
        self.judge();
        let mut unsettled = self.engine.findings().unsettled();
        // A busy node always has some that are newer still, and those are not waited for.
        let awaited: HashSet<Id> = unsettled
            .iter()
            .filter(|(draft, _)| wanted(draft))
            .map(|(draft, _)| draft.id)
            .collect();
        loop {
            unsettled.retain(|(draft, _)| awaited.contains(&draft.id));
            if unsettled.is_empty() {
                return Vec::new();
            }
            if Instant::now() + SETTLING_CHECK_PERIOD >= deadline {
                let reason = |draft: &Draft| {
                    format!(
                        "there was no time to see whether what looks like `{}` lasts",
                        draft.kind
                    )
                };
                let places = |(draft, _): &(Draft, _)| {
                    (reason(draft), draft.affected.host_paths().next().cloned().unwrap_or_default())
                };
                return Unchecked::grouped(unsettled.iter().map(places));
            }
            sleep(SETTLING_CHECK_PERIOD).await;
            let is_due = |kinds: &[FindingKind]| {
                unsettled
                    .iter()
                    .any(|(draft, due)| kinds.contains(&draft.kind) && *due <= clock::monotonic())
            };
            if is_due(&[FindingKind::Unbacked, FindingKind::Orphaned]) {
                self.pods.refresh(Depth::Everything, deadline).await;
            }
            if unsettled.iter().any(|(draft, _)| draft.kind == FindingKind::CallStuck) {
                self.sleeping_calls.refresh(Depth::Routine, deadline).await;
            }
            self.look_at_current_table(deadline).await;
            self.judge();
            unsettled = self.engine.findings().unsettled();
        }
    }

    /// Those of the `unknown` filesystems that are still there, and of which still nothing is known.
    async fn unknown_health(&self, mut unknown: Unknown, deadline: Instant) -> Vec<Unchecked> {
        if !unknown.is_empty() {
            let drop_unmounted = |view: &View<'_>| {
                unknown.retain(|dev, mounts| match &mounts[..] {
                    [] => view.table.of_dev(*dev).next().is_none(),
                    mounts => mounts.iter().any(|uid| view.table.get(*uid).is_some()),
                });
            };
            let _ = timeout_at(deadline, self.engine.current_table(Fields::Known, drop_unmounted))
                .await;
        }
        let reasons = || {
            let filesystems = self.filesystems.lock();
            let left = filesystems.unknown().filter(|(dev, _)| unknown.contains_key(dev));
            left.filter_map(|(_, unwell)| unwell.verdict.unknown.clone().zip(unwell.path.clone()))
                .collect::<Vec<_>>()
        };
        // A container may have exited since it was read.
        if reasons().iter().any(|(_, path)| path.starts_with(b"/proc/"))
            && self.containers.refresh(Depth::Everything, deadline).await
        {
            self.look_at_changes().await;
        }
        Unchecked::grouped(reasons())
    }

    fn counts(&self) -> Checked {
        let containers = self.containers.latest();
        let mut namespaces = HashSet::default();
        let first_views =
            containers.all.iter().filter(|container| namespaces.insert(container.view.mnt_ns));
        let in_containers: usize = first_views.map(|container| container.size).sum();
        self.engine.last_table(|table| Checked {
            mounts: table.len() + in_containers,
            filesystems: table
                .filesystems()
                .chain(containers.filesystems())
                .collect::<HashSet<_>>()
                .len(),
            namespaces: namespaces.len() + 1,
            whole_node: self.sees_all_processes,
            kubelet_root: self.pods.latest().root.clone(),
            watched_ns: (self.charger.is_some() && !self.is_monitored.load(Ordering::Relaxed))
                .then(|| units::nanoseconds(clock::monotonic() - self.started)),
        })
    }
}
