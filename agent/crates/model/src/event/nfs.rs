//! An RPC to an NFS server that timed out.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct NfsTimeout {
    /// The server's IP address.
    pub server: String,
    pub port: u16,
    pub stage: TimeoutStage,
    /// The RPC's procedure, such as `GETATTR`.
    pub procedure: String,
    /// How many timeouts with the same server, stage and procedure this event stands for.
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
    /// No reply came within the time that the mount option `timeo` sets.
    Minor,
    /// No reply came to any of the retries that the mount option `retrans` allows.
    Major,
    /// A soft mount returned an error to the application.
    GaveUp,
}
