//! The process that caused an event.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Text;

#[derive(Clone, Debug, Default, Eq, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Process {
    /// The pid in the daemon's pid namespace. Null if the process is outside that namespace.
    pub pid: Option<u32>,
    pub tid: Option<u32>,
    pub comm: Option<Text>,
    pub uid: Option<u32>,
    pub cgroup: Option<Text>,
    /// Whether it descends from a command that is being followed, as by `mountscope trace -- COMMAND`.
    #[serde(skip)]
    pub followed: bool,
}

impl fmt::Display for Process {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.comm.as_ref().map_or_else(|| "?".to_owned(), Text::to_string);
        match self.pid {
            Some(pid) => formatter.pad(&format!("{name}[{pid}]")),
            None => formatter.pad(&name),
        }
    }
}
