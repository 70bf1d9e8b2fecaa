//! `fuse_disconnected`, and the limits of the watch on FUSE servers.

use std::time::Instant;

use mountscope_tests::{Daemon, Sandbox, container::Cgroup, fuse::Fuse, mounts, run, wait_until};
use nix::sys::signal::Signal;
use serde_json::json;

use super::support::{Running, all_alerts, cleared, raised, show, why_route};

#[scenario(Needs(ModuleTypes), Matrix)]
fn a_server_that_dies_is_an_alert_untouched_and_one_that_is_unmounted_is_none() {
    let sandbox = Sandbox::enter();
    let [old, dying, tidy, real] = ["old", "dying", "tidy", "real"].map(|name| sandbox.dir(name));
    let [mut old_server, mut dying_server] = [&old, &dying].map(Fuse::mount);
    old_server.die();
    let mut daemon = Daemon::start(&sandbox, &[]);
    raised(&mut daemon, "fuse_disconnected", |alert| alert["targets"] == json!([old]));

    run(&["bindfs", &sandbox.dir("source"), &real]);
    run(&["fusermount3", "-u", &real]);
    drop(Fuse::mount(&tidy));
    assert_eq!(dying_server.requests(), 1, "the daemon touched an idle mount");
    dying_server.die();
    let died = Instant::now();
    let alert =
        raised(&mut daemon, "fuse_disconnected", |alert| alert["targets"] == json!([dying]));
    show("fuse_disconnected", died.elapsed());
    mounts::unmount(&dying);
    cleared(&mut daemon, &alert);
    assert_eq!(all_alerts(&mut daemon).len(), 2);
}

#[test]
fn a_daemon_that_can_start_no_worker_says_so_and_blames_no_server() {
    let sandbox = Sandbox::enter();
    let cgroup = Cgroup::new("limited");
    let mut daemon = Daemon::start(&sandbox, &[]);
    let [hung, healthy] = ["hung", "healthy"].map(|name| sandbox.path(name));
    let [hung_server, _healthy_server] = [&hung, &healthy].map(Fuse::mount);
    cgroup.add(daemon.pid());
    cgroup.limit_processes("1");
    hung_server.stop_reading();
    let _waiter = Running::statfs(&hung);
    wait_until("status to say so", || daemon.status()["unchecked"][0]["targets"] == json!([hung]));
    assert!(sandbox.stdout(&["status"]).contains("cannot start a worker"));
    let answer = daemon.get(&why_route(&healthy));
    assert_eq!((&answer["health"], &answer["complete"]), (&json!("unknown"), &json!(false)));
    cgroup.limit_processes("max");
    raised(&mut daemon, "fuse_unresponsive", |alert| alert["targets"] == json!([hung]));
}

#[test]
fn a_worker_that_gets_no_cpu_is_not_taken_for_a_silent_server() {
    let sandbox = Sandbox::enter();
    let daemon = Daemon::start(&sandbox, &[]);
    let target = sandbox.path("healthy");
    let _server = Fuse::mount(&target);
    assert_eq!(daemon.get(&why_route(&target))["health"], "ok");
    // The idle workers take the next jobs, and are as slow as on a node that is overloaded.
    for worker in mountscope_tests::processes::children(daemon.pid()) {
        nix::sys::signal::kill(nix::unistd::Pid::from_raw(worker as i32), Signal::SIGSTOP).unwrap();
    }
    assert_eq!(daemon.get(&(why_route(&target) + "&timeout=2s"))["health"], "unknown");
}
