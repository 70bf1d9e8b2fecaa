//! A run of mount, umount, mount.TYPE or fusermount.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Process, Text};

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Helper {
    pub name: Text,
    pub pid: Option<u32>,
    /// Null if a signal ended it.
    pub exit_code: Option<u8>,
    pub signal: Option<u8>,
    /// From its exec to its exit.
    pub duration_ns: u64,
    /// The thread that took its status. Null if the kernel did, or if nobody had after five seconds.
    pub reaped_by: Option<Process>,
    /// The inode of its mount namespace.
    pub mnt_ns: u32,
}

impl Helper {
    /// Such as "exited with code 0".
    pub fn outcome(&self) -> String {
        match self.exit_code {
            Some(code) => format!("exited with code {code}"),
            None => format!("was killed by signal {}", self.signal.unwrap_or_default()),
        }
    }
}
