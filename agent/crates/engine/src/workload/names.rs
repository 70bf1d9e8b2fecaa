//! Lets any task ask for the names of pods and volumes, or add to them, without the engine's lock.

use std::{collections::BTreeSet, path::PathBuf, sync::Arc, time::Duration};

use mountscope_model::event::{Process, Text, Workload};
use parking_lot::{Mutex, MutexGuard};

use super::{Cluster, KubeletNames, Owner, VolumeKey, Workloads};

/// The names of pods, containers, volumes and claims. Clones share them.
#[derive(Clone)]
pub struct Names(Arc<Mutex<Workloads>>);

impl Names {
    /// Starts to follow kubelet's log directories under `pod_logs`.
    pub(crate) fn start(pod_logs: PathBuf) -> Self {
        Self(Arc::new(Mutex::new(Workloads::start(pod_logs))))
    }

    /// Whoever needs the engine's lock too must take that first.
    pub(crate) fn lock(&self) -> MutexGuard<'_, Workloads> {
        self.0.lock()
    }

    /// Every pod whose name is known, once by itself and once with each of its claims.
    pub fn known_owners(&self) -> BTreeSet<Owner> {
        self.lock().known_owners()
    }

    /// Waits until the names of pods have been read for the first time, but only for a moment.
    pub async fn await_pod_names(&self) {
        for _ in 0..100 {
            if self.lock().are_loaded() {
                return;
            }
            tokio::time::sleep(Duration::from_millis(3)).await;
        }
    }

    /// The workload of a process in this cgroup.
    pub fn workload_in(&self, cgroup: Option<&Text>) -> Workload {
        let process = Process { cgroup: cgroup.cloned(), ..Process::default() };
        self.lock().of(None, Some(&process))
    }

    /// The pod, container and volume that a path and the process that mounted it belong to.
    pub fn workload_of(&self, target: &Text, process: Option<&Process>) -> Workload {
        self.lock().of(Some(target), process)
    }

    /// The pods that depend on the mount on `target`.
    pub fn owners_of(&self, target: &Text) -> Vec<Owner> {
        self.lock().owners(target)
    }

    /// What the API server has said. Without `--kubernetes` it is empty, and not current.
    pub fn cluster(&self) -> Arc<Cluster> {
        self.lock().cluster().clone()
    }

    pub fn set_cluster(&self, cluster: Arc<Cluster>) {
        self.lock().set_cluster(cluster);
    }

    /// Takes in what kubelet has said of the volume that is to be published on `target`.
    pub fn add_kubelet_names(&self, target: &Text, given_names: KubeletNames) {
        self.lock().add_kubelet_names(target, given_names);
    }

    /// Waits until there are volume files to read, and gives the paths of some.
    pub async fn unread_volume_files(&self) -> Vec<(VolumeKey, String)> {
        let wanted = self.lock().files_wanted.clone();
        while !self.lock().files.has_unread() {
            wanted.notified().await;
        }
        self.lock().files.take_unread()
    }

    /// Waits until a claim may have gained or lost a mount since the previous wait.
    pub async fn claims_changed(&self) {
        let changed = self.lock().claims_changed.clone();
        changed.notified().await;
    }
}
