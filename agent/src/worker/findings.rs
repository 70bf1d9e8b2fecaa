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
    /// The file or directory that is held, or the target of the child mount.
    pub path: Text,
}

/// A mount in another namespace, and a process there.
#[derive(Clone, Debug, Serialize, Deserialize)]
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
}

/// A mount point in a shared parent mount. An unmount propagates to every mount that has the same
/// mount point in a peer or a slave of that parent.
#[derive(Clone, Serialize, Deserialize)]
pub struct Anchor {
    /// The parent's peer group.
    group: u32,
    /// The mount point's path within the parent's filesystem.
    place: Text,
}

impl Anchor {
    pub fn of(mount: &Mount, parent: &Mount) -> Option<Self> {
        Some(Self { group: parent.peer_group()?, place: place_of(mount, parent)? })
    }

    /// Whether an unmount at this anchor propagates to `mount`, whose parent is `parent`.
    pub fn reaches(&self, mount: &Mount, parent: &Mount) -> bool {
        parent.followed_groups().chain(parent.peer_group()).any(|group| group == self.group)
            && place_of(mount, parent).as_ref() == Some(&self.place)
    }
}

fn place_of(mount: &Mount, parent: &Mount) -> Option<Text> {
    let below = path::below(&mount.target, &parent.target)?;
    Some(path::join(parent.root.as_ref()?, path::components(below)))
}

/// Which mounts to look for in other namespaces.
#[derive(Clone, Serialize, Deserialize)]
pub enum Wanted {
    /// Any mount of the device with this number or this path. The path is needed for btrfs, which
    /// shows an anonymous device number.
    Device(Dev, Text),
    /// Any mount that shows this directory of the device, or something below it.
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
