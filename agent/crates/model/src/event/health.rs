//! The health of a filesystem. The doc comments here are published in the JSON Schema of the events.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// If several apply, the first of these wins.
#[derive(
    Clone,
    Copy,
    Debug,
    Eq,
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
pub enum Health {
    /// The filesystem has shut down, or its device has gone.
    Failed,
    /// The kernel has made it read-only after an error.
    ReadOnly,
    /// It is frozen, or its device is suspended or finishes nothing while requests wait.
    Stalled,
    /// It is writable, and has no room for more data or for more files.
    Full,
    /// Its FUSE server has exited.
    Disconnected,
    /// Its server does not answer.
    Unresponsive,
    /// Its server no longer has the mounted directory.
    Stale,
    /// It could not be checked.
    Unknown,
    /// It was checked, and nothing is wrong.
    Ok,
}
