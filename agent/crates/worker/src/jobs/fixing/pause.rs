//! Holds every process of a container still, for the moment in which its volume's place is bare.
//!
//! The container's cgroup is frozen, which its processes do not notice. Those that have no cgroup to themselves, such
//! as one that has come in through nsenter, are stopped by a signal.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    io,
    os::unix::fs::FileExt,
    path::Path,
    time::Duration,
};

use mountscope_sys::procfs::Procfs;
use rustix::process::{Pid, Signal, kill_process};

use super::comes_true;
use crate::{cgroup, jobs::processes};

const TIMEOUT: Duration = Duration::from_secs(1);

/// The processes go on when this is dropped.
pub struct Pause<'a> {
    procfs: &'a Procfs,
    mnt_ns: u32,
    freezer: Option<Freezer>,
    has_frozen: bool,
    stopped: BTreeSet<u32>,
}

struct Freezer {
    /// The cgroup's line in `/proc/PID/cgroup`.
    line: String,
    control: File,
    status: File,
    /// What is written to thaw it and to freeze it, and what its status has once it is frozen.
    words: [&'static str; 3],
}

impl Freezer {
    /// That of a process, if its cgroup has nobody from outside the namespace.
    fn find(pid: u32, mnt_ns: u32, procfs: &Procfs) -> Option<Self> {
        let lines = procfs.line(&format!("{pid}/cgroup")).ok()?;
        let of_line = |line: &str| {
            let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
            let (control, status, words) = match controllers {
                "" => ("cgroup.freeze", "cgroup.events", ["0", "1", "frozen 1"]),
                "freezer" => ("freezer.state", "freezer.state", ["THAWED", "FROZEN", "FROZEN"]),
                _ => return None,
            };
            let directory = cgroup::top_of(controllers)?.join(path.trim_start_matches('/'));
            let members = members_of(&directory);
            // A process that is exiting has no namespace.
            let is_inside = |member: &u32| {
                *member != 0 && procfs.namespace(member, "mnt").ok().is_none_or(|own| own == mnt_ns)
            };
            (members.contains(&pid) && members.iter().all(is_inside)).then_some(Self {
                line: line.to_owned(),
                control: File::options()
                    .read(true)
                    .write(true)
                    .open(directory.join(control))
                    .ok()?,
                status: File::open(directory.join(status)).ok()?,
                words,
            })
        };
        lines.lines().find_map(of_line)
    }

    fn has(&self, pid: u32, procfs: &Procfs) -> bool {
        let lines = procfs.line(&format!("{pid}/cgroup")).unwrap_or_default();
        lines
            .lines()
            .filter_map(|line| line.strip_prefix(&self.line))
            .any(|rest| rest.is_empty() || rest.starts_with('/'))
    }
}

fn members_of(cgroup: &Path) -> Vec<u32> {
    let own = fs::read_to_string(cgroup.join("cgroup.procs")).unwrap_or_default();
    let children =
        fs::read_dir(cgroup).into_iter().flatten().flatten().filter(|entry| entry.path().is_dir());
    own.lines()
        .flat_map(str::parse)
        .chain(children.flat_map(|child| members_of(&child.path())))
        .collect()
}

fn says(file: &File, words: &str) -> bool {
    let mut bytes = [0; 256];
    file.read_at(&mut bytes, 0).is_ok_and(|length| {
        bytes[..length].split(|byte| *byte == b'\n').any(|line| line == words.as_bytes())
    })
}

fn signal(pid: u32, signal: Signal) {
    Pid::from_raw(pid.cast_signed()).into_iter().for_each(|pid| _ = kill_process(pid, signal));
}

impl<'a> Pause<'a> {
    /// Finds what is to be frozen. Call this in the home namespace, which has the cgroups.
    pub fn prepare(pid: u32, mnt_ns: u32, procfs: &'a Procfs) -> Self {
        // Whoever ends our own container must not kill us while another is frozen.
        cgroup::leave(procfs);
        let freezer = Freezer::find(pid, mnt_ns, procfs);
        Self { procfs, mnt_ns, freezer, has_frozen: false, stopped: BTreeSet::new() }
    }

    /// Gives whether every process has come to a halt in time.
    pub fn begin(&mut self) -> io::Result<bool> {
        // The namespace of PID 1 is no container, but the node itself.
        if self.procfs.namespace(1, "mnt").ok() == Some(self.mnt_ns) {
            return Ok(false);
        }
        if let Some(Freezer { control, status, words: [thawed, frozen, is_frozen], .. }) =
            &self.freezer
        {
            // A container that somebody has paused stays so.
            if says(control, thawed) {
                self.has_frozen = true;
                control.write_all_at(frozen.as_bytes(), 0)?;
            }
            if !comes_true(TIMEOUT, || says(status, is_frozen)) {
                return Ok(false);
            }
        }
        Ok(comes_true(TIMEOUT, || self.stop_the_others()))
    }

    /// Gives whether all of them had stopped already. One that runs may still start another.
    fn stop_the_others(&mut self) -> bool {
        let procfs = self.procfs;
        let mut have_stopped = true;
        for (pid, threads) in processes::all(procfs) {
            let runs_inside = |thread: &u32| {
                procfs.namespace(thread, "mnt").ok() == Some(self.mnt_ns)
                    && procfs
                        .stat_column(*thread, 3)
                        .is_some_and(|state| !matches!(&*state, "T" | "t" | "Z" | "X"))
            };
            // Our own workers only look, and one of them may be waiting for its turn.
            let is_worker = || {
                processes::comm(pid)
                    .is_some_and(|name| *name == *crate::protocol::WORKER_NAME.to_bytes())
            };
            let is_frozen =
                || self.freezer.as_ref().is_some_and(|freezer| freezer.has(pid, procfs));
            if threads.iter().any(runs_inside) && !is_frozen() && !is_worker() {
                have_stopped = false;
                self.stopped.insert(pid);
                signal(pid, Signal::STOP);
            }
        }
        have_stopped
    }
}

impl Drop for Pause<'_> {
    fn drop(&mut self) {
        if let Some(Freezer { control, words: [thawed, ..], .. }) =
            self.freezer.as_ref().filter(|_| self.has_frozen)
        {
            let _ = control.write_all_at(thawed.as_bytes(), 0);
        }
        self.stopped.iter().for_each(|pid| signal(*pid, Signal::CONT));
    }
}
