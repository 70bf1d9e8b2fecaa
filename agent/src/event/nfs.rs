//! An RPC to an NFS server that timed out.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct NfsTimeout {
    /// An IP address.
    pub server: String,
    pub port: u16,
    pub stage: TimeoutStage,
    /// Such as `GETATTR`.
    pub procedure: String,
    /// How many equal timeouts this stands for.
    pub count: u64,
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
    strum::IntoStaticStr,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum TimeoutStage {
    /// One `timeo` passed.
    Minor,
    /// All of `retrans` passed.
    Major,
    /// A soft mount returned an error to the application.
    GaveUp,
}
