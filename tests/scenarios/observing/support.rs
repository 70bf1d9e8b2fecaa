//! What these scenarios share.

use std::{
    fs,
    os::unix::{fs::MetadataExt, net::UnixStream},
    process::{Child, ExitStatus, Output, Stdio},
    sync::atomic::{AtomicBool, Ordering},
    thread,
};

use mountscope_tests::{Api, Daemon, Sandbox, eventually, host, mounts, wait_until};
use nix::{
    sched::{CloneFlags, setns, unshare},
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use serde_json::Value;

/// Runs `scenario` afresh with each table source that this kernel has.
pub fn with_each_source(scenario: impl Fn(&Sandbox, &mut Daemon)) {
    for source in [host::event_source(), "rescan"] {
        println!("with the source {source}");
        let sandbox = Sandbox::enter();
        scenario(&sandbox, &mut Daemon::start(&sandbox, &["--table-source", source]));
    }
}

pub fn with_and_without_a_daemon(scenario: impl Fn(&Sandbox)) {
    scenario(&Sandbox::enter());
    let sandbox = Sandbox::enter();
    let _daemon = Daemon::start(&sandbox, &[]);
    scenario(&sandbox);
}

/// `actual` has each field of `expected`, and may have more.
#[track_caller]
pub fn assert_has(actual: &Value, expected: Value) {
    for (key, value) in expected.as_object().unwrap() {
        assert_eq!(actual.get(key), Some(value), "`{key}` of {actual}");
    }
}

/// Stops the daemon, and gives the payloads of its `call` events.
#[track_caller]
pub fn all_calls(daemon: &mut Daemon) -> Vec<Value> {
    assert!(daemon.stop().success());
    daemon.events_of("call").iter().map(|event| event["call"].clone()).collect()
}

/// The events of one type so far, for the mounts on `target`.
pub fn events_at(daemon: &mut Daemon, kind: &str, target: &str) -> Vec<Value> {
    daemon.events_of(kind).into_iter().filter(|event| event["mount"]["target"] == target).collect()
}

/// The inode of the calling thread's mount namespace.
pub fn namespace() -> u64 {
    fs::metadata("/proc/thread-self/ns/mnt").unwrap().ino()
}

/// Runs `work` in a copy of the caller's mount namespace.
pub fn in_another_namespace<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| {
        let thread = scope.spawn(|| {
            unshare(CloneFlags::CLONE_NEWNS).unwrap();
            work()
        });
        thread.join().unwrap()
    })
}

/// Moves the calling thread into the mount namespace of a process.
pub fn enter_namespace_of(pid: u32) {
    unshare(CloneFlags::CLONE_FS).unwrap();
    setns(fs::File::open(format!("/proc/{pid}/ns/mnt")).unwrap(), CloneFlags::CLONE_NEWNS).unwrap();
}

/// The events that have this text anywhere, as in a path or a cgroup.
pub fn events_naming(daemon: &mut Daemon, name: &str) -> Vec<Value> {
    daemon.events().iter().filter(|event| event.to_string().contains(name)).cloned().collect()
}

pub fn mount_and_unmount(target: &str, times: usize) {
    for _ in 0..times {
        mounts::tmpfs(target);
        mounts::unmount(target);
    }
}

/// Gives the stderr of a command that must have ended with `code`.
#[track_caller]
pub fn exited_with(code: i32, output: &Output) -> String {
    let stderr = String::from_utf8_lossy(&output.stderr).into_owned();
    assert_eq!(output.status.code(), Some(code), "{stderr}");
    stderr
}

/// Tells a thread to stop, also when an assertion fails.
pub struct SetOnDrop<'a>(pub &'a AtomicBool);

impl Drop for SetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

/// A daemon whose stdout the scenario chooses. Killed when dropped.
pub struct Redirected {
    pub child: Child,
    pub api: Api,
}

impl Redirected {
    pub fn start(sandbox: &Sandbox, stdout: impl Into<Stdio>) -> Self {
        let mut command = sandbox.command(&["run", "--scope", "namespace"]);
        let child = command.stdout(stdout).stderr(Stdio::null()).spawn().unwrap();
        wait_until("the socket", || UnixStream::connect(sandbox.socket()).is_ok());
        let mut daemon = Self { child, api: Api::connect(&sandbox.socket()) };
        daemon.status();
        daemon
    }

    pub fn status(&mut self) -> Value {
        self.api.get("/v1/status").expect(200)
    }

    pub fn stop(&mut self) -> ExitStatus {
        kill(Pid::from_raw(self.child.id() as i32), Signal::SIGTERM).unwrap();
        eventually("the daemon to exit", || self.child.try_wait().unwrap())
    }
}

impl Drop for Redirected {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
