//! A mount, and a change to one.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{CallId, Text};

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct MountEvent {
    pub mount: Mount,
    /// The mount before a change.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub previous: Option<Box<Mount>>,
    /// The `id` of the call that caused this.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub call_id: Option<CallId>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Mount {
    /// Identifies the mount. It is opaque, and is never reused within one run of the daemon.
    pub uid: String,
    /// The mount's id in mountinfo. The kernel can give it to a new mount as soon as this one goes.
    pub id: u32,
    pub parent: u32,
    /// The major and minor device number, such as `0:31`.
    pub dev: String,
    /// The directory of the filesystem that is mounted here. This, `source` and `super_options` can
    /// be null until the daemon has read them, since for some filesystems only the filesystem's own
    /// code can print them.
    pub root: Option<Text>,
    pub target: Text,
    pub fstype: Text,
    pub source: Option<Text>,
    pub options: Vec<Text>,
    pub super_options: Option<Vec<Text>>,
    /// mountinfo's optional fields, such as `shared:1`. Empty for a private mount.
    pub propagation: Vec<Text>,
    /// Whether this mount is hidden by another, on the same target or on a directory above it.
    pub covered: bool,
}
