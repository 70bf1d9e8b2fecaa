//! `doctor`: examines every mount in every namespace of the node, and says what is wrong and what fixes it.
//!
//! The checks run side by side against one deadline. Whatever is not done by then is named in the report,
//! so that the absence of a finding always means that something was checked.

mod affected;
mod calls;
mod detached;
mod filesystems;
mod leaks;
mod namespaces;
mod pod_faults;
mod pods;
mod replaced;
mod table_faults;

use std::{cmp::Reverse, collections::BTreeSet, sync::Arc, time::Duration};

use mountscope_engine::{Fields, Handle, workload::Owner};
use mountscope_model::{
    answers::{
        Unchecked,
        doctor::{Finding, Report},
    },
    event::Text,
    table::Entry,
};
use mountscope_sys::procfs::Procfs;
use mountscope_worker::{Pool, protocol::FindNamespaces};
use tokio::{
    sync::Semaphore,
    time::{Instant, timeout_at},
};

use self::namespaces::NamespaceScan;
use crate::health::{CheckOptions, HealthChecker};

/// How long a worker gets for reading the files of kubelet or of a container runtime.
const FILE_TIMEOUT: Duration = Duration::from_millis(750);
const MAX_CONCURRENT_RUNS: usize = 2;
/// The inode of the initial pid namespace, which is the same on every machine.
const INITIAL_PID_NS: u32 = 0xefff_fffc;

/// Whether the engine has been watching the node, so that its alerts can be drawn on.
#[derive(Clone, Copy, Eq, PartialEq)]
pub enum Past {
    Watched,
    Unknown,
}

#[derive(Clone)]
pub struct Doctor {
    engine: Handle,
    workers: Pool,
    checker: HealthChecker,
    procfs: Procfs,
    slots: Arc<Semaphore>,
}

impl Doctor {
    pub fn new(engine: Handle, workers: Pool, checker: HealthChecker, procfs: Procfs) -> Self {
        Self {
            engine,
            workers,
            checker,
            procfs,
            slots: Arc::new(Semaphore::new(MAX_CONCURRENT_RUNS)),
        }
    }

    pub async fn examine(&self, timeout: Duration, past: Past) -> Report {
        let engine = &self.engine;
        let deadline = Instant::now() + timeout;
        let start = async {
            let slot = self.slots.acquire().await;
            if past == Past::Watched {
                // The deletion of a bind's source makes no event.
                engine.reconcile();
            }
            engine.names().await_pod_names().await;
            let table = engine.current_table(Fields::Complete, |view| {
                (view.table.select(|_| true), view.position)
            });
            (slot, table.await, engine.alerts().open())
        };
        let Ok((_slot, (entries, position), alerts)) = timeout_at(deadline, start).await else {
            let unchecked =
                vec![Unchecked::because("the time ran out before anything could be checked")];
            return Report { unchecked, ..Report::default() };
        };
        let began = Instant::now();
        let leaks = async {
            match past {
                Past::Watched => leaks::from_alerts(&alerts),
                Past::Unknown => leaks::by_watching(engine, &entries, began, deadline).await,
            }
        };
        let (mut report, detached, calls, pods, leaks) = tokio::join!(
            self.examine_mounts(&entries, deadline),
            detached::examine(&self.checker.writes, &self.procfs, &entries, deadline),
            calls::examine(engine, &self.workers, &alerts, deadline),
            pods::examine(engine, &self.workers, &self.checker, deadline),
            leaks,
        );
        report.checked.kubelet_root = pods.checked.kubelet_root.clone();
        report.checked.whole_node =
            self.procfs.namespace("self", "pid").is_ok_and(|ns| ns == INITIAL_PID_NS);
        let writes = &self.checker.writes;
        let server_of = |dev| writes.server_of(dev);
        let writes_of = |dev| writes.writes_of(dev);
        detached.add_to(&mut report, server_of, writes_of, &alerts, &entries);
        for part in [calls, pods, leaks] {
            report.findings.extend(part.findings);
            report.unchecked.extend(part.unchecked);
        }
        if position.stale {
            report.unchecked.push(Unchecked::because(
                "the mount table is being reloaded, and may be out of date",
            ));
        }
        finish(&mut report, |target| engine.names().owners_of(target));
        report
    }

    async fn examine_mounts(&self, home: &[Entry], deadline: Instant) -> Report {
        let mut report = Report::default();
        // However many namespaces there are, half of the time is left for asking the filesystems.
        let halfway = Instant::now() + deadline.saturating_duration_since(Instant::now()) / 2;
        let mut scan = NamespaceScan::new(&self.engine, &self.checker, &self.procfs);
        let (namespaces, ()) = tokio::join!(
            self.workers.run_until(FindNamespaces, halfway),
            scan.visit_home(home, &mut report)
        );
        match namespaces {
            Ok(namespaces) => {
                report.unchecked.extend(namespaces.what_is_hidden().map(Unchecked::because));
                scan.visit_containers(namespaces, &self.workers, halfway, &mut report).await;
            }
            Err(error) => report.unchecked.push(Unchecked::because(format!(
                "no container was looked into: {}",
                error.reason()
            ))),
        }
        let NamespaceScan { mut filesystems, faults, .. } = scan;
        let options = CheckOptions { deadline, may_ask: true };
        report.checked.filesystems = filesystems.devices().len();
        filesystems.set_overlays_aside(|dev| self.engine.kernel()?.superblock_state(dev));
        let verdicts = self.checker.examine(&filesystems.to_check(), options).await;
        let faulty = filesystems.report(verdicts, &mut report);
        report.findings.extend(self.engine.last_table(|table| faults.findings(&faulty, table)));
        report
    }
}

/// Names the pods and the claims of each finding, puts the worst first, and says whether all was checked.
fn finish(report: &mut Report, owners_of: impl Fn(&Text) -> Vec<Owner>) {
    for finding in &mut report.findings {
        name_pods(finding, &owners_of);
    }
    report.findings.sort_by_key(|finding| (finding.kind, Reverse(finding.pods.len())));
    report.complete = report.unchecked.is_empty();
}

fn name_pods(finding: &mut Finding, owners_of: impl Fn(&Text) -> Vec<Owner>) {
    let mut pods = BTreeSet::new();
    let mut claims = BTreeSet::new();
    for owner in finding.targets.iter().flat_map(owners_of) {
        pods.insert(owner.pod);
        claims.extend(owner.claim);
    }
    pods.extend(finding.containers.iter().filter_map(|container| container.pod.clone()));
    finding.pods = Vec::from_iter(pods);
    finding.claims = Vec::from_iter(claims);
}

#[cfg(test)]
mod tests {
    use mountscope_model::{
        answers::{
            Claim,
            doctor::{ContainerMount, Kind},
        },
        event::{Level, Pod},
    };

    use super::{Finding, Owner, Report, Text, Unchecked, finish};
    use crate::fixtures::{container, summaries};

    fn finding(kind: Kind, targets: &[&str]) -> Finding {
        let targets = targets.iter().copied().map(Text::from).collect();
        Finding::new(kind, String::new(), "").on(targets, Vec::new())
    }

    /// Takes each letter of a target for a pod that has it mounted through the claim `data`.
    fn owners_of(target: &Text) -> Vec<Owner> {
        let claim = Claim { namespace: "shop".to_owned(), name: "data".to_owned(), uid: None };
        let owner = |letter: char| Owner {
            pod: Pod::unnamed(letter.into()),
            volume: None,
            claim: Some(claim.clone()),
            is_inside: false,
            is_gone: false,
        };
        target.to_string().chars().map(owner).collect()
    }

    fn finished(findings: Vec<Finding>) -> Vec<Finding> {
        let mut report = Report { findings, ..Report::default() };
        finish(&mut report, owners_of);
        report.findings
    }

    #[test]
    fn the_most_severe_kind_comes_first_and_only_the_last_four_are_warnings() {
        #[rustfmt::skip]
        let cases = [
            (Kind::Failed, "failed", Level::Error),
            (Kind::ReadOnly, "read_only", Level::Error),
            (Kind::Stalled, "stalled", Level::Error),
            (Kind::Unresponsive, "unresponsive", Level::Error),
            (Kind::Disconnected, "disconnected", Level::Error),
            (Kind::Stale, "stale", Level::Error),
            (Kind::Full, "full", Level::Error),
            (Kind::Unbacked, "unbacked", Level::Error),
            (Kind::CallStuck, "call_stuck", Level::Error),
            (Kind::Replaced, "replaced", Level::Error),
            (Kind::SourceDeleted, "source_deleted", Level::Warn),
            (Kind::Pileup, "pileup", Level::Warn),
            (Kind::Leak, "leak", Level::Warn),
            (Kind::Orphaned, "orphaned", Level::Warn),
        ];
        let findings = finished(cases.iter().rev().map(|(kind, ..)| finding(*kind, &[])).collect());
        assert_eq!(findings.len(), cases.len());
        for (finding, (_, name, level)) in findings.iter().zip(cases) {
            assert_eq!(serde_json::to_value(finding).unwrap()["kind"], name);
            assert_eq!(finding.level, level, "{name}");
        }
    }

    #[test]
    fn of_one_kind_the_finding_with_more_pods_comes_first() {
        let findings = vec![
            finding(Kind::Full, &["abc"]),
            finding(Kind::Stale, &["a"]),
            finding(Kind::Stale, &["ab"]),
        ];
        assert_eq!(summaries(&finished(findings)), ["stale ab", "stale a", "full abc"]);
    }

    #[test]
    fn a_finding_names_each_pod_and_claim_of_its_mounts_once() {
        let mut finding = finding(Kind::Stale, &["ba", "b"]);
        for uid in ["c", "a"] {
            finding
                .containers
                .push(ContainerMount { pod: Some(Pod::unnamed(uid.to_owned())), ..container(42) });
        }
        let finding = finished(vec![finding]).remove(0);
        assert_eq!(Vec::from_iter(finding.pods.iter().map(|pod| &pod.uid)), ["a", "b", "c"]);
        assert_eq!(Vec::from_iter(finding.claims.iter().map(|claim| &claim.name)), ["data"]);
    }

    #[test]
    fn a_report_is_complete_only_if_nothing_went_unchecked() {
        for (unchecked, complete) in
            [(Vec::new(), true), (vec![Unchecked::because("REASON")], false)]
        {
            let mut report = Report { unchecked, ..Report::default() };
            finish(&mut report, owners_of);
            assert_eq!(report.complete, complete);
        }
    }
}
