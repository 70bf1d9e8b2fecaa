//! What the daemon and a worker say to each other, one JSON value a line.

use serde::{Deserialize, Serialize};

use super::findings::{Holder, MountElsewhere, Wanted};
use crate::{event::Text, table::Dev};

#[derive(Serialize, Deserialize)]
pub enum Job {
    /// Where a path leads, wherever that is.
    Follow(Text),
    /// Where a path leads, without a step outside the roots.
    Resolve {
        path: Text,
        roots: Vec<Text>,
    },
    /// As `Resolve`, but stops where a symlink has led into another filesystem, which may be hung.
    Locate {
        target: Text,
        roots: Vec<Text>,
    },
    /// The last step of `Mount`, for one that was cut short.
    Propagate {
        target: Text,
        propagation: Option<Propagation>,
    },
    Mount {
        spec: MountSpec,
        target: Text,
        roots: Vec<Text>,
    },
    Unmount {
        target: Text,
        how: UnmountMode,
        only_id: Option<u32>,
    },
    /// Removes an empty directory or an empty file.
    Remove(Text),
    /// Asks the filesystem mounted on this path something that only its server can answer.
    Probe(Text),
    /// These two take the ids and targets of the mounts in question.
    FindOpenFiles(Vec<(u32, Text)>),
    FindMappedFiles(Vec<(u32, Text)>),
    FindCopies(Wanted),
    FindDevice(Text),
    FindRpcWaiters,
}

#[derive(Clone, Debug, Eq, Hash, PartialEq, Serialize, Deserialize)]
pub struct MountSpec {
    pub what: Mountable,
    /// `MOUNT_ATTR_*`
    pub attributes: u32,
    /// Whether an option chose how access times are kept.
    pub sets_atime: bool,
    pub propagation: Option<Propagation>,
}

#[derive(Clone, Debug, Eq, Hash, PartialEq, Serialize, Deserialize)]
pub enum Mountable {
    Bind { source: Text, recursive: bool },
    Filesystem(Filesystem),
}

impl Mountable {
    pub fn may_need_helper(&self) -> bool {
        matches!(self, Self::Filesystem(what) if !what.is_direct())
    }
}

#[derive(Clone, Eq, Hash, PartialEq, Serialize, Deserialize)]
pub struct Filesystem {
    pub fstype: String,
    pub source: Text,
    /// Those for the filesystem itself.
    pub options: Vec<Text>,
    /// Those that became attributes, as a helper expects them.
    pub generic_options: Vec<Text>,
    pub secrets: Vec<Text>,
}

impl Filesystem {
    /// Whether it is mounted by syscall even if a helper is installed.
    pub fn is_direct(&self) -> bool {
        matches!(&*self.fstype, "tmpfs" | "overlay" | "nfs" | "nfs4")
    }
}

impl std::fmt::Debug for Filesystem {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Filesystem").field("fstype", &self.fstype).finish_non_exhaustive()
    }
}

#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq, Serialize, Deserialize)]
pub enum Propagation {
    Private,
    Slave,
    Shared,
    Unbindable,
}

#[derive(Clone, Copy, Debug, Default, Eq, Hash, PartialEq, Serialize, Deserialize)]
pub struct UnmountMode {
    pub lazy: bool,
    pub force: bool,
}

#[derive(Serialize, Deserialize)]
pub enum Message {
    /// A helper runs, as the leader of a process group with this id.
    HelperStarted(i32),
    /// A lazy unmount has taken effect. Only its teardown is left.
    Detached,
    Finished(Result<Reply, JobError>),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    Changed,
    Unchanged,
    /// The path leads here. For a mount, which was not made: its target has a symlink in it.
    Resolved {
        path: Text,
        ends_in_symlink: bool,
    },
    /// The target does not hold what the table said, so nothing was done.
    Raced,
    Holders(Vec<Holder>),
    Copies(Vec<MountElsewhere>),
    Device(Option<Dev>),
    Found(bool),
}

#[derive(Clone, Debug, Eq, PartialEq, Serialize, Deserialize, thiserror::Error)]
pub enum JobError {
    #[error("{0}")]
    Malformed(String),
    #[error("{0} leads outside the directories given by --allow-under")]
    Outside(Text),
    #[error("{0}")]
    Occupied(String),
    /// `code` is an errno's name, or `helper_failed`.
    #[error("{message}")]
    Refused { code: String, message: String },
}
