//! Kubernetes' names for who and what an event concerns.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, Eq, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Workload {
    pub pod: Option<Pod>,
    pub container: Option<Container>,
    pub volume: Option<Volume>,
}

/// Its volumes are mounted a moment before its name can be known.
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
    /// Such as `configmap` or `csi`. Unknown for a subPath.
    pub plugin: Option<String>,
}
