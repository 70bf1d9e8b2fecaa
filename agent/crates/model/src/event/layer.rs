//! One of the things that a mount rests on, such as a thin pool, a disk or a server.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Pod, Process};

#[derive(Clone, Debug, Eq, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Layer {
    pub kind: LayerKind,
    /// Such as `/dev/sdb`, the name of a map, or the address of a server.
    pub name: String,
    /// The kernel's own word where it has one, such as `offline` or `out_of_data_space`.
    pub state: String,
    pub ok: bool,
    /// How many layers are above it. It carries the nearest earlier layer that has one less.
    pub depth: u32,
    /// For a FUSE server, its process. For a frozen filesystem, the process that has frozen it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub process: Option<Process>,
    /// The pod of that process.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pod: Option<Pod>,
}

#[derive(
    Clone,
    Copy,
    Debug,
    Eq,
    Hash,
    Ord,
    PartialEq,
    PartialOrd,
    Serialize,
    Deserialize,
    JsonSchema,
    strum::Display,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum LayerKind {
    Filesystem,
    Loop,
    DeviceMapper,
    ThinPool,
    Multipath,
    Md,
    Scsi,
    Iscsi,
    Nvme,
    Rbd,
    Ceph,
    NfsServer,
    SmbServer,
    FuseServer,
}

impl Layer {
    /// The name of a server that could not be told from the mount.
    pub const UNKNOWN_NAME: &str = "of unknown name";

    /// What to call it in a sentence, such as `the thin pool vg-pool`.
    pub fn in_words(&self) -> String {
        let noun = match self.kind {
            LayerKind::Filesystem => "filesystem on",
            LayerKind::Loop => "loop device",
            LayerKind::DeviceMapper => "device-mapper device",
            LayerKind::ThinPool => "thin pool",
            LayerKind::Multipath => "multipath device",
            LayerKind::Md => "RAID array",
            LayerKind::Scsi => "SCSI disk",
            LayerKind::Iscsi => "iSCSI session to",
            LayerKind::Nvme => "NVMe device",
            LayerKind::Rbd => "RBD image",
            LayerKind::Ceph => "Ceph cluster",
            LayerKind::NfsServer => "NFS server",
            LayerKind::SmbServer => "SMB server",
            LayerKind::FuseServer => "FUSE server",
        };
        let pod = self.pod.as_ref().filter(|_| self.kind == LayerKind::FuseServer);
        let pod = pod.map(|pod| format!(" of the pod {pod}")).unwrap_or_default();
        format!("the {noun} {}{pod}", self.name)
    }
}
