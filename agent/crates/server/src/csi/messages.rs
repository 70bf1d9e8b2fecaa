//! The messages of CSI 1 and of kubelet's plugin registration, with only the fields that we use.
//!
//! The decoder skips the others. A request's `secrets` are among those, so nothing can ever print them.

use std::collections::BTreeMap;

use prost::Message;

/// The access mode `SINGLE_NODE_SINGLE_WRITER`, which Kubernetes calls ReadWriteOncePod.
pub const SINGLE_WRITER: i32 = 6;
/// Capabilities of a node.
pub const GET_VOLUME_STATS: i32 = 2;
pub const SINGLE_NODE_MULTI_WRITER: i32 = 5;
/// Units of a [`VolumeUsage`].
pub const BYTES: i32 = 1;
pub const INODES: i32 = 2;

#[derive(Message)]
pub struct PluginInfo {
    #[prost(string, tag = 1)]
    pub name: String,
    #[prost(string, tag = 2)]
    pub vendor_version: String,
}

#[derive(Message)]
pub struct Readiness {
    #[prost(message, optional, tag = 1)]
    pub ready: Option<bool>,
}

#[derive(Message)]
pub struct NodeInfo {
    #[prost(string, tag = 1)]
    pub node_id: String,
}

#[derive(Message)]
pub struct NodeCapabilities {
    #[prost(message, repeated, tag = 1)]
    pub capabilities: Vec<NodeCapability>,
}

#[derive(Message)]
pub struct NodeCapability {
    #[prost(message, optional, tag = 1)]
    pub rpc: Option<Choice>,
}

/// A message whose only field is one value of an enumeration.
#[derive(Message)]
pub struct Choice {
    #[prost(int32, tag = 1)]
    pub value: i32,
}

/// This has no `Debug`, because `volume_context` can hold the tokens of the pod's service account.
#[derive(Message)]
#[prost(skip_debug)]
pub struct PublishRequest {
    #[prost(string, tag = 1)]
    pub volume_id: String,
    #[prost(string, tag = 4)]
    pub target_path: String,
    #[prost(message, optional, tag = 5)]
    pub volume_capability: Option<VolumeCapability>,
    #[prost(bool, tag = 6)]
    pub readonly: bool,
    #[prost(btree_map = "string, string", tag = 8)]
    pub volume_context: BTreeMap<String, String>,
}

#[derive(Message)]
pub struct VolumeCapability {
    /// A request for a raw block device lacks this.
    #[prost(message, optional, tag = 2)]
    pub mount: Option<MountVolume>,
    #[prost(message, optional, tag = 3)]
    pub access_mode: Option<Choice>,
}

#[derive(Message)]
pub struct MountVolume {
    #[prost(string, repeated, tag = 2)]
    pub mount_flags: Vec<String>,
}

/// The request to unpublish a volume, and the one for its statistics.
#[derive(Message)]
pub struct VolumeAtPath {
    #[prost(string, tag = 1)]
    pub volume_id: String,
    #[prost(string, tag = 2)]
    pub path: String,
}

#[derive(Message)]
pub struct VolumeStats {
    #[prost(message, repeated, tag = 1)]
    pub usage: Vec<VolumeUsage>,
}

#[derive(Message)]
pub struct VolumeUsage {
    #[prost(int64, tag = 1)]
    pub available: i64,
    #[prost(int64, tag = 2)]
    pub total: i64,
    #[prost(int64, tag = 3)]
    pub used: i64,
    #[prost(int32, tag = 4)]
    pub unit: i32,
}

#[derive(Message)]
pub struct RegistrationInfo {
    #[prost(string, tag = 1)]
    pub kind: String,
    #[prost(string, tag = 2)]
    pub name: String,
    #[prost(string, tag = 3)]
    pub endpoint: String,
    #[prost(string, repeated, tag = 4)]
    pub supported_versions: Vec<String>,
}

#[derive(Message)]
pub struct RegistrationStatus {
    #[prost(bool, tag = 1)]
    pub plugin_registered: bool,
    #[prost(string, tag = 2)]
    pub error: String,
}
