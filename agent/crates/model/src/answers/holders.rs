//! What keeps a mount or a device in use, and where else it is mounted.

use serde::{Deserialize, Serialize};

use crate::event::Text;

/// The way in which a [`Holder`] holds a mount or a device.
#[derive(
    Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd, Serialize, Deserialize, strum::Display,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum HolderKind {
    Cwd,
    Root,
    Fd,
    Mmap,
    Exe,
    ChildMount,
    Loop,
    Swap,
    /// A Unix socket that is bound to a path.
    Socket,
    /// A file that is registered with an io_uring.
    IoUring,
    /// An overlay that has a layer there.
    Overlay,
    /// A bind mount of a device's node.
    DeviceBind,
    /// Another block device that is built on this one.
    Device,
    /// A mount that has been unmounted lazily, and is still in use.
    Detached,
    /// A mount in a namespace that has no process which we can see.
    Namespace,
}

/// Something that makes an unmount fail with EBUSY, or that keeps a device in use.
#[derive(Clone, Debug, Eq, PartialEq, Serialize, Deserialize)]
pub struct Holder {
    pub kind: HolderKind,
    pub pid: Option<u32>,
    /// The process's name, or the loop device's.
    pub name: Option<Text>,
    /// The file or directory that is held, or the target of the child mount.
    pub path: Text,
    #[serde(default)]
    pub cgroup: Option<Text>,
}

impl Holder {
    /// A holder that is no process.
    pub fn without_process(kind: HolderKind, path: &Text) -> Self {
        Self { kind, pid: None, name: None, path: path.clone(), cgroup: None }
    }
}

/// A mount in another namespace, and a process there.
#[derive(Clone, Debug, Eq, PartialEq, Serialize, Deserialize)]
pub struct MountElsewhere {
    pub mnt_ns: u32,
    pub pid: u32,
    pub name: Option<Text>,
    pub target: Text,
    /// The mount's id in that namespace's mountinfo.
    pub id: u32,
    /// Whether an unmount in our namespace would propagate to this mount. If so, whatever holds
    /// this mount makes that unmount fail.
    pub propagated: bool,
    #[serde(default)]
    pub cgroup: Option<Text>,
}
