//! Takes a worker out of the daemon's cgroup, and so whatever that worker starts.
//!
//! A container runtime or systemd ends the daemon by killing all that is in its cgroup, and waits until
//! that is empty. A FUSE server in there would die with its unwritten data, and a worker that cannot be
//! killed would keep the pod from ending. The worker moves itself before its first job, because the
//! daemon may be killed without warning, and the kernel does not move a task that is exiting.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use mountscope_sys::procfs::Procfs;
use nix::{
    sched::{CloneFlags, setns},
    sys::statfs::{CGROUP_SUPER_MAGIC, CGROUP2_SUPER_MAGIC, statfs},
};
use serde::{Deserialize, Serialize};

/// Where systemd, runc and kubelet all expect the hierarchies. To find them in mountinfo instead would
/// make each worker's start as slow as the table is long.
pub const MOUNT_POINT: &str = "/sys/fs/cgroup";
/// The workers' cgroup, at the top of a hierarchy. It is a leaf, since version 2 allows no process in a
/// cgroup whose children have controllers.
const NAME: &str = "mountscope-workers";
/// systemd may remove an empty cgroup that it does not know, even between its making and its use.
const MAX_ATTEMPTS: usize = 3;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Placement {
    Moved,
    /// The daemon is in the root cgroup or in that of PID 1. Neither is ended while any process of this
    /// pid namespace could go on.
    NothingToLeave,
    /// The worker is still in the daemon's cgroup, in one hierarchy at least.
    Failed(CgroupError),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
pub enum CgroupError {
    #[error("their cgroups cannot be read from procfs: {0}")]
    Unreadable(String),
    #[error("the hierarchy `{0}` is not mounted under {MOUNT_POINT}")]
    NotMounted(String),
    #[error("{0} shows nothing outside that cgroup")]
    Enclosed(String),
    #[error("they cannot join {path}: {reason}")]
    Refused { path: String, reason: String },
}

/// Moves this process, which must have only one thread, in each hierarchy in which that is needed.
pub fn leave(procfs: &Procfs) -> Placement {
    enter_namespace_of_init(procfs);
    let own = match procfs.line("self/cgroup") {
        Ok(own) => own,
        // This kernel has no cgroups.
        Err(error) if error.kind() == io::ErrorKind::NotFound => String::new(),
        Err(error) => return Placement::Failed(CgroupError::Unreadable(error.to_string())),
    };
    let of_init = procfs.line("1/cgroup").unwrap_or_default();
    let mut placement = Placement::NothingToLeave;
    for line in own.lines().filter(|line| !of_init.lines().any(|other| other == *line)) {
        let mut fields = line.splitn(3, ':').skip(1);
        let Some((controllers, path)) = fields.next().zip(fields.next()) else { continue };
        // One failure does not stop the rest, since a kill goes by a single hierarchy.
        match (leave_in(controllers, path), &placement) {
            (Ok(false), _) | (_, Placement::Failed(_)) => {}
            (Ok(true), _) => placement = Placement::Moved,
            (Err(error), _) => placement = Placement::Failed(error),
        }
    }
    placement
}

/// With `nsdelegate`, which systemd sets, no process can be moved out of the mover's cgroup namespace.
/// If this fails the move may work all the same, so only the move's own failure is reported.
fn enter_namespace_of_init(procfs: &Procfs) {
    if let Ok(namespace) = procfs.file("1/ns/cgroup") {
        let _ = setns(namespace, CloneFlags::CLONE_NEWCGROUP);
    }
}

/// Leaves the cgroup `own` of one hierarchy, and says whether there was any need to.
fn leave_in(controllers: &str, own: &str) -> Result<bool, CgroupError> {
    let Some(hierarchy) = Hierarchy::find(controllers) else {
        let name = if controllers.is_empty() { "cgroup2" } else { controllers };
        return if own == "/" { Ok(false) } else { Err(CgroupError::NotMounted(name.to_owned())) };
    };
    let is_whole = hierarchy.is_whole();
    if (own == "/" || !is_whole) && hierarchy.has_this_process_at_top() {
        let top = hierarchy.top.display().to_string();
        return if is_whole { Ok(false) } else { Err(CgroupError::Enclosed(top)) };
    }
    let cgroup = hierarchy.top.join(NAME);
    let mut result = hierarchy.join(&cgroup);
    for _ in 1..MAX_ATTEMPTS {
        result = result.or_else(|_| hierarchy.join(&cgroup));
    }
    result.map(|()| true).map_err(|error| CgroupError::Refused {
        path: cgroup.display().to_string(),
        reason: error.to_string(),
    })
}

/// Where the hierarchy with these controllers is mounted. Version 2 has none.
pub(crate) fn top_of(controllers: &str) -> Option<PathBuf> {
    Hierarchy::find(controllers).map(|hierarchy| hierarchy.top)
}

/// The mount of one hierarchy of cgroups.
struct Hierarchy<'a> {
    top: PathBuf,
    /// As procfs lists them, such as `cpu,cpuacct` or `name=systemd`. Version 2 lists none.
    controllers: &'a str,
}

impl<'a> Hierarchy<'a> {
    fn find(controllers: &'a str) -> Option<Self> {
        let (names, magic) = if controllers.is_empty() {
            (vec!["", "unified"], CGROUP2_SUPER_MAGIC)
        } else {
            let names = [controllers].into_iter().chain(controllers.split(','));
            (names.map(|name| name.trim_start_matches("name=")).collect(), CGROUP_SUPER_MAGIC)
        };
        let mut places = names.into_iter().map(|name| Path::new(MOUNT_POINT).join(name));
        let top = places
            .find(|place| statfs(place).is_ok_and(|found| found.filesystem_type() == magic))?;
        Some(Self { top, controllers })
    }

    fn is_version_2(&self) -> bool {
        self.controllers.is_empty()
    }

    /// Whether the top is the root cgroup. A container is often shown only its own part.
    fn is_whole(&self) -> bool {
        if self.is_version_2() {
            !self.top.join("cgroup.type").exists()
        } else {
            self.top.join("release_agent").exists()
        }
    }

    fn has_this_process_at_top(&self) -> bool {
        let own = std::process::id().to_string();
        fs::read_to_string(self.top.join("cgroup.procs"))
            .is_ok_and(|pids| pids.lines().any(|pid| pid == own))
    }

    fn join(&self, cgroup: &Path) -> io::Result<()> {
        match fs::create_dir(cgroup) {
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => return Err(error),
            _ => {}
        }
        if self.controllers.split(',').any(|controller| controller == "cpuset") {
            // A new cpuset of version 1 takes no process until it has CPUs and memory nodes. The short
            // names are those of a mount with `noprefix`.
            for file in ["cpuset.cpus", "cpuset.mems", "cpus", "mems"] {
                if fs::read(cgroup.join(file)).is_ok_and(|list| list.trim_ascii().is_empty()) {
                    fs::write(cgroup.join(file), fs::read(self.top.join(file))?)?;
                }
            }
        }
        // Zero stands for the writer. The move of a whole process waits for an RCU grace period, which
        // that of the calling thread is spared, but version 2 lets no single thread go this far.
        fs::write(cgroup.join(if self.is_version_2() { "cgroup.procs" } else { "tasks" }), "0")
    }
}
