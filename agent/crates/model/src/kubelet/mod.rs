//! How kubelet names pods, containers and volumes on a node.

pub mod ids;

use serde::{Deserialize, Serialize};

/// The longest name of a Kubernetes object, which is also that of a host.
pub const MAX_NAME_LENGTH: usize = 253;

/// The content of a CSI volume's `vol_data.json`. That of a staged volume has no name.
#[derive(Clone, Serialize, Deserialize)]
pub struct VolumeFile {
    #[serde(rename = "driverName")]
    pub driver: String,
    #[serde(rename = "specVolID")]
    pub name: Option<String>,
    #[serde(rename = "volumeHandle")]
    pub handle: Option<String>,
}
