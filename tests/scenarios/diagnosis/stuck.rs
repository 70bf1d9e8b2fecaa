//! `call_stuck`, and the calls in flight that `status` shows.

use std::{fs, process, thread};

use mountscope_tests::{Daemon, Sandbox, disk::Disk, fuse::Fuse, mounts, run, wait_until};
use rustix::mount::mount_bind;
use serde_json::Value;

use super::support::{
    STUCK_AFTER, Undo, all_alerts, assert_says, cleared, list, nanoseconds, raised, show,
    with_slack,
};

fn is_in_flight(daemon: &Daemon, target: &str) -> bool {
    list(&daemon.status()["in_flight"]).iter().any(|call| call["target"] == target)
}

#[track_caller]
fn stuck_on(daemon: &mut Daemon, syscall: &str, target: &str) -> Value {
    let alert = raised(daemon, "call_stuck", |alert| alert["target"] == target);
    assert_eq!(alert["alert"]["syscall"], syscall);
    assert_eq!(alert["process"]["pid"], process::id());
    let age = nanoseconds(&alert["alert"]["age_ns"]);
    show(&format!("call_stuck in {syscall}"), age);
    assert!((STUCK_AFTER..with_slack(4)).contains(&age), "{alert}");
    alert
}

#[test]
fn a_call_that_hangs_is_one_alert_and_one_that_is_late_is_none() {
    let sandbox = Sandbox::enter();
    let mut daemon = Daemon::start(&sandbox, &[]);
    let server = Fuse::mount(sandbox.path("fuse"));
    let source = sandbox.path("fuse/dir");
    let hang = |target: &str| {
        server.stop_reading();
        let source = source.clone();
        let target = target.to_owned();
        thread::spawn(move || mount_bind(source, target).unwrap())
    };
    let late = sandbox.dir("late");
    let hung = sandbox.dir("hung");

    let caller = hang(&late);
    wait_until("the call", || is_in_flight(&daemon, &late));
    server.resume();
    caller.join().unwrap();

    let caller = hang(&hung);
    let alert = stuck_on(&mut daemon, "mount", &hung);
    let status = sandbox.stdout(&["status"]);
    let (alerts, calls) = status.split_once("Calls in flight").expect(&status);
    assert!(alerts.contains("call_stuck") && calls.contains(&hung), "{status}");
    server.resume();
    caller.join().unwrap();
    cleared(&mut daemon, &alert);
    assert!(!is_in_flight(&daemon, &hung));
    assert_eq!(
        all_alerts(&mut daemon).iter().filter(|alert| alert["kind"] == "call_stuck").count(),
        1
    );
}

#[test]
fn an_unmount_that_cannot_flush_is_stuck_in_its_teardown() {
    let sandbox = Sandbox::enter();
    let disk = Disk::ext4(32);
    let outer = sandbox.path("outer");
    let inner = sandbox.dir("inner");
    disk.mount(&outer);
    let image = format!("{outer}/image");
    run(&["mkfs.ext4", "-q", &image, "8M"]);
    run(&["mount", "-o", "loop", &image, &inner]);
    let mut daemon = Daemon::start(&sandbox, &[]);
    fs::write(format!("{inner}/dirty"), "data").unwrap();

    let thaw = Undo::with("fsfreeze", &["--unfreeze", &outer]);
    run(&["fsfreeze", "--freeze", &outer]);
    let caller = thread::spawn({
        let inner = inner.clone();
        move || mounts::unmount(inner)
    });
    let alert = stuck_on(&mut daemon, "umount2", &inner);
    assert_eq!(alert["alert"]["phase"], "teardown");
    assert_says(&alert, "do not detach its disk");
    assert_eq!(daemon.check(&inner)["mounted"], false);
    assert!(is_in_flight(&daemon, &inner));

    drop(thaw);
    caller.join().unwrap();
    cleared(&mut daemon, &alert);
    // The frozen filesystem and the stuck device have alerts of their own.
    let alerts = all_alerts(&mut daemon);
    assert_eq!(alerts.iter().filter(|alert| alert["kind"] != "filesystem_stalled").count(), 1);
}
