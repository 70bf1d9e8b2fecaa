//! The Kubernetes pod, container and volume that an event concerns.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, Eq, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Workload {
    pub pod: Option<Pod>,
    pub container: Option<Container>,
    pub volume: Option<Volume>,
}

/// A Kubernetes pod. `name` and `namespace` are null in its first events, because its volumes are
/// mounted a moment before the daemon can learn them.
#[derive(
    Clone, Debug, Eq, Hash, Ord, PartialEq, PartialOrd, Serialize, Deserialize, JsonSchema,
)]
pub struct Pod {
    pub uid: String,
    pub name: Option<String>,
    pub namespace: Option<String>,
}

impl Pod {
    pub fn unnamed(uid: String) -> Self {
        Self { uid, name: None, namespace: None }
    }
}

#[derive(Clone, Debug, Eq, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Container {
    pub id: Option<String>,
    pub name: Option<String>,
}

#[derive(Clone, Debug, Default, Eq, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Volume {
    /// The name of the PersistentVolume, or for an inline volume its name in the pod. Null while it is
    /// not known, since a staging path does not have it.
    pub name: Option<String>,
    /// kubelet's volume plugin, such as `configmap` or `csi`. Null for the mount of a subPath.
    pub plugin: Option<String>,
    /// The CSI driver.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub driver: Option<String>,
    /// The name of the PersistentVolumeClaim. Only the API server knows it, so it needs `--kubernetes`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub claim: Option<String>,
}
