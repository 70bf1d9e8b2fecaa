//! A node that is busy, with nothing wrong.

use std::{
    fs,
    sync::atomic::{AtomicU32, Ordering},
    time::Instant,
};

use mountscope_tests::{Daemon, Sandbox, fuse::Fuse, mounts, run, wait_until, while_repeating};
use rustix::mount::{UnmountFlags, unmount};
use serde_json::Value;

use super::support::{STUCK_AFTER, all_alerts, why_route};

#[test]
fn a_busy_node_raises_nothing_and_why_fails_no_unmount() {
    let sandbox = Sandbox::enter();
    let mut daemon = Daemon::start(&sandbox, &[]);
    let [direct, helped, volume, fuse] =
        ["direct", "helped", "volume", "fuse"].map(|name| sandbox.dir(name));
    let _server = Fuse::mount(&fuse);
    mounts::tmpfs(&volume);
    for pod in 0..100 {
        mounts::bind(&volume, sandbox.dir(&format!("pod-{pod}")));
    }

    let failures = AtomicU32::new(0);
    let by_syscall = || {
        mounts::tmpfs(&direct);
        mounts::unmount(&direct);
        // Cleanup code often unmounts until it fails.
        unmount(&direct, UnmountFlags::empty()).unwrap_err();
        failures.fetch_add(1, Ordering::Relaxed);
        // Also keeps this loop from outrunning a daemon that is emulated.
        assert_eq!(daemon.check(&direct)["mounted"], false);
    };
    let by_helper = || {
        run(&["mount", "--bind", &volume, &helped]);
        run(&["umount", &helped]);
    };
    let read = || {
        fs::read(format!("{fuse}/file")).unwrap();
    };
    let started = Instant::now();
    let mut questions = 0;
    while_repeating(&[&by_syscall, &by_helper, &read], || {
        wait_until("every detector to have had its time", || {
            daemon.get(&why_route(&direct));
            questions += 1;
            // More failures than it takes to make a storm.
            questions >= 3
                && failures.load(Ordering::Relaxed) > 11
                && started.elapsed() > STUCK_AFTER * 2
        });
    });

    assert_eq!(all_alerts(&mut daemon), [] as [Value; 0]);
    assert!(daemon.events_of("helper").len() >= 2);
}

#[test]
fn failures_between_successes_are_no_storm_even_when_they_are_left_out() {
    let sandbox = Sandbox::enter();
    let mut daemon = Daemon::start(&sandbox, &[]);
    let target = sandbox.dir("target");
    for _ in 0..3000 {
        mounts::tmpfs(&target);
        mounts::unmount(&target);
        unmount(&target, UnmountFlags::empty()).unwrap_err();
    }
    daemon.wait_for("lost", |event| event["lost"]["where"] == "flood");
    assert_eq!(all_alerts(&mut daemon), [] as [Value; 0]);
}
