//! The `container.setup` event, which stands for the routine calls with which a container is started.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::CallId;

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct ContainerSetup {
    /// The inode of the new mount namespace.
    pub mnt_ns: u32,
    /// How many calls it stands for. One that has an event of its own, as a slow one has, is not counted.
    pub calls: u64,
    /// How many of those have failed as part of normal work.
    pub expected_failures: u64,
    /// What their callers waited, in all.
    pub duration_ns: u64,
    /// The time from the creation of the namespace until the last of them returned.
    pub elapsed_ns: u64,
    /// Whether the namespace got a new root. A plain `unshare` gets none, and nor does a start that fails early.
    pub new_root: bool,
    /// The `id` of the first of them. A stream of all calls has it in the `counted_in` of each.
    #[serde(default)]
    pub first_call_id: CallId,
}
