//! One run of a mount helper: the program mount, umount, mount.TYPE, umount.TYPE or fusermount.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Process, Text};

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Helper {
    pub name: Text,
    pub pid: Option<u32>,
    /// Null if a signal ended the helper.
    pub exit_code: Option<u8>,
    pub signal: Option<u8>,
    /// Whether this is a run of `umount` that has failed only because of an unmount whose failure is part of normal
    /// work.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub expected_failure: bool,
    /// The time from the helper's exec to its exit.
    pub duration_ns: u64,
    /// The thread that collected the helper's exit status. Null if the kernel discarded the status,
    /// or if nobody had collected it after five seconds.
    pub reaped_by: Option<Process>,
    /// The inode number of the helper's mount namespace.
    pub mnt_ns: u32,
}

impl Helper {
    /// Whether the helper has failed, other than as part of normal work.
    pub fn has_failed(&self) -> bool {
        self.exit_code != Some(0) && !self.expected_failure
    }

    /// How the helper ended, for a message, such as "exited with code 0".
    pub fn outcome(&self) -> String {
        match self.exit_code {
            Some(code) => format!("exited with code {code}"),
            None => format!("was killed by signal {}", self.signal.unwrap_or_default()),
        }
    }
}
