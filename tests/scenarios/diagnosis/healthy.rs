//! A node that is busy, with nothing wrong.

use std::{fs, time::Instant};

use mountscope_tests::{Daemon, Sandbox, fuse::Fuse, mounts, wait_until};
use rustix::mount::{UnmountFlags, unmount};
use serde_json::Value;

use super::support::{STUCK_AFTER, all_alerts, run, while_repeating, why_route};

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

    let by_syscall = || {
        mounts::tmpfs(&direct);
        mounts::unmount(&direct);
        // Cleanup code often unmounts until it fails.
        unmount(&direct, UnmountFlags::empty()).unwrap_err();
    };
    let by_helper = || {
        run("mount", &["--bind", &volume, &helped]);
        run("umount", &[&helped]);
    };
    let read = || {
        fs::read(format!("{fuse}/file")).unwrap();
    };
    let (started, mut questions) = (Instant::now(), 0);
    while_repeating(&[&by_syscall, &by_helper, &read], || {
        wait_until("every detector to have had its time", || {
            daemon.get(&why_route(&direct));
            questions += 1;
            questions >= 5 && started.elapsed() > STUCK_AFTER * 2
        });
    });

    assert_eq!(all_alerts(&mut daemon), [] as [Value; 0]);
    let failures =
        daemon.events_of("call").into_iter().filter(|it| it["call"]["error"] == "EINVAL");
    assert!(failures.count() > 11, "too few failures for a storm anyway");
    assert!(daemon.events_of("helper").len() >= 2);
}
