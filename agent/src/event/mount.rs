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
    /// Opaque, and never reused in an instance.
    pub uid: String,
    /// As in mountinfo. The kernel reuses it at once.
    pub id: u32,
    pub parent: u32,
    /// Major and minor, such as `0:31`.
    pub dev: String,
    /// Null, like `source` and `super_options`, while only the filesystem could tell it.
    pub root: Option<Text>,
    pub target: Text,
    pub fstype: Text,
    pub source: Option<Text>,
    pub options: Vec<Text>,
    pub super_options: Option<Vec<Text>>,
    /// mountinfo's optional fields, such as `shared:1`. Empty for a private mount.
    pub propagation: Vec<Text>,
    /// Whether another mount, on its target or above, hides it.
    pub covered: bool,
}
