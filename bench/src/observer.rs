//! The daemon or one of its peers, with its output going to a file on disk.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{BufRead, BufReader},
    process::{Child, Command, Stdio},
    thread,
    time::Duration,
};

use aya::sys::{Stats, enable_stats};
use mountscope_tests::{Api, Sandbox, mounts, processes, wait_until};
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use rustix::mount::{MountFlags, mount};
use tempfile::NamedTempFile;

use crate::{cpu, load::Toggle};

/// An observer that prints nothing for this long has no events left in a batch or a buffer.
const QUIET: Duration = Duration::from_millis(150);

/// Compares the daemon's table with the kernel's.
pub fn assert_exact(sandbox: &Sandbox) {
    let mut api = Api::connect(&sandbox.socket());
    wait_until("a current table", || api.get("/v1/status").expect(200)["stale"] == false);
    assert!(api.get("/v1/mounts?format=mountinfo").body == mounts::mountinfo(), "wrong table");
}

pub struct Observer {
    child: Child,
    output: NamedTempFile,
    ended_by: Signal,
}

impl Observer {
    pub fn mountscope(sandbox: &Sandbox, arguments: &[&str]) -> Self {
        Self::of_daemon(sandbox, sandbox.command(&["run"]).args(arguments))
    }

    pub fn of_daemon(sandbox: &Sandbox, command: &mut Command) -> Self {
        let daemon = Self::spawn(command).once_it_prints(|| ());
        let status = Api::connect(&sandbox.socket()).get("/v1/status").expect(200);
        assert_ne!(status["call_source"], "none", "the daemon has no probes: {status}");
        daemon
    }

    pub fn mountsnoop(sandbox: &Sandbox) -> Self {
        // mountsnoop finds its tracepoints in tracefs. Mounting it fails, harmlessly, if the host
        // has it mounted already.
        let _ = mount("tracefs", "/sys/kernel/tracing", "tracefs", MountFlags::empty(), None);
        Self::watching(sandbox, &mut Command::new("mountsnoop"))
    }

    pub fn findmnt(sandbox: &Sandbox) -> Self {
        let arguments = ["--poll", "--raw", "--noheadings"];
        let mut findmnt = Self::watching(sandbox, Command::new("findmnt").args(arguments));
        // findmnt installs no handler for SIGINT, so it ignores that signal if a shell started the
        // benchmark as a background job.
        findmnt.ended_by = Signal::SIGTERM;
        findmnt
    }

    /// The peers do not say when they are ready, so they are shown mounts until they print one.
    fn watching(sandbox: &Sandbox, command: &mut Command) -> Self {
        let bait = Toggle::new(sandbox, "bait");
        Self::spawn(command).once_it_prints(|| {
            // These calls fill a peer's output buffer. The tmpfs stays mounted, for a peer that
            // re-reads the table and so misses short-lived mounts.
            bait.flat_out(40);
            mounts::tmpfs(sandbox.path("lasting"));
        })
    }

    fn spawn(command: &mut Command) -> Self {
        let output = NamedTempFile::new().unwrap();
        let child = command.stdout(output.reopen().unwrap()).stderr(Stdio::null()).spawn();
        let child = child.unwrap_or_else(|error| panic!("{command:?}: {error}"));
        Self { child, output, ended_by: Signal::SIGINT }
    }

    fn once_it_prints(mut self, provoke: impl Fn()) -> Self {
        wait_until("an observer to start", || {
            assert_eq!(self.child.try_wait().unwrap(), None, "an observer has exited");
            provoke();
            self.printed_bytes() > 0
        });
        self
    }

    pub fn printed_bytes(&self) -> u64 {
        self.output.as_file().metadata().unwrap().len()
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Waits until it has worked off its backlog.
    pub fn settle(&self) {
        wait_until("an observer to catch up", || {
            let printed = self.printed_bytes();
            let spent = cpu::of_family(self.pid());
            thread::sleep(QUIET);
            printed == self.printed_bytes() && cpu::of_family(self.pid()) - spent < 5000.0
        });
    }

    /// Waits until the daemon has reported any container's set-up and released a burst's memory, which it does at its
    /// first tick a second later. A peer gets the same time, so that what each spends while idle counts alike.
    pub fn await_ticks(&self) {
        thread::sleep(Duration::from_millis(1600));
    }

    /// The CPU time that the observer and its children spend during `work`, and on catching up.
    pub fn spent_on(&self, work: impl FnOnce()) -> f64 {
        self.settle();
        let before = cpu::of_family(self.pid());
        work();
        self.settle();
        cpu::of_family(self.pid()) - before
    }

    /// The time for which its eBPF programs run during `work`, in any process. The kernel's statistics slow them down.
    pub fn probes_spent_on(&self, work: impl FnOnce()) -> f64 {
        let _statistics = enable_stats(Stats::RunTime).unwrap();
        let nanoseconds = || self.sum_over_bpf_objects("prog_id:", "run_time_ns:");
        let before = nanoseconds();
        work();
        (nanoseconds() - before) as f64 / 1000.0
    }

    /// The kernel's memory for its maps. Only the ring and a few arrays are also part of its resident memory.
    pub fn bytes_in_maps(&self) -> u64 {
        self.sum_over_bpf_objects("map_id:", "memlock:")
    }

    /// Adds up a field of fdinfo, once for each `id`.
    fn sum_over_bpf_objects(&self, id: &str, value: &str) -> u64 {
        let of_descriptor = |text: &String| {
            let field = |name: &str| {
                text.lines().find_map(|line| line.strip_prefix(name)?.trim().parse::<u64>().ok())
            };
            field(id).zip(field(value))
        };
        let descriptors = processes::descriptors(self.pid());
        BTreeMap::from_iter(descriptors.iter().filter_map(of_descriptor)).values().sum()
    }

    /// The percentage of a core that it takes while nothing happens, with the workers that come and go meanwhile.
    pub fn idle_percentage(&self, time: Duration) -> f64 {
        // A daemon's first look at every filesystem and namespace is part of its start.
        thread::sleep(Duration::from_secs(5));
        self.settle();
        let before = cpu::of_family_and_reaped(self.pid());
        thread::sleep(time);
        100.0 * (cpu::of_family_and_reaped(self.pid()) - before) / time.as_micros() as f64
    }

    /// Stops the observer, and returns all that it printed.
    pub fn into_lines(mut self) -> impl Iterator<Item = String> {
        kill(Pid::from_raw(self.pid() as i32), self.ended_by).unwrap();
        self.child.wait().unwrap();
        BufReader::new(File::open(self.output.path()).unwrap()).lines().map(Result::unwrap)
    }
}

impl Drop for Observer {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
