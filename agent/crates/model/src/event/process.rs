//! The process that caused an event.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Text;

/// The name (`comm`) that a worker gives itself, by which any daemon recognises it.
pub const WORKER_NAME: &std::ffi::CStr = c"mountscope-work";

#[derive(Clone, Debug, Default, Eq, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Process {
    /// The pid in the daemon's pid namespace. Null if the process is outside that namespace.
    pub pid: Option<u32>,
    pub tid: Option<u32>,
    pub comm: Option<Text>,
    pub uid: Option<u32>,
    pub cgroup: Option<Text>,
    /// The process that started this one, such as a script or an agent. Null if that is not known.
    // Earlier streams lack it, so the schema must not require it. It cannot be skipped when it is written,
    // because workers send a process in a format without names.
    #[serde(default)]
    #[schemars(skip_serializing_if = "Option::is_none")]
    pub parent: Option<Parent>,
    /// Whether it descends from a command that is being followed, as by `mountscope trace -- COMMAND`.
    #[serde(skip)]
    pub is_descendant: bool,
}

#[derive(Clone, Debug, Eq, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Parent {
    pub pid: Option<u32>,
    pub comm: Option<Text>,
}

/// Who is answerable for a process's calls, where limits are shared out. A flood can come from many
/// processes, so this is the user. Root does nearly everything on a node, so for root it is the program.
#[derive(Clone, Debug, Default, Eq, Hash, PartialEq)]
pub struct Caller {
    uid: Option<u32>,
    program: Option<Text>,
}

impl Process {
    pub fn caller(&self) -> Caller {
        Caller { uid: self.uid, program: self.comm.clone().filter(|_| self.uid == Some(0)) }
    }

    /// Names the process and its parent, as in `umount[4711], run by cleanup.sh[4700]`.
    pub fn with_parent(&self) -> String {
        match &self.parent {
            Some(parent) => format!("{self}, run by {parent}"),
            None => self.to_string(),
        }
    }
}

fn label(comm: Option<&Text>, pid: Option<u32>) -> String {
    let name = comm.map_or_else(|| "?".to_owned(), Text::to_string);
    pid.map_or_else(|| name.clone(), |pid| format!("{name}[{pid}]"))
}

impl fmt::Display for Process {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(&label(self.comm.as_ref(), self.pid))
    }
}

impl fmt::Display for Parent {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(&label(self.comm.as_ref(), self.pid))
    }
}
