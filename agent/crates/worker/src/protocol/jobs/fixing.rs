//! The jobs of `fix`. Each checks its evidence again just before it acts.

use mountscope_model::{
    event::Text,
    options::Flags,
    table::{Dev, Mount},
};
use serde::{Deserialize, Serialize};

use super::Unmount;
use crate::findings::Place;

/// What mountinfo has said of a mount when the plan was made. Its id alone could by now be that of another mount.
#[derive(Clone, Eq, PartialEq, Serialize, Deserialize)]
pub struct ListedMount {
    pub id: u32,
    pub dev: Dev,
    pub target: Text,
    pub fstype: Text,
    pub source: Option<Text>,
    pub directory: Text,
    pub flags: Flags,
}

impl ListedMount {
    pub fn of(mount: &Mount) -> Self {
        Self {
            id: mount.id,
            dev: mount.dev,
            target: mount.target.clone(),
            fstype: mount.fstype.clone(),
            source: mount.source.clone(),
            directory: mount.former_directory(),
            flags: Flags::of_mount(&mount.options),
        }
    }

    pub fn place(&self, thread: Option<u32>) -> Place {
        Place { thread, target: self.target.clone(), id: self.id }
    }
}

/// How a job of `fix` has ended, unless it has failed.
#[derive(Serialize, Deserialize)]
pub enum Fixed {
    Done,
    /// Somebody else has done it, or it has got well by itself.
    Needless,
    /// Nothing was changed, for this reason.
    Refused(String),
}

/// Puts a bind of a working mount of the home namespace in the place of a dead mount.
#[derive(Clone, Serialize, Deserialize)]
pub struct Rebind {
    pub fresh: ListedMount,
    /// What is to be bound, below the root of `fresh`.
    pub sub_path: Text,
    pub dead: ListedMount,
    /// A process that sees the dead mount, and its namespace. This is `None` for the home namespace.
    pub container: Option<(u32, u32)>,
    pub flags: Flags,
    pub link: Link,
    /// Whether mounts that are made in it later are to propagate to its own copies.
    pub is_shared: bool,
}

/// How a new mount is tied to the one that it is a bind of.
#[derive(Clone, Copy, Debug, Eq, PartialEq, Serialize, Deserialize)]
pub enum Link {
    None,
    Slave,
    Peer,
}

/// Unmounts one mount of the pod with this uid, unless that has a process.
#[derive(Serialize, Deserialize)]
pub struct UnmountLeftover {
    pub pod: String,
    pub mount: ListedMount,
    pub unmount: Unmount,
}

/// Ends the connection of a FUSE filesystem, unless no request waits.
#[derive(Serialize, Deserialize)]
pub struct AbortConnection(pub Dev);

/// Shuts an NFS filesystem down, unless its server answers through this mount of it.
#[derive(Serialize, Deserialize)]
pub struct ShutDownNfs {
    pub dev: Dev,
    pub through: Option<Place>,
}

impl ShutDownNfs {
    /// The file of sysfs that does it, which Linux has since 6.5.
    pub fn file_of(dev: Dev) -> String {
        format!("fs/nfs/{dev}/shutdown")
    }
}
