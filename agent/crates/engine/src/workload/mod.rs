//! Says which pod, container and volume an event concerns.
//!
//! Paths and cgroups give the ids. The names come from kubelet's log files and volume files, so no API
//! server is needed. With `--kubernetes`, what that has said fills the gaps and adds the claims.

mod cluster;
mod directory;
mod kubelet_names;
mod names;
mod paths;
mod volume_files;

use std::{borrow::Cow, collections::BTreeSet, path::PathBuf, sync::Arc};

pub use cluster::{Backing, Cluster, KnownPod, KnownVolume, Life, digest_of};
pub use kubelet_names::KubeletNames;
pub use mountscope_model::event::Claim;
use mountscope_model::{
    event::{Container, Event, Payload, Pod, Process, Text, Volume, Workload},
    kubelet::{VolumeFile, ids},
    table::{Table, path},
};
pub use names::Names;
use tokio::sync::Notify;
pub use volume_files::Key as VolumeKey;

use self::{
    cluster::User,
    directory::{LoggedNames, SharedNames},
    kubelet_names::KubeletNamesByVolume,
    paths::{Clues, Role, VolumeClues},
    volume_files::VolumeFiles,
};

pub const DEFAULT_POD_LOGS: &str = "/var/log/pods";

pub(crate) struct Workloads {
    names: Arc<SharedNames>,
    cluster: Arc<Cluster>,
    pub files: VolumeFiles,
    kubelet_names: KubeletNamesByVolume,
    latest: Option<Annotation>,
    /// Is notified when there are volume files to read.
    pub files_wanted: Arc<Notify>,
    /// Is notified when a claim may have gained or lost a mount.
    pub claims_changed: Arc<Notify>,
}

/// An event's workload, with all that it was worked out from. A call and its changes share one.
struct Annotation {
    target: Option<Text>,
    cgroup: Option<Text>,
    names: Arc<LoggedNames>,
    workload: Arc<Workload>,
}

/// A pod that depends on a mount, with the volume and the claim through which it does.
#[derive(Clone, Eq, Ord, PartialEq, PartialOrd)]
pub struct Owner {
    pub pod: Pod,
    pub volume: Option<String>,
    pub claim: Option<Claim>,
    /// Whether the mount is not the volume's own, but another one inside it.
    pub is_inside: bool,
    /// Whether the API server has deleted the pod.
    pub is_gone: bool,
}

impl Owner {
    /// A pod that is concerned through none of its volumes.
    pub fn only(pod: Pod) -> Self {
        Self { pod, volume: None, claim: None, is_inside: false, is_gone: false }
    }
}

/// kubelet's root directory, if this is the path of a pod's volume under it.
pub fn kubelet_root_of(target: &Text) -> Option<Text> {
    let text = readable(target)?;
    let Clues { pod: Some(_), volume: Some(volume), .. } = paths::read(&text) else { return None };
    (volume.role != Role::Device)
        .then(|| path::join(b"/", path::components(target).take(volume.root_depth)))
}

/// kubelet's directory of the pod that a path lies in, and that pod's uid.
pub fn pod_directory_of(path: &[u8]) -> Option<(&[u8], &str)> {
    let with_uid = |directory| {
        let mut names = path::components(directory).rev();
        let uid = names.next().filter(|name| ids::is_pod_uid(name))?;
        (names.next()? == b"pods").then_some((directory, str::from_utf8(uid).ok()?))
    };
    path::ancestors(path).filter_map(with_uid).last()
}

/// One of kubelet's directories for a volume.
pub struct VolumePath {
    /// The directory on which the volume is, or is to be, mounted.
    pub root: Text,
    /// The uid of the pod in whose directory it is. A staging directory has none.
    pub pod: Option<String>,
    /// Whether it is kubelet's bind of a part of the volume, for one container.
    pub is_sub_path: bool,
    /// Whether it is a ConfigMap, a Secret or the like.
    pub holds_settings: bool,
    /// Whether it is meant to have a mount, unlike an `emptyDir`.
    pub needs_mount: bool,
}

/// The directory of the volume that a path is, or lies in.
pub fn volume_path(path: &Text) -> Option<VolumePath> {
    let text = readable(path)?;
    let Clues { pod, volume, .. } = paths::read(&text);
    let volume = volume.filter(|volume| volume.role != Role::Device)?;
    let names = path::components(path);
    // Those are `pods/UID/volumes/PLUGIN/NAME`, and for CSI or a subPath one or two more.
    let depth = match (pod, volume.plugin) {
        (Some(_), Some("kubernetes.io~csi") | None) => volume.root_depth + 6,
        (Some(_), Some(_)) => volume.root_depth + 5,
        (None, _) => path::components(path)
            .position(|name| name == b"globalmount")
            .map_or(usize::MAX, |last| last + 1),
    };
    let plugin = volume.plugin.and_then(|plugin| plugin.strip_prefix("kubernetes.io~"));
    let holds_settings =
        matches!(plugin, Some("configmap" | "downward-api" | "projected" | "secret"));
    Some(VolumePath {
        is_sub_path: pod.is_some() && volume.plugin.is_none(),
        holds_settings,
        needs_mount: !holds_settings && plugin != Some("empty-dir"),
        root: path::join(b"/", names.take(depth)),
        pod: pod.map(str::to_owned),
    })
}

/// A target as text, unless it can be seen at once to tell nothing.
fn readable(target: &Text) -> Option<Cow<'_, str>> {
    paths::may_hold_clues(target).then(|| String::from_utf8_lossy(target))
}

impl Workloads {
    pub fn start(pod_logs: PathBuf) -> Self {
        let names = Arc::default();
        if let Err(error) = directory::watch(pod_logs, Arc::downgrade(&names)) {
            tracing::warn!(
                "events will show pods' uids but not their names: cannot start a thread: {error}"
            );
        }
        Self {
            names,
            cluster: Arc::default(),
            files: VolumeFiles::default(),
            kubelet_names: KubeletNamesByVolume::default(),
            latest: None,
            files_wanted: Arc::default(),
            claims_changed: Arc::default(),
        }
    }

    pub fn are_loaded(&self) -> bool {
        self.names.lock().are_loaded
    }

    pub fn cluster(&self) -> &Arc<Cluster> {
        &self.cluster
    }

    pub fn set_cluster(&mut self, cluster: Arc<Cluster>) {
        (self.cluster, self.latest) = (cluster, None);
        self.claims_changed.notify_one();
    }

    /// Takes in what kubelet has said of the volume that is to be published on `target`.
    pub fn add_kubelet_names(&mut self, target: &Text, given_names: KubeletNames) {
        let Some(text) = readable(target) else { return };
        let Clues { pod: Some(uid), volume: Some(volume), .. } = paths::read(&text) else { return };
        if let Some(key) = VolumeKey::of(Some(uid), &volume) {
            self.kubelet_names.add(uid, key, given_names);
            self.latest = None;
        }
    }

    /// Has the file of the CSI volume on `target` read, if that is one.
    pub fn ask_for_file(&mut self, target: &Text) {
        let Some(text) = readable(target) else { return };
        let Clues { pod, volume: Some(volume), .. } = paths::read(&text) else { return };
        if let Some(key) = VolumeKey::of(pod, &volume).filter(|_| volume.is_csi())
            && self.files.ask_for(key, target)
        {
            self.files_wanted.notify_one();
        }
    }

    /// Takes in the files that have been read, and now and then forgets those of unmounted volumes.
    pub fn learn_files(&mut self, files: Vec<(VolumeKey, VolumeFile)>, table: &Table) {
        if !files.is_empty() {
            self.latest = None;
            self.claims_changed.notify_one();
        }
        files.into_iter().for_each(|(key, file)| self.files.learn(key, file));
        if self.files.is_untidy() {
            let key_of = |uid| {
                let text = readable(&table.get(uid)?.target)?;
                let clues = paths::read(&text);
                VolumeKey::of(clues.pod, &clues.volume?)
            };
            self.files.keep_only(&table.uids().filter_map(key_of).collect());
        }
    }

    /// Every pod whose name is known, once by itself and once with each of its claims.
    pub fn known_owners(&self) -> BTreeSet<Owner> {
        let logged: Vec<String> = self.names.lock().pods.keys().cloned().collect();
        let uids = logged.into_iter().chain(self.cluster.pods.keys().cloned());
        let mut owners: BTreeSet<Owner> = uids.map(|uid| Owner::only(self.pod(uid))).collect();
        for (uid, pod) in &self.cluster.pods {
            owners.extend(pod.volumes.iter().map(|volume| self.owner_by_spec(uid, pod, volume)));
        }
        owners
    }

    /// The volume that a pod's spec puts on this path in its containers, if that is only one.
    pub fn owner_of_mount_path(&self, uid: &str, path: &Text) -> Option<Owner> {
        let pod = self.cluster.pods.get(uid)?;
        let mut volumes = pod.volumes.iter().filter(|volume| volume.mount_paths.contains(path));
        let volume = volumes.next().filter(|_| volumes.next().is_none())?;
        Some(self.owner_by_spec(uid, pod, volume))
    }

    fn owner_by_spec(&self, uid: &str, pod: &KnownPod, volume: &KnownVolume) -> Owner {
        Owner {
            volume: volume.name.clone(),
            claim: volume.claim.clone(),
            is_gone: pod.is_gone(),
            ..Owner::only(self.pod(uid.to_owned()))
        }
    }

    pub fn annotate(&mut self, event: &mut Event) {
        // These come with their names.
        if matches!(
            event.body.payload,
            Payload::Alert { .. } | Payload::AlertCleared { .. } | Payload::Fix { .. }
        ) {
            return;
        }
        let target = event.body.payload.target();
        if matches!(event.body.payload, Payload::VolumeStep { .. }) {
            // The tool runs in a driver's pod, which is never the one that waits for it.
            let mut workload = self.of(target, None);
            if let [only] = &target.map(|target| self.owners(target)).unwrap_or_default()[..] {
                workload.pod = Some(only.pod.clone());
            }
            event.body.workload = workload.into();
            return;
        }
        let process = event.body.process.as_deref();
        let cgroup = process.and_then(|process| process.cgroup.as_ref());
        let names = self.names.lock().clone();
        let still_holds = |latest: &Annotation| {
            (latest.target.as_ref(), latest.cgroup.as_ref()) == (target, cgroup)
                && Arc::ptr_eq(&latest.names, &names)
        };
        let latest = self.latest.take().filter(still_holds).unwrap_or_else(|| Annotation {
            workload: self.of(target, process).into(),
            target: target.cloned(),
            cgroup: cgroup.cloned(),
            names,
        });
        event.body.workload = self.latest.insert(latest).workload.clone();

        let Some(volume) = &event.body.workload.volume else { return };
        if volume.claim.is_some() && event.body.payload.change().is_some() {
            self.claims_changed.notify_one();
        }
        if let Payload::MountAdded(added) = &event.body.payload
            && volume.plugin.as_deref() == Some("csi")
        {
            self.ask_for_file(&added.mount.target);
        }
    }

    /// The workload that a mount on `target` by `process` belongs to. What the target names wins,
    /// because kubelet and CSI drivers mount on behalf of other pods.
    pub fn of(&self, target: Option<&Text>, process: Option<&Process>) -> Workload {
        let in_target = |text: Cow<'_, str>| {
            let Clues { pod, container_id, container_name, volume } = paths::read(&text);
            let [id, name] = [container_id, container_name].map(|text| text.map(str::to_owned));
            self.named(Workload {
                pod: pod.map(|uid| Pod::unnamed(uid.to_owned())),
                container: (id.is_some() || name.is_some()).then_some(Container { id, name }),
                volume: volume.map(|clues| self.volume(pod, &clues).0),
            })
        };
        let mut found = target.and_then(readable).map(in_target).unwrap_or_default();
        let cgroup = process.and_then(|process| process.cgroup.as_ref());
        let cgroup = cgroup.filter(|cgroup| ids::may_hold_id(cgroup));
        let Some(caller) = cgroup.map(|cgroup| self.named(ids::in_cgroup(cgroup))) else {
            return found;
        };
        let id = |workload: &Workload| {
            workload.container.as_ref().and_then(|container| container.id.clone())
        };
        let is_callers = match found.pod {
            Some(_) => found.pod == caller.pod,
            // A staged volume has no one pod, and is certainly not the driver's.
            None => {
                found.volume.is_none() && (found.container.is_none() || id(&found) == id(&caller))
            }
        };
        if is_callers {
            found.pod = caller.pod;
            found.container = found.container.or(caller.container);
        }
        found
    }

    /// The pods that depend on the mount on `target`. A staged volume can have several.
    pub fn owners(&self, target: &Text) -> Vec<Owner> {
        let Some(text) = readable(target) else { return Vec::new() };
        let clues = paths::read(&text);
        let (volume, users) =
            clues.volume.map(|volume| self.volume(clues.pod, &volume)).unwrap_or_default();
        let is_inside = clues.volume.is_some_and(|volume| volume.role == Role::Inside);
        let owner = |pod| Owner { volume: volume.name.clone(), is_inside, ..Owner::only(pod) };
        if users.is_empty() {
            // kubelet may have named the claim to our CSI plugin.
            let with_claim = |pod: Pod| {
                let names = pod.namespace.clone().zip(volume.claim.clone()).filter(|_| !is_inside);
                Owner {
                    claim: names.map(|(namespace, name)| Claim { namespace, name, uid: None }),
                    ..owner(pod)
                }
            };
            return Vec::from_iter(self.of(Some(target), None).pod.map(with_claim));
        }
        let of_user = |User { uid, is_gone, volume }: User<'_>| {
            let is_concerned =
                |claim: &Claim| !(is_inside || is_gone && self.cluster.has_replaced(claim));
            Owner {
                claim: volume.claim.clone().filter(is_concerned),
                is_gone,
                ..owner(self.pod(uid.to_owned()))
            }
        };
        users.into_iter().map(of_user).collect()
    }

    /// The claim whose filesystem is mounted on `target`, unless its pods have gone and its name may be
    /// another claim's by now. This is quick, so it can be asked of every mount.
    pub fn claim_on(&self, target: &Text) -> Option<Claim> {
        let text = readable(target)?;
        let Clues { pod, volume, .. } = paths::read(&text);
        let volume =
            volume.filter(|volume| matches!(volume.role, Role::Published | Role::Staged))?;
        self.users(pod, &volume).first().filter(|user| !user.is_gone)?.volume.claim.clone()
    }

    /// The pods that the API server knows to use a volume.
    fn users(&self, pod: Option<&str>, clues: &VolumeClues<'_>) -> Vec<User<'_>> {
        let users = self.cluster.users(pod, clues);
        if !users.is_empty() || clues.name.is_some() {
            return users;
        }
        let name = VolumeKey::of(pod, clues).and_then(|key| self.files.describe(key).1);
        self.cluster.users(pod, &VolumeClues { name, ..*clues })
    }

    /// All that is known of a volume, with its [users](Self::users).
    fn volume(&self, pod: Option<&str>, clues: &VolumeClues<'_>) -> (Volume, Vec<User<'_>>) {
        let key = VolumeKey::of(pod, clues);
        let in_file = key.map(|key| self.files.describe(key));
        let told = key.filter(|_| clues.is_csi()).and_then(|key| self.kubelet_names.of_volume(key));
        let told_driver = told.map(|names| &*names.driver);
        let (driver, name) = in_file.unwrap_or_default();
        let users = self.users(pod, clues);
        let known = users.first().map(|user| user.volume);
        let volume = Volume {
            name: clues.name.or(name).or_else(|| known?.name.as_deref()).map(str::to_owned),
            plugin: clues.plugin_name(),
            driver: clues
                .driver
                .or(driver)
                .or(told_driver)
                .or_else(|| known?.driver())
                .map(str::to_owned),
            claim: match known {
                Some(volume) => volume.claim.as_ref().map(|claim| claim.name.clone()),
                None => told.and_then(|names| names.claim.clone()),
            },
        };
        (volume, users)
    }

    /// Adds the names that are known for the ids in `found`.
    fn named(&self, mut found: Workload) -> Workload {
        if let Some(container) = &mut found.container
            && let Some(id) = &container.id
            && let Some((name, uid)) = self.names.lock().containers.get(id)
        {
            container.name = Some(name.clone());
            found.pod = found.pod.or_else(|| uid.clone().map(Pod::unnamed));
        }
        found.pod = found.pod.map(|pod| self.pod(pod.uid));
        found
    }

    fn pod(&self, uid: String) -> Pod {
        let listed =
            self.cluster.pods.get(&uid).map(|pod| (pod.namespace.clone(), pod.name.clone()));
        let logged = || self.names.lock().pods.get(&uid).cloned();
        let (namespace, name) =
            listed.or_else(logged).or_else(|| self.kubelet_names.of_pod(&uid)).unzip();
        Pod { uid, name, namespace }
    }
}
