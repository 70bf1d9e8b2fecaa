//! The jobs that read what kubelet and the container runtimes know of pods.

use mountscope_model::event::Text;
use serde::{Deserialize, Serialize};

/// Finds a running kubelet, and its root directory.
#[derive(Serialize, Deserialize)]
pub struct FindKubelet {
    /// The directories under which our table has the mounts of pods, the likeliest first.
    pub roots: Vec<Text>,
    /// The root that an earlier search has found. Its pods go on running while kubelet is being restarted.
    pub known_root: Option<Text>,
}

/// Lists the pods under this root directory of kubelet.
#[derive(Serialize, Deserialize)]
pub struct ListPods(pub Text);

/// Lists the uids of the pods that have a cgroup.
#[derive(Serialize, Deserialize)]
pub struct FindPodCgroups;

/// Reads these `vol_data.json` files, in which kubelet describes CSI volumes.
#[derive(Serialize, Deserialize)]
pub struct ReadVolumeFiles(pub Vec<Text>);

/// Reads what each of these containers was to have bound into it. Each is given by its first process.
#[derive(Serialize, Deserialize)]
pub struct ReadBinds(pub Vec<u32>);

/// As [`ReadBinds`], for any process of one container. It also finds the bundle of one whose runtime has exited.
#[derive(Serialize, Deserialize)]
pub struct ReadBundle {
    pub pid: u32,
    /// The paths of the home namespace that show the container's root directory.
    pub roots: Vec<Text>,
}
