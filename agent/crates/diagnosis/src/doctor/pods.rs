//! Gathers the evidence about kubelet's pods: their directories, their processes and cgroups, and what the
//! API server says of them. `pod_faults` judges it.

use std::time::Duration;

use foldhash::HashSet;
use mountscope_engine::{Fields, Handle};
use mountscope_model::{
    answers::{Unchecked, doctor::Report},
    event::{Health, Text},
};
use mountscope_worker::{
    Pool,
    protocol::{FindKubelet, FindPodCgroups, ListPods},
};
use tokio::time::{Instant, sleep};

use super::{
    FILE_TIMEOUT,
    pod_faults::{Faults, PodEvidence},
};
use crate::health::HealthChecker;

/// kubelet unmounts a pod's volumes a moment after its processes have gone, so a fault must still be
/// there after this long.
const SETTLING_TIME: Duration = Duration::from_secs(2);
pub async fn examine(
    engine: &Handle,
    workers: &Pool,
    checker: &HealthChecker,
    deadline: Instant,
) -> Report {
    let mut report = Report::default();
    let find_lasting_faults = async {
        let Some((root, first)) = find_faults(engine, workers, checker, deadline).await? else {
            return Ok(());
        };
        report.checked.kubelet_root = Some(root);
        if !first.is_empty() {
            if Instant::now() + SETTLING_TIME > deadline {
                return Err("there was no time to see whether what looks wrong lasts".to_owned());
            }
            sleep(SETTLING_TIME).await;
            let (_, second) =
                find_faults(engine, workers, checker, deadline).await?.unwrap_or_default();
            let lasting = second.into_iter().filter(|(key, _)| first.contains_key(key));
            report.findings.extend(lasting.map(|(_, finding)| finding));
        }
        Ok::<(), String>(())
    };
    if let Err(reason) = find_lasting_faults.await {
        report
            .unchecked
            .push(Unchecked::because(format!("kubelet's pods were not checked: {reason}")));
    }
    report
}

/// Gives kubelet's root and the faults under it, or `None` if no kubelet runs.
async fn find_faults(
    engine: &Handle,
    workers: &Pool,
    checker: &HealthChecker,
    deadline: Instant,
) -> Result<Option<(Text, Faults)>, String> {
    let kubelet = workers.run_until(FindKubelet, deadline).await.map_err(|error| error.reason())?;
    let Some(kubelet) = kubelet else { return Ok(None) };
    if kubelet.mnt_ns != Some(engine.coverage().home_ns) {
        return Err("kubelet is in another mount namespace, or may not be looked at".to_owned());
    }
    let disk = engine.last_table(|table| Some(table.containing(&kubelet.root)?.mount.clone()));
    let fault = disk.and_then(|disk| checker.known_fault(&disk));
    if fault.is_some_and(|verdict| verdict.health != Health::ReadOnly) {
        return Err(format!("the filesystem of {} does not work", kubelet.root));
    }
    let listing = workers
        .run_until(ListPods(kubelet.root.clone()), deadline.min(Instant::now() + 2 * FILE_TIMEOUT));
    let directories = listing.await.map_err(|error| error.reason())?;
    let uid_in =
        |cgroup: &Text| Some(Text::from(engine.names().workload_in(Some(cgroup)).pod?.uid));
    let mut evidence = PodEvidence {
        directories,
        running: kubelet.cgroups.iter().filter_map(uid_in).collect(),
        with_cgroup: HashSet::default(),
        cluster: engine.names().cluster(),
    };
    if evidence.needs_cgroups() {
        let uids = workers.run_until(FindPodCgroups, deadline).await;
        evidence.with_cgroup.extend(uids.map_err(|error| error.reason())?);
    }
    let faults = engine.current_table(Fields::Known, |view| evidence.faults(view.table)).await;
    Ok(Some((kubelet.root, faults)))
}
