//! What workers are asked to look for on behalf of `why`, and what they find.

use serde::{Deserialize, Serialize};

use crate::{
    event::Text,
    table::{Dev, Mount, path},
};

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
}

/// Something that makes an unmount fail with EBUSY.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Holder {
    pub kind: HolderKind,
    pub pid: Option<u32>,
    /// The process's name, or the loop device's.
    pub name: Option<Text>,
    /// What it holds, or where the child is mounted.
    pub path: Text,
}

/// A mount in another namespace, and a process there.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MountElsewhere {
    pub mnt_ns: u32,
    pub pid: u32,
    pub name: Option<Text>,
    pub target: Text,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Wanted {
    /// Any mount of a device. btrfs shows a number of its own, so the name counts too.
    Device(Dev, Text),
    /// Any mount of this directory, or of a part of it.
    Data(Dev, Text),
    Target(Text),
}

impl Wanted {
    pub fn matches(&self, mount: &Mount) -> bool {
        match self {
            Self::Device(dev, name) => mount.dev == *dev || mount.source.as_ref() == Some(name),
            Self::Data(dev, top) => {
                mount.dev == *dev
                    && mount.root.as_ref().is_some_and(|root| path::is_at_or_under(root, top))
            }
            Self::Target(target) => mount.target == *target,
        }
    }
}
