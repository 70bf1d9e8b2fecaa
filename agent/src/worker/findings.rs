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
    /// As in that namespace's mountinfo.
    pub id: u32,
    /// An unmount here would propagate to it, so whatever holds it makes that unmount fail.
    pub propagated: bool,
}

/// Where a mount hangs on a shared parent. An unmount takes along all that hang in the same place.
#[derive(Clone, Serialize, Deserialize)]
pub struct Anchor {
    group: u32,
    /// Within the parent's filesystem.
    place: Text,
}

impl Anchor {
    pub fn of(mount: &Mount, parent: &Mount) -> Option<Self> {
        Some(Self { group: parent.peer_group()?, place: place_of(mount, parent)? })
    }

    pub fn reaches(&self, mount: &Mount, parent: &Mount) -> bool {
        parent.followed_groups().chain(parent.peer_group()).any(|group| group == self.group)
            && place_of(mount, parent).as_ref() == Some(&self.place)
    }
}

fn place_of(mount: &Mount, parent: &Mount) -> Option<Text> {
    let below = path::below(&mount.target, &parent.target)?;
    Some(path::join(parent.root.as_ref()?, path::components(below)))
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Wanted {
    /// Any mount of a device. btrfs shows a number of its own, so the name counts too.
    Device(Dev, Text),
    /// Any mount of this directory, or of a part of it.
    Data(Dev, Text, Option<Anchor>),
    Target(Text),
}

impl Wanted {
    pub fn is_propagated(&self, mount: &Mount, parent: Option<&Mount>) -> bool {
        matches!((self, parent), (Self::Data(.., Some(anchor)), Some(parent)) if anchor.reaches(mount, parent))
    }

    pub fn matches(&self, mount: &Mount) -> bool {
        match self {
            Self::Device(dev, name) => mount.dev == *dev || mount.source.as_ref() == Some(name),
            Self::Data(dev, top, _) => {
                mount.dev == *dev
                    && mount.root.as_ref().is_some_and(|root| path::is_at_or_under(root, top))
            }
            Self::Target(target) => mount.target == *target,
        }
    }
}
