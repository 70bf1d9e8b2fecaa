//! What a [`Handle`] answers, and is told, about pods and their volumes.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use super::Handle;
use crate::{
    answers::OpenAlert,
    event::{CallFilter, Health, Process, Text, Workload},
    sinks::{Filter, Numbered, Queue},
    table::{Entry, Uid},
    workload::{Claim, Cluster, Introduction, Owner, VolumeFile, VolumeKey},
};

const ALERT_QUEUE_BYTES: usize = 4 << 20;

impl Handle {
    /// The uids of the pods that have had this name.
    pub fn pods_named(&self, namespace: &str, name: &str) -> Vec<String> {
        self.lock().publisher.workloads.pods_named(namespace, name)
    }

    /// Waits until the names of pods have been read for the first time, but only for a moment.
    pub async fn await_pod_names(&self) {
        for _ in 0..100 {
            if self.lock().publisher.workloads.are_loaded() {
                return;
            }
            tokio::time::sleep(Duration::from_millis(3)).await;
        }
    }

    /// The workload of a process in this cgroup.
    pub fn workload_in(&self, cgroup: Option<&Text>) -> Workload {
        let process = Process { cgroup: cgroup.cloned(), ..Process::default() };
        self.lock().publisher.workloads.of(None, Some(&process))
    }

    /// The pod, container and volume that a path and the process that mounted it belong to.
    pub fn workload_of(&self, target: &Text, process: Option<&Process>) -> Workload {
        self.lock().publisher.workloads.of(Some(target), process)
    }

    /// The pods that depend on the mount on `target`.
    pub fn owners_of(&self, target: &Text) -> Vec<Owner> {
        self.lock().publisher.workloads.owners(target)
    }

    /// What the API server has said. Without `--kubernetes` it is empty, and not current.
    pub fn cluster(&self) -> Arc<Cluster> {
        self.lock().publisher.workloads.cluster().clone()
    }

    pub fn set_cluster(&self, cluster: Arc<Cluster>) {
        self.lock().publisher.workloads.set_cluster(cluster);
    }

    /// Takes in what kubelet has said of the volume that is to be published on `target`.
    pub fn introduce(&self, target: &Text, introduction: Introduction) {
        self.lock().publisher.workloads.introduce(target, introduction);
    }

    /// Has the files read of the CSI volumes that are mounted already. A new mount asks for its own.
    pub fn ask_for_volume_files(&self) {
        let engine = &mut *self.lock();
        let table = engine.keeper.table();
        for mount in table.uids().filter_map(|uid| table.get(uid)) {
            engine.publisher.workloads.ask_for_file(&mount.target);
        }
    }

    /// Waits until there are volume files to read, and gives the paths of some.
    pub async fn unread_volume_files(&self) -> Vec<(VolumeKey, String)> {
        let wanted = self.lock().publisher.workloads.files_wanted.clone();
        while !self.lock().publisher.workloads.files.has_unread() {
            wanted.notified().await;
        }
        self.lock().publisher.workloads.files.take_unread()
    }

    pub fn learn_volume_files(&self, files: Vec<(VolumeKey, VolumeFile)>) {
        let engine = &mut *self.lock();
        engine.publisher.workloads.learn_files(files, engine.keeper.table());
    }

    /// Waits until a claim may have gained or lost a mount since the previous wait.
    pub async fn claims_changed(&self) {
        let changed = self.lock().publisher.workloads.claims_changed.clone();
        changed.notified().await;
    }

    /// Each visible mount of a claim's filesystem.
    pub fn mounts_of_claims(&self) -> Vec<(Claim, Entry)> {
        let engine = self.lock();
        let (table, workloads) = (engine.keeper.table(), &engine.publisher.workloads);
        let of_claim = |uid| {
            let claim = workloads.claim_on(&table.get(uid)?.target)?;
            Some((claim, table.entries_of([uid].into_iter()).pop().filter(|it| !it.covered)?))
        };
        table.uids().filter_map(of_claim).collect()
    }

    /// The health that the open alerts give a mount, if any is about it.
    pub fn health_by_alerts(&self, mount: Uid) -> Option<Health> {
        let engine = self.lock();
        let alerts = engine.diagnosis.alerts_about(engine.keeper.table().get(mount)?);
        alerts.filter_map(|alert| alert.health()).min()
    }

    /// Adds a sink that gets each alert as it is raised.
    pub fn follow_alerts(&self, sink: &'static str) -> Arc<Queue<Numbered>> {
        let filter = Filter { types: Some(vec!["alert"]), ..Filter::new(CallFilter::Notable) };
        self.lock().publisher.hub.add_sink(sink, filter, ALERT_QUEUE_BYTES)
    }

    /// The pods that each of these alerts concerns, in the order of the alerts. Unlike an alert's own
    /// list of pods, these lists have no bound.
    pub fn owners_by_alert(&self, alerts: &[OpenAlert]) -> Vec<BTreeSet<Owner>> {
        let engine = self.lock();
        let (table, workloads) = (engine.keeper.table(), &engine.publisher.workloads);
        let mut by_mounts = BTreeMap::<&str, Vec<Owner>>::new();
        if alerts.iter().any(|open| open.alert.health().is_some()) {
            for mount in table.uids().filter_map(|uid| table.get(uid)) {
                for alert in engine.diagnosis.alerts_about(mount) {
                    by_mounts.entry(&alert.id).or_default().extend(workloads.owners(&mount.target));
                }
            }
        }
        let owners = |OpenAlert { alert, workload, .. }: &OpenAlert| {
            let listed = alert.facts.targets.iter().flatten().chain(&alert.facts.target);
            let mut owners: BTreeSet<Owner> = listed.flat_map(|it| workloads.owners(it)).collect();
            owners.extend(by_mounts.get(&*alert.id).into_iter().flatten().cloned());
            if owners.is_empty() {
                owners.extend(workload.pod.clone().map(Owner::only));
            }
            owners
        };
        alerts.iter().map(owners).collect()
    }
}
