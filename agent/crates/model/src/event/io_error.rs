//! File calls that have failed with a storage error.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{CallError, Text};

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct IoError {
    pub error: CallError,
    /// The name of the syscall. Null for a writeback, which has no `process` either.
    pub syscall: Option<String>,
    /// The mount's path in the home namespace. Null if it has none there.
    pub target: Option<Text>,
    /// The file, as the process sees it. With a `count` above one, it is the latest of them.
    pub path: Option<Text>,
    /// The filesystem's device number.
    pub dev: String,
    /// How many errors of one caller, with the same syscall and filesystem, this event stands for.
    pub count: u64,
}
