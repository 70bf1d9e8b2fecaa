//! What is particular to kprobes: return probes have a limit, and their definitions are the host's.

use std::{fs, thread};

use mountscope_tests::{Daemon, Sandbox, fuse::Fuse, wait_until};
use nix::sys::signal::Signal;
use rustix::mount::{MountFlags, mount, mount_bind};

/// More than a return probe can follow by the kernel's default.
const HUNG_CALLS: usize = 24;
const KPROBE_CALLS: [&str; 4] = ["--call-source", "kprobe", "--table-source", "rescan"];

/// Has many mount calls hang at once, lets them go on, and gives how many were reported and lost.
fn hang_many_calls(arguments: &[&str]) -> (usize, u64) {
    let sandbox = Sandbox::enter();
    let mut daemon = Daemon::start(&sandbox, &[&KPROBE_CALLS, arguments].concat());
    let server = Fuse::mount(sandbox.path("fuse"));
    let source = sandbox.path("fuse/dir");
    server.stop_reading();
    thread::scope(|scope| {
        for index in 0..HUNG_CALLS {
            let source = &source;
            let target = sandbox.dir(&index.to_string());
            scope.spawn(move || mount_bind(source, target).unwrap());
        }
        let in_flight = || daemon.status()["in_flight"].as_array().unwrap().len();
        wait_until("every call to hang", || in_flight() == HUNG_CALLS);
        server.resume();
    });
    let mut tally = || {
        let calls = daemon.events_of("call");
        let lost = daemon.events_of("lost");
        let reported = calls.iter().filter(|event| event["call"]["source"] == source).count();
        (reported, lost.iter().map(|event| event["lost"]["calls"].as_u64().unwrap()).sum::<u64>())
    };
    wait_until("every call to be reported or counted", || {
        let (reported, lost) = tally();
        reported + lost as usize >= HUNG_CALLS
    });
    let result = tally();
    wait_until("no call in flight", || daemon.status()["in_flight"] == serde_json::json!([]));
    result
}

#[scenario(GuestOnly, Ci(Linux5_10))]
fn many_hung_calls_do_not_use_up_a_return_probe() {
    assert_eq!(hang_many_calls(&[]), (HUNG_CALLS, 0));
}

#[scenario(GuestOnly, Ci(Linux5_10))]
fn each_return_that_is_missed_is_counted() {
    assert_eq!(hang_many_calls(&["--return-instances", "4"]), (4, HUNG_CALLS as u64 - 4));
}

#[scenario(GuestOnly, Ci(Linux5_10))]
fn the_definitions_of_a_killed_daemon_are_taken_over_and_removed() {
    let sandbox = Sandbox::enter();
    let tracefs = sandbox.dir("tracefs");
    mount("tracefs", &*tracefs, "tracefs", MountFlags::empty(), None).unwrap();
    let defined = || {
        let events = fs::read_to_string(format!("{tracefs}/kprobe_events")).unwrap();
        events.lines().filter(|line| line.contains("r4096:") && line.contains("sys_mount")).count()
    };
    let killed = Daemon::start(&sandbox, &KPROBE_CALLS);
    killed.signal(Signal::SIGKILL);
    drop(killed);
    let left = defined();
    assert!(left > 0);
    let mut next = Daemon::start(&sandbox, &KPROBE_CALLS);
    assert_eq!(defined(), left);
    assert!(next.stop().success());
    assert_eq!(defined(), 0);
}
