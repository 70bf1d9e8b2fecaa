//! What the scenarios share: a private namespace, the real daemon, and a client for its socket.

mod api;
mod background;
pub mod bundle;
pub mod cgroups;
pub mod churn;
pub mod cluster;
pub mod container;
pub mod csi;
mod daemon;
pub mod disk;
pub mod every_feature;
pub mod faults;
pub mod floods;
pub mod fuse;
pub mod host;
pub mod mounts;
pub mod nfs;
pub mod processes;
mod running;
mod sandbox;
pub mod schema;
pub mod sshfs;
pub mod sys;

use std::{
    process::Command,
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::{Duration, Instant},
};

pub use api::{Api, Reply, encoded};
pub use background::Background;
pub use daemon::{Daemon, binary};
pub use running::Running;
pub use sandbox::Sandbox;

/// How long a test waits for something before it fails. It is generous, because emulated guests are
/// slow.
pub const WAIT_TIMEOUT: Duration = Duration::from_secs(90);

/// Waits until `look` finds something, and gives that.
#[track_caller]
pub fn eventually<T>(what: &str, mut look: impl FnMut() -> Option<T>) -> T {
    let started = Instant::now();
    let mut pause = Duration::from_millis(1);
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(started.elapsed() < WAIT_TIMEOUT, "gave up waiting for {what}");
        thread::sleep(pause);
        pause = (pause * 2).min(Duration::from_millis(50));
    }
}

#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    eventually(what, || condition().then_some(()));
}

/// Runs a program that must succeed, and gives what it printed.
#[track_caller]
pub fn run(words: &[&str]) -> String {
    let output = Command::new(words[0]).args(&words[1..]).output();
    let output = output.unwrap_or_else(|error| panic!("{words:?}: {error}"));
    assert!(output.status.success(), "{words:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).trim().to_owned()
}

/// Repeats each of `chores` in a thread of its own for as long as `work` takes.
pub fn while_repeating<T>(chores: &[&(dyn Fn() + Sync)], work: impl FnOnce() -> T) -> T {
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }
    let is_done = &AtomicBool::new(false);
    thread::scope(|scope| {
        let _stop = Stop(is_done);
        for chore in chores {
            scope.spawn(move || {
                while !is_done.load(Ordering::Relaxed) {
                    chore();
                    // Leaves a guest's one CPU some time for the daemon.
                    thread::sleep(Duration::from_millis(if host::is_guest() { 30 } else { 2 }));
                }
            });
        }
        work()
    })
}
