//! What the API server has said about this node's pods and their claims. `kubernetes/` fills it in. No
//! I/O happens here.

use std::{collections::BTreeMap, sync::Arc, time::Instant};

use mountscope_model::{
    digest::sha256,
    event::{Claim, Text},
};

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
    /// Its claims, and its inline CSI and NFS volumes.
    pub volumes: Vec<KnownVolume>,
    /// The names of its other volumes, such as each `emptyDir`.
    pub local_volumes: Vec<String>,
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
    /// Where the containers have it.
    pub mount_paths: Vec<Text>,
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

/// The name that kubelet gives to the staging directory of the CSI volume with this handle.
pub fn digest_of(handle: &str) -> String {
    sha256(handle)
}

impl KnownPod {
    pub fn is_gone(&self) -> bool {
        matches!(self.life, Life::Gone(_))
    }

    /// Its entry for the volume of a path, if that has one and cannot be mistaken for another.
    fn volume(&self, clues: &VolumeClues<'_>) -> Option<&KnownVolume> {
        // One of a pod's own volumes can have the name of a PersistentVolume. The plugin then tells them
        // apart, except in the path of a subPath, which has none.
        let may_be_local = match clues.plugin {
            None => self.local_volumes.iter().any(|name| clues.name == Some(name)),
            Some(plugin) => matches!(
                plugin.strip_prefix("kubernetes.io~"),
                Some("configmap" | "downward-api" | "empty-dir" | "projected" | "secret")
            ),
        };
        self.volumes.iter().find(|volume| !may_be_local && volume.fits(clues))
    }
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
        match (clues.name, &self.backing) {
            (Some(name), _) => self.name.as_deref() == Some(name),
            (None, Some(Backing::Csi { driver, digest: Some(digest) })) => {
                (clues.driver, clues.digest) == (Some(driver), Some(digest))
            }
            (None, _) => false,
        }
    }
}

/// A pod that uses a volume.
pub(super) struct User<'a> {
    pub uid: &'a str,
    pub is_gone: bool,
    pub volume: &'a KnownVolume,
}

impl Cluster {
    /// The pods that use the volume of a path. A path that names a `pod` has only that one.
    pub(super) fn users<'a>(&'a self, pod: Option<&str>, clues: &VolumeClues<'_>) -> Vec<User<'a>> {
        let user = |(uid, pod): (&'a String, &'a Arc<KnownPod>)| {
            Some(User { uid, is_gone: pod.is_gone(), volume: pod.volume(clues)? })
        };
        if let Some(uid) = pod {
            return Vec::from_iter(self.pods.get_key_value(uid).and_then(user));
        }
        // An inline volume is never staged.
        let all = self.pods.iter().filter_map(user).filter(|user| user.volume.claim.is_some());
        // The pods that have gone still explain the last unmount, but the volume may have a new claim.
        let (gone, present): (Vec<_>, Vec<_>) = all.partition(|user| user.is_gone);
        if present.is_empty() { gone } else { present }
    }

    /// Whether a pod now has another claim of the same name.
    pub(super) fn has_replaced(&self, old: &Claim) -> bool {
        let volumes = self.pods.values().filter(|pod| !pod.is_gone()).flat_map(|pod| &pod.volumes);
        let mut claims = volumes.filter_map(|volume| volume.claim.as_ref());
        claims.any(|new| {
            (&new.namespace, &new.name) == (&old.namespace, &old.name) && new.uid != old.uid
        })
    }
}
