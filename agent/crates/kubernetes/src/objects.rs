//! The few fields of Kubernetes' objects that we read. The rest, which can hold secrets and is much
//! larger, is skipped when an answer is parsed.

use mountscope_engine::workload::{Backing, Claim, KnownPod, KnownVolume, Life, digest_of};
use mountscope_model::table::path;
use serde::{Deserialize, de::IgnoredAny};

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Metadata {
    pub uid: String,
    pub namespace: String,
    pub name: String,
    pub resource_version: String,
    deletion_timestamp: Option<IgnoredAny>,
    annotations: Option<Annotations>,
}

#[derive(Clone, Deserialize)]
struct Annotations {
    /// The uid that a static pod has on its node.
    #[serde(rename = "kubernetes.io/config.mirror")]
    mirror: Option<String>,
}

#[derive(Deserialize)]
pub struct PodList {
    pub metadata: Metadata,
    pub items: Option<Vec<Pod>>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct Pod {
    pub metadata: Metadata,
    spec: PodSpec,
    status: PodStatus,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PodSpec {
    volumes: Vec<PodVolume>,
    containers: Vec<Container>,
    init_containers: Vec<Container>,
}

#[derive(Clone, Deserialize)]
#[serde(rename_all = "camelCase")]
struct PodVolume {
    name: String,
    persistent_volume_claim: Option<ClaimSource>,
    ephemeral: Option<IgnoredAny>,
    #[serde(flatten)]
    source: Source,
}

#[derive(Clone, Deserialize)]
#[serde(rename_all = "camelCase")]
struct ClaimSource {
    claim_name: String,
}

/// What backs an inline volume or a PersistentVolume.
#[derive(Clone, Default, Deserialize)]
pub struct Source {
    csi: Option<CsiSource>,
    nfs: Option<IgnoredAny>,
}

#[derive(Clone, Deserialize)]
#[serde(rename_all = "camelCase")]
struct CsiSource {
    driver: String,
    volume_handle: Option<String>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Container {
    volume_mounts: Vec<VolumeMount>,
}

#[derive(Clone, Deserialize)]
#[serde(rename_all = "camelCase")]
struct VolumeMount {
    name: String,
    #[serde(default)]
    mount_path: String,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PodStatus {
    phase: String,
    container_statuses: Vec<ContainerStatus>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct ContainerStatus {
    state: ContainerState,
}

#[derive(Clone, Default, Deserialize)]
struct ContainerState {
    waiting: Option<IgnoredAny>,
    terminated: Option<IgnoredAny>,
}

#[derive(Deserialize)]
pub struct PersistentVolumeClaim {
    pub metadata: Metadata,
    pub spec: ClaimSpec,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ClaimSpec {
    /// This is empty until the claim is bound.
    pub volume_name: String,
}

#[derive(Deserialize)]
pub struct PersistentVolume {
    pub spec: Source,
}

impl Source {
    pub fn backing(&self) -> Backing {
        match &self.csi {
            Some(CsiSource { driver, volume_handle }) => Backing::Csi {
                driver: driver.clone(),
                digest: volume_handle.as_deref().map(digest_of),
            },
            None if self.nfs.is_some() => Backing::Nfs,
            None => Backing::Other,
        }
    }
}

impl Pod {
    /// The uid that kubelet's directories have, and by which `kubectl describe` finds Events.
    pub fn uid_on_node(&self) -> &str {
        let mirror =
            self.metadata.annotations.as_ref().and_then(|annotations| annotations.mirror.as_ref());
        mirror.unwrap_or(&self.metadata.uid)
    }

    pub fn life(&self) -> Life {
        let PodStatus { phase, container_statuses: containers } = &self.status;
        // After a reboot the phase is still `Running`, while every container waits for the volumes.
        let is_not_running = |container: &ContainerStatus| {
            container.state.waiting.or(container.state.terminated).is_some()
        };
        match &**phase {
            _ if self.metadata.deletion_timestamp.is_some() => Life::Ending,
            "Succeeded" | "Failed" => Life::Ending,
            "Running" if containers.is_empty() || !containers.iter().all(is_not_running) => {
                Life::Running
            }
            _ => Life::Starting,
        }
    }

    pub fn to_known(&self) -> KnownPod {
        let Metadata { namespace, name, .. } = self.metadata.clone();
        let mut pod = KnownPod {
            namespace,
            name,
            life: self.life(),
            volumes: Vec::new(),
            local_volumes: Vec::new(),
        };
        for volume in &self.spec.volumes {
            match self.volume(volume) {
                Some(known) => pod.volumes.push(known),
                None => pod.local_volumes.push(volume.name.clone()),
            }
        }
        pod
    }

    fn volume(&self, volume: &PodVolume) -> Option<KnownVolume> {
        let containers = self.spec.containers.iter().chain(&self.spec.init_containers);
        let mounts = containers.flat_map(|container| &container.volume_mounts);
        let mounts: Vec<&VolumeMount> = mounts.filter(|mount| mount.name == volume.name).collect();
        let mount_paths = mounts
            .iter()
            .filter_map(|mount| path::normalize(mount.mount_path.as_bytes()).ok())
            .collect();
        let named = volume.persistent_volume_claim.as_ref().map(|source| source.claim_name.clone());
        // Kubernetes names the claim of an ephemeral volume after the pod and the volume.
        let made = volume.ephemeral.map(|_| format!("{}-{}", self.metadata.name, volume.name));
        let known =
            KnownVolume { is_mounted: !mounts.is_empty(), mount_paths, ..KnownVolume::default() };
        match (named.or(made), volume.source.backing()) {
            (Some(name), _) => {
                let claim = Claim { namespace: self.metadata.namespace.clone(), name, uid: None };
                Some(KnownVolume { claim: Some(claim), ..known })
            }
            (None, Backing::Other) => None,
            (None, inline) => Some(KnownVolume {
                name: Some(volume.name.clone()),
                backing: Some(inline),
                ..known
            }),
        }
    }
}
