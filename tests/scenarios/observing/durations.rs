//! A call lasts for as long as its caller waited, and no longer.

use std::{
    process::Command,
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::Instant,
};

use mountscope_tests::{Daemon, Sandbox, disk::Disk, host, mounts};
use serde_json::{Value, json};

use super::support::SetOnDrop;

#[track_caller]
fn unmount_duration(daemon: &mut Daemon) -> f64 {
    let event = daemon.wait_for("call", |event| event["call"]["syscall"] == "umount2");
    let call = &event["call"];
    assert_eq!(call["error"], Value::Null);
    assert!(call["duration_bound"] == "exact" || call["duration_bound"] == "upper", "{call}");
    call["duration_ns"].as_f64().unwrap() / 1e9
}

#[test]
fn an_unmount_includes_the_flush_of_dirty_data() {
    let sandbox = Sandbox::enter();
    let megabytes = if host::is_guest() { 30 } else { 300 };
    let disk = Disk::ext4(megabytes * 2);
    let target = sandbox.path("disk");
    disk.mount(&target);
    let mut daemon = Daemon::start(&sandbox, &[]);
    // In a process of its own: other scenarios' children would inherit a file of ours for a moment.
    let written = Command::new("dd")
        .args(["if=/dev/zero", "bs=1M", "status=none"])
        .args([format!("of={target}/dirty"), format!("count={megabytes}")])
        .status();
    assert!(written.unwrap().success());

    let started = Instant::now();
    mounts::unmount(&target);
    let waited = started.elapsed().as_secs_f64();
    let reported = unmount_duration(&mut daemon);
    println!("the caller waited {waited:.6} s, and the event says {reported:.6} s");
    assert!((reported - waited).abs() <= waited * 0.2);
}

#[test]
fn an_unmount_ends_though_its_thread_goes_on_to_compute() {
    let sandbox = Sandbox::enter();
    let target = sandbox.path("a");
    mounts::tmpfs(&target);
    let mut daemon = Daemon::start(&sandbox, &[]);
    let done = AtomicBool::new(false);
    thread::scope(|scope| {
        let _stop = SetOnDrop(&done);
        let started = Instant::now();
        scope.spawn(|| {
            mounts::unmount(&target);
            while !done.load(Ordering::Relaxed) {
                std::hint::spin_loop();
            }
        });
        assert!(unmount_duration(&mut daemon) < started.elapsed().as_secs_f64());
        assert_eq!(daemon.status()["in_flight"], json!([]));
    });
}
