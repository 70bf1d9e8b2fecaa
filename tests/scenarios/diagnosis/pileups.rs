//! `mount_pileup`: a stack on one path, and a namespace that nears fs.mount-max.

use std::{fs, process};

use mountscope_tests::{Daemon, Sandbox, host, mounts, wait_until};
use nix::sys::signal::Signal;
use rustix::{
    io::Errno,
    mount::{UnmountFlags, mount_bind, mount_bind_recursive, unmount},
};

use super::support::{all_alerts, assert_says, cleared, raised};

#[test]
fn a_mount_that_doubles_is_one_alert_and_the_daemon_goes_on_answering() {
    let sandbox = Sandbox::enter();
    let mut daemon = Daemon::start(&sandbox, &[]);
    for _ in 0..31 {
        mounts::tmpfs(sandbox.path("almost"));
    }
    let shared = sandbox.path("shared");
    let before = daemon.status()["mounts"].as_u64().unwrap();
    let doublings = if host::is_guest() { 10 } else { 14 };
    let target = mounts::stack(&shared, doublings);

    let alert = raised(&mut daemon, "mount_pileup", |_| true);
    assert_eq!(alert["alert"]["target"], target);
    assert_eq!(alert["process"]["pid"], process::id(), "{alert}");
    let stacked = (1 << doublings) - 1;
    wait_until("the whole stack", || daemon.status()["alerts"][0]["count"] == stacked);
    assert_eq!(daemon.status()["mounts"], before + 1 + stacked);
    mounts::tmpfs(sandbox.path("later"));
    assert_eq!(daemon.check(sandbox.path("later"))["mounted"], true);
    assert_eq!(daemon.check(&target)["mounted"], true);

    unmount(&shared, UnmountFlags::DETACH).unwrap();
    cleared(&mut daemon, &alert);
    assert_eq!(all_alerts(&mut daemon).len(), 1);
}

#[test]
fn a_stack_that_overflows_the_ring_ends_exact() {
    let sandbox = Sandbox::enter();
    let mut daemon = Daemon::start(&sandbox, &["--ring-size", "64K"]);
    daemon.signal(Signal::SIGSTOP);
    let stack = mounts::stack(&sandbox.path("shared"), 9);
    daemon.signal(Signal::SIGCONT);
    // These meet the resync, and each slips a mount beneath every one that it has read.
    (0..2).for_each(|_| mount_bind_recursive(&stack, &stack).unwrap());
    daemon.wait_for("resync", |_| true);
    daemon.assert_table_is_exact();
}

/// Puts the limit back when dropped.
struct MountMax(String);

impl MountMax {
    const FILE: &str = "/proc/sys/fs/mount-max";

    fn set(limit: usize) -> Self {
        assert!(host::is_guest(), "fs.mount-max belongs to the whole machine");
        let before = Self(fs::read_to_string(Self::FILE).unwrap());
        fs::write(Self::FILE, limit.to_string()).unwrap();
        before
    }
}

impl Drop for MountMax {
    fn drop(&mut self) {
        let _ = fs::write(Self::FILE, &self.0);
    }
}

#[scenario(GuestOnly)]
fn the_limit_is_named_before_it_is_reached_and_when_a_mount_fails() {
    let sandbox = Sandbox::enter();
    let _limit = MountMax::set(100);
    let mut daemon = Daemon::start(&sandbox, &[]);
    let source = sandbox.dir("source");
    let leaks = sandbox.path("leaks");
    mounts::tmpfs(&leaks);
    let mut names = 0..;
    let mut leak = || mount_bind(&source, sandbox.dir(&format!("leaks/{}", names.next().unwrap())));
    for _ in daemon.status()["mounts"].as_u64().unwrap()..75 {
        leak().unwrap();
    }
    assert_eq!(daemon.status()["alerts"], serde_json::json!([]));

    assert_eq!((0..100).find_map(|_| leak().err()), Some(Errno::NOSPC));
    let alert = raised(&mut daemon, "mount_pileup", |alert| alert["limit"] == 100);
    assert!((80..=100).contains(&alert["alert"]["count"].as_u64().unwrap()), "{alert}");
    assert_says(&alert, "fs.mount-max");
    assert_says(
        &daemon.wait_for("call", |event| event["call"]["error"] == "ENOSPC"),
        "fs.mount-max",
    );

    unmount(&leaks, UnmountFlags::DETACH).unwrap();
    cleared(&mut daemon, &alert);
    assert_eq!(all_alerts(&mut daemon).len(), 1);
}
