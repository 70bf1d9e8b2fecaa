//! A tree of cgroups that stands for a whole node's.

use std::{
    fs,
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant},
};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use rustix::mount::{MountFlags, UnmountFlags, mount_bind, mount_remount, unmount};

use crate::wait_until;

const MOUNT_POINT: &str = "/sys/fs/cgroup";
const REMOVAL_TIMEOUT: Duration = Duration::from_secs(10);

/// A new cgroup in each hierarchy, below the test's own, which is bound over that hierarchy's mount. So
/// whatever the daemon takes for the top is the test's to remove, and nothing leaves the limits that the
/// tests were started under. When this is dropped, its processes are killed and it is removed.
pub struct NodeCgroups {
    tops: Vec<PathBuf>,
    /// Where the same cgroups are without the binds.
    made: Vec<PathBuf>,
}

impl NodeCgroups {
    /// Call this in a sandbox. It gives `None` if no hierarchy is mounted.
    pub fn enter() -> Option<Self> {
        let name = format!("scenario-{:x}", fastrand::u64(..));
        let own = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
        let mut node = Self { tops: Vec::new(), made: Vec::new() };
        for line in own.lines() {
            let fields: Vec<&str> = line.splitn(3, ':').collect();
            let directories = match fields[1].trim_start_matches("name=") {
                "" => vec!["", "unified"],
                controllers => vec![controllers],
            };
            let mut tops = directories.iter().map(|name| Path::new(MOUNT_POINT).join(name));
            let Some(top) = tops.find(|top| top.join("cgroup.procs").exists()) else { continue };
            let cgroup = top.join(fields[2].trim_start_matches('/')).join(&name);
            make(&cgroup);
            mount_bind(&cgroup, &top).unwrap();
            node.tops.push(top);
            node.made.push(cgroup);
        }
        (!node.tops.is_empty()).then_some(node)
    }

    /// The directories of a cgroup, one in each hierarchy.
    pub fn directories(&self, path: &str) -> Vec<PathBuf> {
        self.tops.iter().map(|top| top.join(path)).collect()
    }

    pub fn make(&self, path: &str) {
        self.directories(path).iter().for_each(|cgroup| make(cgroup));
    }

    /// Shell commands by which a shell moves itself into a cgroup.
    pub fn script_to_join(&self, path: &str) -> String {
        let join = |cgroup: &PathBuf| format!("echo $$ >{}/cgroup.procs\n", cgroup.display());
        self.directories(path).iter().map(join).collect()
    }

    /// Whether a process is in this cgroup in every hierarchy.
    pub fn has(&self, path: &str, pid: u32) -> bool {
        self.directories(path).iter().all(|cgroup| members(cgroup).contains(&pid))
    }

    /// Kills what is in a cgroup and removes it, as a container runtime does.
    #[track_caller]
    pub fn destroy(&self, path: &str) {
        wait_until("the cgroup to become empty and be removed", || {
            self.directories(path).iter().all(|cgroup| try_to_destroy(cgroup))
        });
    }

    pub fn make_read_only(&self) {
        self.remount(MountFlags::RDONLY);
    }

    pub fn make_writable(&self) {
        self.remount(MountFlags::empty());
    }

    fn remount(&self, flags: MountFlags) {
        for top in &self.tops {
            mount_remount(top, MountFlags::BIND | flags, "").unwrap();
        }
    }
}

impl Drop for NodeCgroups {
    fn drop(&mut self) {
        for top in &self.tops {
            let _ = unmount(top, UnmountFlags::DETACH);
        }
        // This must not panic, since the test may be failing already.
        let deadline = Instant::now() + REMOVAL_TIMEOUT;
        while !self.made.iter().all(|cgroup| try_to_destroy(cgroup)) && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(10));
        }
    }
}

fn make(cgroup: &Path) {
    if cgroup.exists() {
        return;
    }
    let parent = cgroup.parent().unwrap();
    make(parent);
    fs::create_dir(cgroup).unwrap();
    for file in ["cpuset.cpus", "cpuset.mems"] {
        if let Ok(list) = fs::read(parent.join(file))
            && cgroup.join("tasks").exists()
        {
            fs::write(cgroup.join(file), list).unwrap();
        }
    }
}

fn members(cgroup: &Path) -> Vec<u32> {
    let pids = fs::read_to_string(cgroup.join("cgroup.procs")).unwrap_or_default();
    // A process of another pid namespace is listed as zero.
    pids.lines().map(|pid| pid.parse().unwrap()).filter(|pid| *pid != 0).collect()
}

/// Says whether the cgroup has gone, with all that were below it.
fn try_to_destroy(cgroup: &Path) -> bool {
    for pid in members(cgroup) {
        let _ = kill(Pid::from_raw(pid.cast_signed()), Signal::SIGKILL);
    }
    for entry in fs::read_dir(cgroup).into_iter().flatten().flatten() {
        if entry.path().is_dir() {
            try_to_destroy(&entry.path());
        }
    }
    fs::remove_dir(cgroup).is_ok() || !cgroup.exists()
}
