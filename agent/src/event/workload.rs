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

#[derive(Clone, Debug, Eq, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Container {
    pub id: Option<String>,
    pub name: Option<String>,
}

#[derive(Clone, Debug, Eq, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Volume {
    pub name: String,
    /// kubelet's volume plugin, such as `configmap` or `csi`. Null for the mount of a subPath.
    pub plugin: Option<String>,
}
