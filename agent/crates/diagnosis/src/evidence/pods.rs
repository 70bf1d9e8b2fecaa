//! kubelet's pods: their directories, their processes and their cgroups. [`Pods::life_of`] adds what the API server
//! says of them.

use std::{cmp::Reverse, collections::BTreeMap};

use foldhash::HashSet;
use mountscope_engine::{
    Handle,
    workload::{Cluster, Life, kubelet_root_of},
};
use mountscope_model::{
    event::Text,
    table::{Table, path},
};
use mountscope_sys::clock::{self, Monotonic};
use mountscope_worker::{
    Pool, WorkerError,
    findings::PodDirectory,
    protocol::{FindKubelet, FindPodCgroups, ListPods},
};

use super::gatherer::{Depth, Gather};
use crate::{
    diagnosis::{FILE_TIMEOUT, Reach, WORKER_TIMEOUT},
    health::{Fault, HealthChecker},
};

/// kubelet mounts a new pod's volumes before it has any process, and may take this long over that.
const STARTING_TIME: std::time::Duration = std::time::Duration::from_secs(120);
/// kubelet's root is told from this many of the pods' mounts.
const SAMPLE: usize = 200;

#[derive(Clone, Default)]
pub struct Pods {
    /// kubelet's root directory, if a kubelet runs.
    pub root: Option<Text>,
    pub directories: Vec<PodDirectory>,
    /// The uids of the pods that have processes.
    pub running: HashSet<Text>,
    /// The uids of the pods that have a cgroup. This is left empty unless [`Self::needs_cgroups`].
    pub with_cgroup: HashSet<Text>,
    pub seen: Monotonic,
    /// Why the latest look has failed. The rest is then from the one before.
    pub failure: Option<String>,
}

impl Pods {
    /// Whether there is a pod of which only its cgroup can tell whether it is over.
    pub fn needs_cgroups(&self, cluster: &Cluster) -> bool {
        self.directories.iter().any(|pod| {
            !self.has_process(pod) && Self::life_of(pod, cluster).is_none() && !is_ending(pod)
        })
    }

    pub fn has_process(&self, pod: &PodDirectory) -> bool {
        self.running.contains(&uid_of(pod))
    }

    /// What the API server says of a pod, unless its word cannot be relied on.
    pub fn life_of(pod: &PodDirectory, cluster: &Cluster) -> Option<Life> {
        let uid = uid_of(pod);
        // A static pod, whose uid has no dashes, runs without the API server. And a node without any pod is
        // more likely one that the API server knows by another name.
        let is_reliable = cluster.is_current && uid.contains(&b'-') && !cluster.pods.is_empty();
        let unknown = Life::Gone(std::time::Instant::now());
        is_reliable.then(|| cluster.pods.get(&*uid.encode()).map_or(unknown, |pod| pod.life))
    }

    /// Whether a pod has ended or gone.
    ///
    /// Under CRI-O a pod has no process while its containers wait to be restarted, so its cgroup is a sign of
    /// life. But kubelet removes that only after the last volume, so a pod whose unmount fails keeps it too.
    pub fn is_over(&self, pod: &PodDirectory, cluster: &Cluster) -> bool {
        let has_cgroup = self.with_cgroup.contains(&uid_of(pod));
        let seems_over =
            is_ending(pod) || (!has_cgroup && (pod.has_run || pod.age >= STARTING_TIME));
        let life = Self::life_of(pod, cluster);
        !self.has_process(pod)
            && life.map_or(seems_over, |life| !matches!(life, Life::Starting | Life::Running))
    }
}

pub fn uid_of(pod: &PodDirectory) -> Text {
    Text::copy(path::components(&pod.path).next_back().unwrap_or_default())
}

/// Whether kubelet has begun to take the pod's volumes away. Before a pod's first container has run, an
/// empty directory may instead be from a volume that could not be set up.
fn is_ending(pod: &PodDirectory) -> bool {
    pod.has_run && pod.has_lost_local_volumes
}

pub struct PodReader {
    pub engine: Handle,
    pub workers: Pool,
    pub checker: HealthChecker,
    pub reach: Reach,
    pub has_failed: bool,
}

#[derive(Debug, thiserror::Error)]
enum PodsError {
    #[error("{}", .0.reason())]
    Worker(#[from] WorkerError),
    #[error(
        "kubelet is in another mount namespace, whose pods do not show in this one, or may not be looked at"
    )]
    Elsewhere,
    #[error("the filesystem of {0} does not work")]
    SickDisk(Text),
}

impl Gather for PodReader {
    type Evidence = Pods;

    async fn gather(&mut self, depth: Depth, previous: &Pods) -> Option<Pods> {
        let result = self.read(previous.root.clone()).await;
        self.has_failed = matches!(result, Err(PodsError::Worker(_)));
        Some(match result {
            Ok(pods) => pods,
            Err(PodsError::Elsewhere) if self.reach == Reach::Home && depth < Depth::Everything => {
                Pods::default()
            }
            Err(error) => Pods {
                failure: Some(format!("kubelet's pods were not checked: {error}")),
                ..previous.clone()
            },
        })
    }

    fn has_failed(&self) -> bool {
        self.has_failed
    }
}

impl PodReader {
    async fn read(&self, known_root: Option<Text>) -> Result<Pods, PodsError> {
        let Self { engine, workers, .. } = self;
        let seen = clock::monotonic();
        let job = FindKubelet { roots: engine.last_table(roots_in), known_root };
        let Some(kubelet) = workers.run_for(job, WORKER_TIMEOUT).await? else {
            return Ok(Pods::default());
        };
        let root = kubelet.root.ok_or(PodsError::Elsewhere)?;
        let disk = engine.last_table(|table| Some(table.containing(&root)?.mount.clone()));
        let verdict = disk.and_then(|disk| self.checker.known_fault(&disk));
        if verdict.is_some_and(|verdict| !verdict.faults.iter().all(Fault::allows_lookups)) {
            return Err(PodsError::SickDisk(root));
        }
        let directories = workers.run_for(ListPods(root.clone()), 4 * FILE_TIMEOUT).await?;
        let uid_in =
            |cgroup: &Text| Some(Text::from(engine.names().workload_in(Some(cgroup)).pod?.uid));
        let running = kubelet.cgroups.iter().filter_map(uid_in).collect();
        let mut pods = Pods { root: Some(root), directories, running, seen, ..Pods::default() };
        if pods.needs_cgroups(&engine.names().cluster()) {
            pods.with_cgroup.extend(workers.run_for(FindPodCgroups, WORKER_TIMEOUT).await?);
        }
        Ok(pods)
    }
}

/// The directories under which the table has pods' volumes. That with the most comes first, and then the shortest,
/// since propagation repeats them all in the root of a driver's container.
fn roots_in(table: &Table) -> Vec<Text> {
    let mut counts = BTreeMap::<Text, usize>::new();
    for root in
        table.entries().filter_map(|entry| kubelet_root_of(&entry.mount.target)).take(SAMPLE)
    {
        *counts.entry(root).or_default() += 1;
    }
    let mut roots = Vec::from_iter(counts);
    roots.sort_by_key(|(root, count)| (Reverse(*count), root.len()));
    roots.into_iter().map(|(root, _)| root).collect()
}
