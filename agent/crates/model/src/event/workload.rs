//! The Kubernetes pod, container and volume that an event concerns.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Text;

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

/// `NAMESPACE/NAME`, or the uid if those are not known.
impl std::fmt::Display for Pod {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match (&self.namespace, &self.name) {
            (Some(namespace), Some(name)) => write!(formatter, "{namespace}/{name}"),
            (_, name) => formatter.write_str(name.as_ref().unwrap_or(&self.uid)),
        }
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

/// A PersistentVolumeClaim.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd, Serialize, Deserialize, JsonSchema)]
pub struct Claim {
    pub namespace: String,
    pub name: String,
    /// Null until the claim has been read from the API server.
    pub uid: Option<String>,
}

impl std::fmt::Display for Claim {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "{}/{}", self.namespace, self.name)
    }
}

/// A mount in another namespace than the home one, and a process there.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct ContainerMount {
    pub mnt_ns: u32,
    pub pid: u32,
    /// The name of that process.
    pub name: Option<Text>,
    /// The mount's path, as that process sees it.
    pub target: Text,
    pub pod: Option<Pod>,
    pub container: Option<Container>,
}
