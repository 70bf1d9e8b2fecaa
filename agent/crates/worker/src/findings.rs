//! What workers are asked to look for on behalf of `why` and `doctor`, and what they find.

use std::{collections::BTreeSet, time::Duration};

use mountscope_model::{
    event::{Monotonic, Process, Syscall, Text},
    options::Flags,
    space::Space,
    table::{Dev, Mount, path},
};
use serde::{Deserialize, Serialize};

/// The most holders, and the most copies, that one search reports.
pub const MAX_FOUND: usize = 1000;

/// A mount point in a shared parent mount. An unmount propagates to every mount that has the same
/// mount point in a peer or a slave of that parent.
#[derive(Clone, Serialize, Deserialize)]
pub struct SharedMountPoint {
    /// The parent's peer group.
    group: u32,
    /// The mount point's path within the parent's filesystem.
    place: Text,
}

impl SharedMountPoint {
    pub fn of(mount: &Mount, parent: &Mount) -> Option<Self> {
        Some(Self { group: parent.peer_group()?, place: place_of(mount, parent)? })
    }

    /// Whether an unmount at this mount point propagates to `mount`, whose parent is `parent`.
    pub fn reaches(&self, mount: &Mount, parent: &Mount) -> bool {
        parent.master_groups().chain(parent.peer_group()).any(|group| group == self.group)
            && place_of(mount, parent).as_ref() == Some(&self.place)
    }
}

/// The path of a mount's mount point within the filesystem of its parent.
pub fn place_of(mount: &Mount, parent: &Mount) -> Option<Text> {
    let below = path::below(&mount.target, &parent.target)?;
    Some(path::join(parent.root.as_ref()?, path::components(below)))
}

/// Which mounts to look for in other namespaces.
#[derive(Clone, Serialize, Deserialize)]
pub enum MountQuery {
    /// Any mount of one of these `filesystems` or from this `path`, and any bind of one of these `nodes`.
    /// Each node is given by its filesystem and its path in that.
    Device {
        filesystems: Vec<Dev>,
        path: Text,
        nodes: Vec<(Dev, Text)>,
    },
    /// Any mount that shows this directory of the device, or something below it.
    Data(Dev, Text, Option<SharedMountPoint>),
    Target(Text),
}

impl MountQuery {
    pub fn is_propagated(&self, mount: &Mount, parent: Option<&Mount>) -> bool {
        let Self::Data(.., Some(mount_point)) = self else { return false };
        parent.is_some_and(|parent| mount_point.reaches(mount, parent))
    }

    pub fn is_bind_of_node(&self, mount: &Mount) -> bool {
        let is_bound =
            |(dev, path): &(Dev, Text)| mount.dev == *dev && mount.root.as_ref() == Some(path);
        matches!(self, Self::Device { nodes, .. } if nodes.iter().any(is_bound))
    }

    pub fn matches(&self, mount: &Mount) -> bool {
        match self {
            Self::Device { filesystems, path, .. } => {
                // btrfs shows an anonymous device number, which is known only where the probes run.
                let is_btrfs_on_it = mount.is_btrfs() && mount.source.as_ref() == Some(path);
                filesystems.contains(&mount.dev) || is_btrfs_on_it || self.is_bind_of_node(mount)
            }
            Self::Data(dev, top, _) => {
                mount.dev == *dev
                    && mount.root.as_ref().is_some_and(|root| path::is_at_or_under(root, top))
            }
            Self::Target(target) => mount.target == *target,
        }
    }
}

/// The mounts and the devices whose holders are wanted.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct HolderQuery {
    /// The ids of the mounts. An id is unique across all namespaces.
    pub ids: BTreeSet<u32>,
    /// Their targets and their filesystems, which only narrow the search.
    pub targets: BTreeSet<Text>,
    pub filesystems: Vec<Dev>,
    /// Block devices. Any file on them counts, and so does their own node.
    pub devices: Vec<Dev>,
}

/// A mount, and the way to it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Place {
    /// The thread that has it at `target`, or `None` if it is in our own namespace.
    pub thread: Option<u32>,
    pub target: Text,
    pub id: u32,
}

impl Place {
    pub fn of(mount: &Mount, thread: Option<u32>) -> Self {
        Self { thread, target: mount.target.clone(), id: mount.id }
    }
}

/// How a health check has ended.
#[derive(Serialize, Deserialize)]
pub enum Checked {
    Answered(Space),
    /// The mount was reached, and its filesystem has answered "Permission denied".
    Refused,
    /// The same with "No such file or directory".
    HasNoRoot,
    /// It is NFS, and has been shut down by hand.
    ShutDown,
    /// A worker of another process is waiting for this filesystem already, as a progress message has said.
    LeftToAnother,
}

/// Where a walk along some names has ended.
#[derive(Serialize, Deserialize)]
pub enum Lookup {
    /// They all exist. If the last is a block device, this has its number.
    Exists(Option<Dev>),
    Missing,
    /// The name with this index is a symlink.
    Symlink {
        index: usize,
        link: Text,
    },
}

/// Where a walk has ended that was to stay inside one mount.
#[derive(Serialize, Deserialize)]
pub enum WalkEnd {
    /// At a directory, with no symlink on the way.
    Exists,
    /// At a name that is missing or is a file, with no symlink on the way.
    NoDirectory,
    /// At the name with this index, which is a symlink.
    Symlink { index: usize, link: Text },
    /// The mount is not where it was said to be, or one of the names is a mount point.
    OtherMount,
    /// The filesystem would have had to be asked.
    NotCached,
}

/// A mount namespace as one of its threads sees it, from that thread's root directory.
#[derive(Clone, Serialize, Deserialize)]
pub struct NamespaceView {
    pub mnt_ns: u32,
    pub pid: u32,
    pub thread: u32,
    /// The path of its root directory in that namespace.
    pub root: Text,
    pub name: Option<Text>,
    pub cgroup: Option<Text>,
    /// When its process started, in nanoseconds since the boot.
    pub started: Option<u64>,
    /// Whether it sees what PID 1 sees, so that it is no container.
    pub is_like_init: bool,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Namespaces {
    pub views: Vec<NamespaceView>,
    /// The processes that may not be looked at, and whose namespaces are not among those above.
    pub denied: Vec<u32>,
    /// The filesystems for whose answer a worker of any process is waiting, and since when.
    pub unanswered_checks: Vec<(Dev, Monotonic)>,
}

impl Namespaces {
    /// Says what could not be seen, if there is anything.
    pub fn what_is_hidden(&self) -> Option<String> {
        // With `hidepid`, procfs does not even list the processes that a user may not look at.
        if !rustix::process::geteuid().is_root() {
            return Some(
                "other users' processes and namespaces are hidden: run this as root".to_owned(),
            );
        }
        (!self.denied.is_empty()).then(|| Self::refusal("mount namespace", &self.denied))
    }

    /// Says that the kernel has refused to show `what` of these processes.
    pub fn refusal(what: &str, pids: &[u32]) -> String {
        let others = pids.len().checked_sub(2).map(|more| format!(" and of {} more", more + 1));
        format!(
            "the kernel refuses to show the {what} of process {}{}, for want of CAP_SYS_PTRACE or by a \
             security policy",
            pids.first().unwrap_or(&0),
            others.unwrap_or_default()
        )
    }
}

/// A mount call in which a thread is asleep.
#[derive(Clone, Eq, PartialEq, Serialize, Deserialize)]
pub struct SleepingCall {
    pub process: Process,
    pub syscall: Syscall,
    pub target: Option<Text>,
    pub mnt_ns: u32,
    /// How often the thread has gone to sleep. While this stays the same, it has not woken.
    pub sleeps: u64,
}

#[derive(Serialize, Deserialize)]
pub struct Kubelet {
    /// Its root directory. This is `None` if its pods' directories or their mounts are not in our namespace.
    pub root: Option<Text>,
    /// The cgroups that have a process, which tell which pods run.
    pub cgroups: Vec<Text>,
}

/// kubelet's directory for one pod.
#[derive(Clone, Serialize, Deserialize)]
pub struct PodDirectory {
    pub path: Text,
    /// The paths on which its CSI and network volumes should be mounted.
    pub volumes: Vec<Text>,
    /// Whether kubelet has ever started a container of it.
    pub has_run: bool,
    /// Whether kubelet has taken away its token, or its other volumes that need no driver.
    pub has_lost_local_volumes: bool,
    /// For how long the directory has not changed.
    pub age: Duration,
}

/// A path of the host that a container's runtime was asked to bind into it.
#[derive(Default, Serialize, Deserialize)]
pub struct Bind {
    /// This is empty for a mount of another kind, such as a tmpfs.
    pub source: Text,
    pub target: Text,
    pub restrictions: Flags,
    /// Whether mounts in it are to propagate to the host.
    pub is_shared: bool,
}
