//! Compares kubelet's directories with the table, with the pods that have processes, and with what the
//! API server says of them.

use std::{collections::BTreeMap, time::Duration};

use foldhash::HashSet;
use tokio::time::{Instant, sleep};

use super::{
    FILE_PATIENCE,
    report::{Finding, Kind, MOST_LISTED, Report},
};
use crate::{
    answers::Unchecked,
    engine::{Fields, Handle},
    event::{Health, Text},
    health::Prober,
    table::{Table, path},
    units,
    worker::{
        Pool,
        findings::PodDirectory,
        protocol::{FindKubelet, ListPods},
    },
    workload::{Cluster, KnownVolume, Life},
};

/// kubelet unmounts a pod's volumes a moment after its processes have gone, so a fault must still be
/// there after this long.
const SETTLING_TIME: Duration = Duration::from_secs(2);
/// kubelet mounts a new pod's volumes before it has any process, and may take this long over that.
const STARTING_TIME: Duration = Duration::from_secs(120);

/// The findings, each by its kind and the path that it is about.
type Faults = BTreeMap<(Kind, Text), Finding>;

pub async fn examine(
    engine: &Handle,
    workers: &Pool,
    prober: &Prober,
    deadline: Instant,
) -> Report {
    let mut report = Report::default();
    let twice = async {
        let Some((root, first)) = look(engine, workers, prober, deadline).await? else {
            return Ok(());
        };
        report.checked.kubelet_root = Some(root);
        if !first.is_empty() {
            sleep(SETTLING_TIME.min(deadline.saturating_duration_since(Instant::now()))).await;
            let (_, second) = look(engine, workers, prober, deadline).await?.unwrap_or_default();
            report.findings.extend(
                second.into_iter().filter(|(key, _)| first.contains_key(key)).map(|(_, it)| it),
            );
        }
        Ok::<(), String>(())
    };
    if let Err(reason) = twice.await {
        report
            .unchecked
            .push(Unchecked::because(format!("kubelet's pods were not checked: {reason}")));
    }
    report
}

/// Gives kubelet's root and the faults under it, or `None` if no kubelet runs.
async fn look(
    engine: &Handle,
    workers: &Pool,
    prober: &Prober,
    deadline: Instant,
) -> Result<Option<(Text, Faults)>, String> {
    let kubelet = workers.run_until(FindKubelet, deadline).await.map_err(|error| error.reason())?;
    let Some(kubelet) = kubelet else { return Ok(None) };
    if kubelet.mnt_ns != Some(engine.coverage.home_ns) {
        return Err("kubelet is in another mount namespace, or may not be looked at".to_owned());
    }
    let disk = engine.last_table(|table| Some(table.containing(&kubelet.root)?.mount.clone()));
    if disk.and_then(|it| prober.known_trouble(&it)).is_some_and(|it| it.health != Health::ReadOnly)
    {
        return Err(format!("the filesystem of {} does not work", kubelet.root));
    }
    let listing = workers.run_until(
        ListPods(kubelet.root.clone()),
        deadline.min(Instant::now() + 2 * FILE_PATIENCE),
    );
    let pods = listing.await.map_err(|error| error.reason())?;
    let uid_in = |cgroup: &Text| Some(Text::from(engine.workload_in(Some(cgroup)).pod?.uid));
    let running: HashSet<Text> = kubelet.cgroups.iter().filter_map(uid_in).collect();
    let cluster = engine.cluster();
    let faults = engine
        .current_table(Fields::Known, |view| judge(&pods, &running, &cluster, view.table))
        .await;
    Ok(Some((kubelet.root, faults)))
}

/// What the API server says of the pod with this uid, unless its word cannot be relied on.
fn life_of(uid: &str, cluster: &Cluster) -> Option<Life> {
    // A static pod, whose uid has no dashes, runs without the API server. And a node without any pod is
    // more likely one that the API server knows by another name.
    let is_reliable = cluster.is_current && uid.contains('-') && !cluster.pods.is_empty();
    let unknown = Life::Gone(std::time::Instant::now());
    is_reliable.then(|| cluster.pods.get(uid).map_or(unknown, |pod| pod.life))
}

/// `running` has the uids of the pods that have processes.
fn judge(
    pods: &[PodDirectory],
    running: &HashSet<Text>,
    cluster: &Cluster,
    table: &Table,
) -> Faults {
    let (mut faults, mut idle) =
        (Faults::new(), BTreeMap::<&[u8], (Option<Life>, Vec<Text>)>::new());
    for pod in pods {
        let uid = Text::copy(path::components(&pod.path).next_back().unwrap_or_default());
        let life = life_of(&uid.encode(), cluster);
        if running.contains(&uid) || life == Some(Life::Running) {
            // The pod's spec also shows a volume whose directory has been removed.
            let listed = cluster.pods.get(&*uid.encode()).filter(|_| life == Some(Life::Running));
            let listed = listed
                .iter()
                .flat_map(|it| &it.volumes)
                .filter_map(KnownVolume::remote_mount_point);
            let listed =
                listed.map(|below| path::join(&pod.path, path::components(below.as_bytes())));
            let volumes: Vec<Text> = listed.chain(pod.volumes.iter().cloned()).collect();
            for volume in volumes.iter().filter(|volume| table.visible_at(volume).is_none()) {
                let message = format!(
                    "nothing is mounted on {volume}, although its pod runs, so a container that starts now \
                     writes to the node's own disk"
                );
                let remedy = "save what has been written to that directory, and delete the pod so that its \
                              volume is mounted afresh";
                let finding = Finding::new(Kind::Unbacked, message, remedy)
                    .on(vec![volume.clone()], Vec::new());
                faults.insert((Kind::Unbacked, volume.clone()), finding);
            }
        } else if life
            .map_or(pod.has_run || pod.age >= STARTING_TIME, |life| life != Life::Starting)
        {
            idle.insert(&pod.path, (life, Vec::new()));
        }
    }
    for entry in table.select(|_| !idle.is_empty()) {
        let target = &entry.mount.target;
        let pod = path::ancestors(target).find(|above| idle.contains_key(above));
        let targets = pod.and_then(|pod| idle.iter_mut().find(|(path, _)| **path == pod));
        targets.into_iter().for_each(|(_, (_, targets))| targets.push(target.clone()));
    }
    for (directory, (life, mut targets)) in
        idle.into_iter().filter(|(_, (_, targets))| !targets.is_empty())
    {
        let (directory, count) =
            (Text::copy(directory), units::counted(targets.len() as u64, "mount"));
        targets.truncate(MOST_LISTED);
        let (state, caution) = match life {
            Some(Life::Gone(_)) => ("is not in the API server", ""),
            Some(_) => ("has ended or is being deleted", ""),
            None => ("has no process", "if `kubectl get pods` does not show it as starting, "),
        };
        let message =
            format!("the pod of {directory} {state}, and still has {count} under that directory");
        let remedy = format!(
            "{caution}read kubelet's log for why it does not clean up, and unmount these paths; do not \
             delete anything that is still mounted"
        );
        faults.insert(
            (Kind::Orphaned, directory),
            Finding::new(Kind::Orphaned, message, remedy).on(targets, Vec::new()),
        );
    }
    faults
}
