//! `doctor`: examines every mount in every namespace of the node, and says what is wrong and what mends it.
//!
//! The checks run side by side against one deadline. Whatever is not done by then is named in the report,
//! so that the absence of a finding always means that something was checked.

mod calls;
mod detached;
mod filesystems;
mod leaks;
mod pods;
mod replaced;
mod report;
mod survey;

use std::{collections::BTreeSet, sync::Arc, time::Duration};

pub use report::{ContainerMount, Finding, Report};
use tokio::{
    sync::Semaphore,
    time::{Instant, timeout_at},
};

use self::{filesystems::Filesystems, survey::Survey};
use crate::{
    answers::Unchecked,
    engine::{Fields, Handle},
    health::{Prober, Terms},
    sys::procfs::Procfs,
    table::Entry,
    worker::{Pool, protocol::FindNamespaces},
    workload::Owner,
};

pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a worker gets for reading the files of kubelet or of a container runtime.
const FILE_PATIENCE: Duration = Duration::from_millis(750);
const EXAMINATIONS_AT_ONCE: usize = 2;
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
    prober: Prober,
    procfs: Procfs,
    slots: Arc<Semaphore>,
}

impl Doctor {
    pub fn new(engine: Handle, workers: Pool, prober: Prober, procfs: Procfs) -> Self {
        Self {
            engine,
            workers,
            prober,
            procfs,
            slots: Arc::new(Semaphore::new(EXAMINATIONS_AT_ONCE)),
        }
    }

    pub async fn examine(&self, timeout: Duration, past: Past) -> Report {
        let (engine, deadline) = (&self.engine, Instant::now() + timeout);
        let start = async {
            let slot = self.slots.acquire().await;
            if past == Past::Watched {
                // The deletion of a bind's source makes no event.
                engine.heal();
            }
            engine.await_pod_names().await;
            let table = engine
                .current_table(Fields::Complete, |it| (it.table.select(|_| true), it.position));
            (slot, table.await, engine.open_alerts())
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
        let (mut report, calls, pods, leaks) = tokio::join!(
            self.examine_mounts(&entries, deadline),
            calls::examine(engine, &self.workers, &alerts, deadline),
            pods::examine(engine, &self.workers, &self.prober, deadline),
            leaks,
        );
        report.checked.kubelet_root = pods.checked.kubelet_root;
        report.checked.whole_node =
            self.procfs.namespace("self", "pid").is_ok_and(|ns| ns == INITIAL_PID_NS);
        report.findings.extend(detached::from_alerts(&alerts, &entries, &report.findings));
        report.findings.extend(calls.findings.into_iter().chain(pods.findings).chain(leaks));
        report.unchecked.extend(calls.unchecked.into_iter().chain(pods.unchecked));
        if position.stale {
            report.unchecked.push(Unchecked::because(
                "the mount table is being reloaded, and may be out of date",
            ));
        }
        report.findings.iter_mut().for_each(|finding| self.name_pods(finding));
        report.findings.sort_by_key(|it| (it.kind, std::cmp::Reverse(it.pods.len())));
        report.complete = report.unchecked.is_empty();
        report
    }

    async fn examine_mounts(&self, home: &[Entry], deadline: Instant) -> Report {
        let mut report = Report::default();
        // However many namespaces there are, half of the time is left for asking the filesystems.
        let halfway = Instant::now() + deadline.saturating_duration_since(Instant::now()) / 2;
        let mut survey = Survey::new(&self.engine, Filesystems::new(&self.prober), &self.procfs);
        let (namespaces, ()) = tokio::join!(
            self.workers.run_until(FindNamespaces, halfway),
            survey.visit_home(home, &mut report)
        );
        match namespaces {
            Ok(namespaces) => {
                report.unchecked.extend(namespaces.what_is_hidden().map(Unchecked::because));
                survey.visit_containers(namespaces, &self.workers, halfway, &mut report).await;
            }
            Err(error) => report.unchecked.push(Unchecked::because(format!(
                "no container was looked into: {}",
                error.reason()
            ))),
        }
        let (Survey { filesystems, faults, .. }, terms) =
            (survey, Terms { deadline, may_probe: true });
        let sick = filesystems.examine(self.engine.kernel.as_ref(), terms, &mut report).await;
        report.findings.extend(self.engine.last_table(|table| faults.findings(&sick, table)));
        report
    }

    fn name_pods(&self, finding: &mut Finding) {
        let owners: Vec<Owner> =
            finding.targets.iter().flat_map(|it| self.engine.owners_of(it)).collect();
        let claims: BTreeSet<_> = owners.iter().filter_map(|owner| owner.claim.clone()).collect();
        let of_containers = finding.containers.iter().filter_map(|it| it.pod.clone());
        let pods: BTreeSet<_> = owners.into_iter().map(|it| it.pod).chain(of_containers).collect();
        finding.claims = Vec::from_iter(claims);
        finding.pods = Vec::from_iter(pods);
    }
}
