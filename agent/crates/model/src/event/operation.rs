//! An operation: one mount or unmount that the executor was asked to carry out.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Text;

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Operation {
    pub id: String,
    pub kind: OperationKind,
    pub target: Text,
    pub volume: Option<Text>,
    pub state: OperationState,
    /// Whether it mounted, unmounted or removed anything. Null until that is known.
    pub changed: Option<bool>,
    /// The ids of the operations that it waits for.
    pub blocked_by: Vec<String>,
    pub attempts: u32,
    /// How long it is until the executor tries again or, after a failure, until it will try the
    /// same request again if asked.
    pub retry_after_ms: Option<u64>,
    pub error: Option<OperationError>,
    /// For an unmount: whether the mount has left the table.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub detached: Option<bool>,
    /// For an unmount: how many mounts are still stacked on the target.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub remaining: Option<usize>,
    /// For an unmount that removed the last mount of a device from the daemon's namespace: whether
    /// something else, such as another namespace, still keeps the filesystem alive.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub in_use: Option<bool>,
    /// How the result falls short of what was asked for, such as by being read-only.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub warning: Option<String>,
    /// For a mount: its `uid` in the table.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mount_uid: Option<String>,
}

#[derive(
    Clone,
    Copy,
    Debug,
    Eq,
    Hash,
    PartialEq,
    Serialize,
    Deserialize,
    JsonSchema,
    strum::Display,
    strum::IntoStaticStr,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum OperationKind {
    Mount,
    Unmount,
    /// An action of `--auto-fix` holds the target meanwhile.
    Fix,
}

#[derive(
    Clone,
    Copy,
    Debug,
    Eq,
    Hash,
    PartialEq,
    Serialize,
    Deserialize,
    JsonSchema,
    strum::Display,
    strum::IntoStaticStr,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum OperationState {
    Waiting,
    Running,
    Backoff,
    /// The operation is past its deadline. Its target stays locked until its worker process exits.
    Stuck,
    Done,
    Failed,
}

#[derive(Clone, Debug, Eq, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct OperationError {
    pub code: String,
    pub message: String,
}
