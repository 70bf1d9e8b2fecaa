//! What the API server has said about this node's pods and their claims. `kubernetes/` fills it in. No
//! I/O happens here.

use std::{collections::BTreeMap, fmt::Write, sync::Arc, time::Instant};

use aws_lc_rs::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};

use super::paths::VolumeClues;

#[derive(Clone, Default)]
pub struct Cluster {
    /// Whether the pods are being watched at present. A name stays true without that, but a pod may
    /// have come, ended or gone unseen.
    pub is_current: bool,
    /// The pods by the uid that they have on the node. For a static pod that is not the uid of its mirror.
    pub pods: BTreeMap<String, Arc<KnownPod>>,
}

#[derive(Clone)]
pub struct KnownPod {
    pub namespace: String,
    pub name: String,
    pub life: Life,
    /// Its claims, and its inline CSI volumes.
    pub volumes: Vec<KnownVolume>,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Life {
    /// kubelet is to run it, and none of its containers runs at present.
    Starting,
    Running,
    /// It has finished, or is being deleted.
    Ending,
    /// The API server has not had it since this time. It is remembered because its unmounts may come later.
    Gone(Instant),
}

#[derive(Clone, Default)]
pub struct KnownVolume {
    /// The name that kubelet's paths have for it. For a claim, this is `None` until that has been read.
    pub name: Option<String>,
    pub claim: Option<Claim>,
    /// Whether a container has it in `volumeMounts`. kubelet mounts no other volume.
    pub is_mounted: bool,
    /// For a claim, this is `None` until its PersistentVolume has been read.
    pub backing: Option<Backing>,
}

#[derive(Clone)]
pub enum Backing {
    /// `digest` is [`digest_of`] the volume's handle. An inline volume has none.
    Csi {
        driver: String,
        digest: Option<String>,
    },
    Nfs,
    Other,
}

/// A PersistentVolumeClaim.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd, Serialize, Deserialize)]
pub struct Claim {
    pub namespace: String,
    pub name: String,
    /// This is `None` until the claim has been read.
    pub uid: Option<String>,
}

/// The name that kubelet gives to the staging directory of the CSI volume with this handle.
pub fn digest_of(handle: &str) -> String {
    digest(&SHA256, handle.as_bytes()).as_ref().iter().fold(String::new(), |mut text, byte| {
        let _ = write!(text, "{byte:02x}");
        text
    })
}

impl KnownVolume {
    pub fn driver(&self) -> Option<&str> {
        match &self.backing {
            Some(Backing::Csi { driver, .. }) => Some(driver),
            _ => None,
        }
    }

    /// Where under its pod's directory this must be mounted, if it is a CSI or an NFS volume.
    pub fn remote_mount_point(&self) -> Option<String> {
        let name = self.name.as_ref().filter(|_| self.is_mounted)?;
        match self.backing.as_ref()? {
            Backing::Csi { .. } => Some(format!("volumes/kubernetes.io~csi/{name}/mount")),
            Backing::Nfs => Some(format!("volumes/kubernetes.io~nfs/{name}")),
            Backing::Other => None,
        }
    }

    fn fits(&self, clues: &VolumeClues<'_>) -> bool {
        // A pod can give one of its own volumes the name of a PersistentVolume.
        let can_be_persistent = !matches!(
            clues.plugin.and_then(|plugin| plugin.strip_prefix("kubernetes.io~")),
            Some("configmap" | "downward-api" | "empty-dir" | "projected" | "secret")
        );
        match (clues.name, &self.backing) {
            (Some(name), _) => can_be_persistent && self.name.as_deref() == Some(name),
            (None, Some(Backing::Csi { driver, digest: Some(digest) })) => {
                (clues.driver, clues.digest) == (Some(driver), Some(digest))
            }
            (None, _) => false,
        }
    }
}

impl Cluster {
    /// The pods that use the volume of a path, each with its uid and its own entry for that volume. A
    /// path that names a `pod` has only that one.
    pub(super) fn users(
        &self,
        pod: Option<&str>,
        clues: &VolumeClues<'_>,
    ) -> Vec<(&str, &KnownVolume)> {
        let mut pods: Vec<_> = match pod {
            Some(uid) => self.pods.get_key_value(uid).into_iter().collect(),
            None => self.pods.iter().collect(),
        };
        let fits = |it: &KnownVolume| it.fits(clues) && (pod.is_some() || it.claim.is_some());
        pods.retain(|(_, pod)| pod.volumes.iter().any(fits));
        // The pods that have gone still explain the last unmount, but the volume may have a new claim.
        let is_present = |pod: &KnownPod| !matches!(pod.life, Life::Gone(_));
        if pods.iter().any(|(_, pod)| is_present(pod)) {
            pods.retain(|(_, pod)| is_present(pod));
        }
        let pods = pods.into_iter();
        pods.filter_map(|(uid, pod)| Some((&**uid, pod.volumes.iter().find(|it| fits(it))?)))
            .collect()
    }
}
