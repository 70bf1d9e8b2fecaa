//! The few fields of Kubernetes objects that the plugin reads.

use std::collections::BTreeMap;

use serde::Deserialize;

/// Checks the name of an object, so that kubectl cannot take it for a flag or a selector.
pub fn name(text: &str) -> Result<String, &'static str> {
    let is_allowed =
        |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || b"-.".contains(&byte);
    let is_name = !text.is_empty() && !text.starts_with('-') && text.bytes().all(is_allowed);
    is_name.then(|| text.to_owned()).ok_or("a name has lower-case letters, digits, '-' and '.'")
}

#[derive(Deserialize)]
pub struct List<T> {
    pub items: Vec<T>,
}

/// Any object, as far as its metadata goes.
#[derive(Deserialize)]
pub struct Object {
    pub metadata: Metadata,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Metadata {
    pub name: String,
    pub namespace: String,
    pub uid: String,
    pub labels: Labels,
    pub deletion_timestamp: Option<String>,
}

#[derive(Clone, Default, Deserialize)]
pub struct Labels {
    #[serde(rename = "app.kubernetes.io/name")]
    pub application: Option<String>,
    #[serde(rename = "kubernetes.io/os")]
    pub os: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Node {
    pub metadata: Metadata,
    status: NodeStatus,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct NodeStatus {
    conditions: Vec<Condition>,
    node_info: NodeInfo,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct NodeInfo {
    operating_system: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Condition {
    r#type: String,
    status: String,
    message: Option<String>,
}

impl Node {
    pub fn is_linux(&self) -> bool {
        [&self.metadata.labels.os, &self.status.node_info.operating_system]
            .into_iter()
            .flatten()
            .all(|os| os.is_empty() || os == "linux")
    }

    pub fn is_not_ready(&self) -> bool {
        unmet(&self.status.conditions, "Ready").is_some()
    }
}

fn unmet<'a>(conditions: &'a [Condition], name: &str) -> Option<&'a Condition> {
    conditions.iter().find(|condition| condition.r#type == name && condition.status != "True")
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Pod {
    pub metadata: Metadata,
    pub spec: PodSpec,
    status: PodStatus,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodSpec {
    pub node_name: Option<String>,
    #[serde(rename = "hostPID")]
    pub host_pid: bool,
    containers: Vec<Named>,
    volumes: Vec<Volume>,
}

#[derive(Deserialize)]
struct Named {
    name: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Volume {
    name: String,
    persistent_volume_claim: Option<ClaimSource>,
    ephemeral: Option<serde::de::IgnoredAny>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ClaimSource {
    claim_name: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PodStatus {
    phase: Option<String>,
    conditions: Vec<Condition>,
    container_statuses: Vec<ContainerStatus>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ContainerStatus {
    name: String,
    /// Its one key is `running`, `waiting` or `terminated`.
    state: BTreeMap<String, ContainerState>,
}

#[derive(Deserialize)]
struct ContainerState {
    reason: Option<String>,
}

impl PodSpec {
    pub fn has_container(&self, name: &str) -> bool {
        self.containers.iter().any(|container| container.name == name)
    }
}

impl Pod {
    /// Kubernetes' word for why this container does not run, such as `CrashLoopBackOff`, unless it does.
    pub fn why_not_running(&self, container: &str) -> Option<&str> {
        let statuses = self.status.container_statuses.iter();
        let states =
            statuses.filter(|status| status.name == container).flat_map(|status| &status.state);
        let mut stopped = states.filter(|(name, _)| *name != "running");
        let reason = stopped.next().map(|(name, state)| state.reason.as_deref().unwrap_or(name));
        reason.or(self.status.phase.as_deref().filter(|phase| *phase != "Running"))
    }

    pub fn has_ended(&self) -> bool {
        matches!(self.status.phase.as_deref(), Some("Succeeded" | "Failed"))
    }

    pub fn why_not_scheduled(&self) -> Option<&str> {
        unmet(&self.status.conditions, "PodScheduled")?.message.as_deref()
    }

    /// The names of its claims. That of an ephemeral volume is named after the pod and the volume.
    pub fn claims(&self) -> impl Iterator<Item = String> {
        self.spec.volumes.iter().filter_map(|volume| match &volume.persistent_volume_claim {
            Some(source) => Some(source.claim_name.clone()),
            None => volume.ephemeral.map(|_| format!("{}-{}", self.metadata.name, volume.name)),
        })
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct DaemonSet {
    pub metadata: Metadata,
    pub spec: DaemonSetSpec,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct DaemonSetSpec {
    pub template: Pod,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Claim {
    pub metadata: Metadata,
    pub spec: ClaimSpec,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ClaimSpec {
    pub volume_name: Option<String>,
}
