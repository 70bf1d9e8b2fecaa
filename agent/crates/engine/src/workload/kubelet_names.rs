//! Remembers what kubelet has told the CSI plugin about the volumes that it publishes. No I/O happens here.
//!
//! That names a pod before it has a log file, with no API server. A volume's attributes can say anything,
//! so these names count only where no other source has one.

use std::collections::VecDeque;

use foldhash::HashMap;

use super::VolumeKey;

/// The oldest is forgotten when there are more.
const MAX_VOLUMES: usize = 2048;

pub struct KubeletNames {
    pub driver: String,
    pub pod_uid: Option<String>,
    /// The pod's namespace and name.
    pub pod: Option<(String, String)>,
    pub claim: Option<String>,
}

#[derive(Default)]
pub struct KubeletNamesByVolume {
    volumes: HashMap<VolumeKey, KubeletNames>,
    /// For each pod, the latest of its volumes.
    pods: HashMap<String, VolumeKey>,
    /// The volumes with their pods' uids, oldest first.
    order: VecDeque<(VolumeKey, String)>,
}

impl KubeletNamesByVolume {
    /// `uid` is that of the pod in whose directory the volume is.
    pub(super) fn add(&mut self, uid: &str, key: VolumeKey, mut given_names: KubeletNames) {
        if given_names.pod_uid.take().is_some_and(|named| named != uid) {
            given_names.pod = None;
        }
        if given_names.pod.is_some() {
            self.pods.insert(uid.to_owned(), key);
        }
        if self.volumes.insert(key, given_names).is_none() {
            self.order.push_back((key, uid.to_owned()));
        }
        if self.order.len() > MAX_VOLUMES
            && let Some((oldest, uid)) = self.order.pop_front()
        {
            self.volumes.remove(&oldest);
            if self.pods.get(&uid) == Some(&oldest) {
                self.pods.remove(&uid);
            }
        }
    }

    pub(super) fn of_volume(&self, key: VolumeKey) -> Option<&KubeletNames> {
        self.volumes.get(&key)
    }

    /// A pod's namespace and name.
    pub(super) fn of_pod(&self, uid: &str) -> Option<(String, String)> {
        self.volumes.get(self.pods.get(uid)?)?.pod.clone()
    }
}
