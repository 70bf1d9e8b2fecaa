//! One caller cannot drown the rest, and what is left out is counted.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    thread,
};

use mountscope_tests::{
    Daemon, Sandbox,
    floods::{NOBODY, fail_as_nobody},
    fuse::Fuse,
    host, mounts,
};
use rustix::mount::{UnmountFlags, unmount};
use serde_json::{Value, json};

use super::support::{SetOnDrop, events_at};

fn is_nobodys(event: &&Value) -> bool {
    event["process"]["uid"] == NOBODY
}

fn left_out(daemon: &mut Daemon) -> u64 {
    let reports = daemon.events_of("lost");
    reports.iter().filter(is_nobodys).map(|report| report["lost"]["count"].as_u64().unwrap()).sum()
}

/// The sum of the series that begin like this.
fn metric(daemon: &Daemon, start: &str) -> u64 {
    let text = String::from_utf8(daemon.api().get("/metrics").body).unwrap();
    let values = text.lines().filter(|line| line.starts_with(start));
    values.map(|line| line.rsplit_once(' ').unwrap().1.parse::<u64>().unwrap()).sum()
}

fn flood(targets: impl Fn(&Sandbox) -> Vec<String>) {
    let sandbox = Sandbox::enter();
    let targets = targets(&sandbox);
    let mut fuse = Fuse::mount(sandbox.path("fuse"));
    let mut daemon = Daemon::with_executor(&sandbox);
    let is_over = AtomicBool::new(false);
    let least = host::rounds(300_000, 5000);
    let calls = thread::scope(|scope| {
        let _over = SetOnDrop(&is_over);
        let goes_on = |calls| calls < least || !is_over.load(Ordering::Relaxed);
        let flooding = scope.spawn(move || fail_as_nobody(&targets, goes_on));
        daemon.wait_for("lost", |event| event["lost"]["where"] == "flood");
        let request = json!({"fstype": "tmpfs", "target": sandbox.path("volume")});
        daemon.post("/v1/mount", &request).expect(200);
        unmount(sandbox.dir("honest"), UnmountFlags::empty()).unwrap_err();
        daemon.wait_for("call", |event| event["call"]["target"] == sandbox.path("honest"));
        fuse.die();
        daemon.wait_for("alert", |event| event["alert"]["kind"] == "fuse_disconnected");
        daemon.assert_table_is_exact();
        is_over.store(true, Ordering::Relaxed);
        flooding.join().unwrap() as u64
    });
    assert_eq!(metric(&daemon, r#"mountscope_call_errors_total{error="EPERM""#), calls);
    assert!(metric(&daemon, "mountscope_call_duration_seconds_count") > calls);
    assert!(daemon.stop().success());

    let logged = daemon.events_of("call").iter().filter(is_nobodys).count() as u64;
    assert_eq!(logged + left_out(&mut daemon), calls);
    assert!(daemon.stream_path.metadata().unwrap().len() < 5 << 20);
    let storms = daemon.events_of("alert");
    let storms: Vec<_> =
        storms.iter().filter(|storm| storm["alert"]["kind"] == "retry_storm").collect();
    assert!(matches!(storms[..], [only] if is_nobodys(&only)), "{storms:?}");
    assert_eq!(events_at(&mut daemon, "mount.added", &sandbox.path("volume")).len(), 1);
    assert!(daemon.events_of("resync").is_empty());
}

#[test]
fn a_flood_on_one_target_is_counted_and_drowns_nobody() {
    flood(|sandbox| vec![sandbox.dir("target")]);
}

#[test]
fn a_flood_on_thousands_of_long_targets_is_one_alert() {
    flood(|sandbox| {
        (0..5000).map(|number| sandbox.dir(&format!("{}/{number}", "\u{1}".repeat(200)))).collect()
    });
}

#[test]
fn a_flood_from_many_threads_shares_one_rate_limit() {
    let sandbox = Sandbox::enter();
    let mut daemon = Daemon::start(&sandbox, &["--calls", "all"]);
    let targets = [sandbox.dir("target")];
    let calls: usize =
        (0..host::rounds(1000, 200)).map(|_| fail_as_nobody(&targets, |made| made < 40)).sum();
    assert!(daemon.stop().success());
    let logged = daemon.events_of("call").len();
    assert!(logged < calls / 2, "{logged} of {calls}");
    assert_eq!(logged + left_out(&mut daemon) as usize, calls);
}

#[test]
fn repeats_are_folded_in_the_log_and_whole_in_a_stream_of_all_calls() {
    let sandbox = Sandbox::enter();
    let mut daemon = Daemon::start(&sandbox, &[]);
    let everything = daemon.api().subscribe("/v1/events?calls=all&type=call,mount");
    fail_as_nobody(&[sandbox.dir("target")], |calls| calls < 300);
    mounts::tmpfs(sandbox.path("end"));
    assert_eq!(everything.take_while(|event| event["type"] == "call").count(), 300);
    assert!(daemon.stop().success());
    assert_eq!(daemon.events_of("call").iter().filter(is_nobodys).count(), 50);
    assert_eq!(left_out(&mut daemon), 250);
}

#[test]
fn a_busy_container_that_is_older_than_the_daemon_cannot_fill_the_log() {
    let sandbox = Sandbox::enter();
    let container = mountscope_tests::container::Container::unshared("private", "true");
    let mut daemon = Daemon::start(&sandbox, &["--scope", "host", "--slow", "1h"]);
    let target = sandbox.dir("inside");
    thread::scope(|scope| {
        scope.spawn(|| {
            super::support::enter_namespace_of(container.pid);
            super::support::mount_and_unmount(&target, 2000);
        });
    });
    let report = daemon.wait_for("lost", |event| event["lost"]["where"] == "container");
    assert_eq!(report["level"], "info");
    assert!(daemon.stop().success());
    let logged =
        daemon.events_of("call").iter().filter(|event| event["call"]["target"] == target).count();
    assert!((1..3000).contains(&logged), "{logged}");
}
