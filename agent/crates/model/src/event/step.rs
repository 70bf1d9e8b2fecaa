//! The steps in which a volume is set up for its pod, such as an fsck or a recursive chown.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Text;

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct VolumeStep {
    pub kind: StepKind,
    /// The volume's mount, which is a pod's own if one has it. Null if the device was not mounted soon afterwards.
    pub target: Option<Text>,
    /// The block device, as the tool was given it. For a walk, this is the mount's source if that is a device.
    pub device: Option<Text>,
    pub duration_ns: u64,
    /// For a walk, how many files it has changed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub files: Option<u64>,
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
    strum::EnumString,
    strum::IntoStaticStr,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum StepKind {
    /// A tool such as blkid has looked at what is on the device.
    Probe,
    Format,
    Fsck,
    Resize,
    /// Only a timeline has this. In the stream, a mount is a `call`.
    Mount,
    /// A recursive chown or chmod, as kubelet makes for `fsGroup`.
    Ownership,
    /// A recursive change of SELinux labels.
    Relabel,
    /// Only a timeline has this. It is the start of the pod's first container.
    Container,
}

crate::wire_name_from_strum!(StepKind);

impl StepKind {
    /// What to call it in a sentence, before "of" and its device or its path.
    pub fn in_words(self) -> &'static str {
        match self {
            Self::Probe => "a probe",
            Self::Format => "mkfs",
            Self::Fsck => "fsck",
            Self::Resize => "a resize",
            Self::Mount => "the mount",
            Self::Ownership => "a recursive chown",
            Self::Relabel => "an SELinux relabel",
            Self::Container => "the start",
        }
    }
}
