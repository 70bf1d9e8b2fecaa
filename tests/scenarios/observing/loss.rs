//! Whatever is dropped is counted, and the table is right afterwards.

use std::{
    fs::File,
    io::{BufRead, BufReader},
    os::fd::AsFd,
    path::Path,
    process::Stdio,
    thread,
};

use mountscope_tests::{Daemon, Sandbox, host, mounts, sys, wait_until};
use nix::sys::signal::Signal;
use rustix::{
    fs::CWD,
    mount::{MoveMountFlags, OpenTreeFlags, move_mount, open_tree},
};
use serde_json::{Value, json};

use super::support::{Redirected, all_calls, assert_has, events_at, mount_and_unmount};

fn sum_of_losses(daemon: &mut Daemon, field: &str) -> usize {
    let lost = daemon.events_of("lost");
    lost.iter().map(|event| event["lost"][field].as_u64().unwrap_or(0) as usize).sum()
}

#[test]
fn an_overflow_is_reported_and_the_table_resyncs() {
    const MOUNTS: usize = 300;
    let sandbox = Sandbox::enter();
    let removed = sandbox.path("doomed");
    mounts::tmpfs(&removed);
    let mut daemon = Daemon::start(&sandbox, &["--ring-size", "4K"]);
    daemon.signal(Signal::SIGSTOP);
    (0..MOUNTS).for_each(|index| mounts::tmpfs(sandbox.path(&index.to_string())));
    mounts::unmount(&removed);
    daemon.signal(Signal::SIGCONT);

    daemon.assert_table_is_exact();
    let lost = daemon.wait_for("lost", |_| true);
    let resync = daemon.wait_for("resync", |_| true);
    assert_eq!((&lost["lost"]["where"], &lost["level"]), (&json!("kernel"), &json!("warn")));
    assert!(lost["seq"].as_u64() < resync["seq"].as_u64());
    let status = daemon.status();

    let calls = all_calls(&mut daemon).len();
    assert_eq!(calls + sum_of_losses(&mut daemon, "calls"), MOUNTS + 1);
    assert_has(&status, json!({"lost": sum_of_losses(&mut daemon, "count"), "stale": false}));
    assert_eq!(daemon.events_of("mount.added").len(), MOUNTS);
    assert_eq!(events_at(&mut daemon, "mount.removed", &removed).len(), 1);
}

#[test]
fn many_workers_are_all_reported_or_counted_as_lost() {
    let sandbox = Sandbox::enter();
    let (workers, each) = if host::is_guest() { (10, 10) } else { (100, 50) };
    let source = sandbox.dir("source");
    let mut daemon = Daemon::start(&sandbox, &[]);
    let bind = |target: String| {
        let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
        let tree = open_tree(CWD, &source, flags).unwrap();
        let attributes = [libc::MOUNT_ATTR_RDONLY, 0, 0, 0];
        sys::mount_setattr(tree.as_fd(), Path::new(""), libc::AT_EMPTY_PATH, attributes).unwrap();
        move_mount(&tree, "", CWD, target, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH).unwrap();
    };
    thread::scope(|scope| {
        for worker in 0..workers {
            let sandbox = &sandbox;
            let bind = &bind;
            scope.spawn(move || {
                (0..each).for_each(|index| bind(sandbox.dir(&format!("{worker}/{index}"))))
            });
        }
    });
    daemon.assert_table_is_exact();
    let calls = all_calls(&mut daemon).len();
    assert_eq!(calls + sum_of_losses(&mut daemon, "calls"), workers * each * 3);
    assert_eq!(daemon.events_of("mount.added").len(), workers * each);
}

#[test]
fn a_reader_that_stalls_is_told_exactly_what_it_missed() {
    let sandbox = Sandbox::enter();
    let mut daemon = Redirected::start(&sandbox, Stdio::piped());
    // Long lines fill the queue sooner.
    let target = sandbox.dir(&format!("{}/", "d".repeat(250)).repeat(15));
    while daemon.status()["lost"] == 0 {
        mount_and_unmount(&target, 20);
    }
    assert_eq!(daemon.api.get("/v1/mounts?format=mountinfo").body, mounts::mountinfo());

    let lines = BufReader::new(daemon.child.stdout.take().unwrap()).lines();
    let mut events = lines.map(|line| serde_json::from_str::<Value>(&line.unwrap()).unwrap());
    let mut read = 0;
    let report = events.find(|event| {
        read += 1;
        event["seq"] != read
    });
    let report = report.unwrap();
    let last = report["seq"].as_u64().unwrap() - 1;
    assert_has(
        &report["lost"],
        json!({"where": "stdout", "first_seq": read, "last_seq": last, "count": last + 1 - read}),
    );
    assert_eq!(daemon.status()["lost"], report["lost"]["count"]);
}

#[test]
fn events_that_cannot_be_written_are_counted_once() {
    let sandbox = Sandbox::enter();
    let full = File::options().write(true).open("/dev/full").unwrap();
    let mut daemon = Redirected::start(&sandbox, full);
    wait_until("the loss of `ready`", || daemon.status()["lost"] == 1);
    mounts::tmpfs(sandbox.path("a"));
    wait_until("the loss of a change and a call", || daemon.status()["lost"] == 3);
    assert!(daemon.stop().success());
}

mod recent_kernel {
    use super::{Daemon, Sandbox, Signal, mounts, wait_until};

    #[scenario(Needs(MountEvents))]
    fn a_mount_whose_end_was_lost_does_not_come_back_after_the_resync() {
        let sandbox = Sandbox::enter();
        (0..100).for_each(|index| mounts::tmpfs(sandbox.path(&format!("tree/{index}"))));
        let daemon = Daemon::start(&sandbox, &["--ring-size", "1M"]);
        // The ring fills with mounts, and has no room for their ends.
        let overflow = || {
            mounts::tmpfs(sandbox.path("copies"));
            for index in 0..50 {
                let copy = sandbox.dir(&format!("copies/{index}"));
                rustix::mount::mount_bind_recursive(sandbox.path("tree"), copy).unwrap();
            }
            rustix::mount::unmount(sandbox.path("copies"), rustix::mount::UnmountFlags::DETACH)
                .unwrap();
        };
        let written = || daemon.stream_path.metadata().unwrap().len();
        daemon.signal(Signal::SIGSTOP);
        overflow();
        let before = written();
        daemon.signal(Signal::SIGCONT);
        wait_until("the daemon to be in the iteration that resyncs", || written() > before);
        daemon.signal(Signal::SIGSTOP);
        overflow();
        daemon.signal(Signal::SIGCONT);
        daemon.assert_table_is_exact();
    }

    #[scenario(Needs(MountEvents))]
    fn an_overflow_of_fanotify_is_reported_and_the_table_resyncs() {
        let sandbox = Sandbox::enter();
        let source = sandbox.dir("source");
        let target = sandbox.dir("target");
        let arguments = ["--without", "sightings", "--ring-size", "32M", "--calls", "notable"];
        let mut daemon = Daemon::start(&sandbox, &arguments);
        daemon.signal(Signal::SIGSTOP);
        let limit = std::fs::read_to_string("/proc/sys/fs/fanotify/max_queued_events").unwrap();
        // Each round is two events for each of the tree's mounts.
        (0..100).for_each(|index| mounts::tmpfs(format!("{source}/{index}")));
        for _ in 0..=limit.trim().parse::<usize>().unwrap() / 200 {
            rustix::mount::mount_bind_recursive(&source, &target).unwrap();
            rustix::mount::unmount(&target, rustix::mount::UnmountFlags::DETACH).unwrap();
        }
        mounts::tmpfs(&target);
        daemon.signal(Signal::SIGCONT);
        daemon.assert_table_is_exact();
        daemon.wait_for("lost", |event| event["lost"]["where"] == "kernel");
        daemon.wait_for("resync", |_| true);
    }
}
