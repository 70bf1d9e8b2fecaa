//! The process that serves a FUSE filesystem, and how it ends.

use std::{fs, process::Command};

use mountscope_tests::{Daemon, Sandbox, container::Cgroup, mounts, processes, run, wait_until};
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use serde_json::Value;

use super::{await_cause, await_no_findings, follow_remedy, kinds_in};
use crate::diagnosis::support::{POD, Running, assert_says, list, name_the_pod, raised, why_alone};

/// A real bindfs, which stays in the foreground.
fn serve(sandbox: &Sandbox, target: &str) -> Running {
    fs::create_dir_all(target).unwrap();
    let server =
        Running::start(Command::new("bindfs").args(["-f", &sandbox.dir("source"), target]));
    wait_until("the mount", || {
        !mounts::lines_at(target).is_empty() && fs::metadata(target).is_ok()
    });
    server
}

fn signal(server: &Running, signal: Signal) {
    kill(Pid::from_raw(server.pid() as i32), signal).unwrap();
}

#[track_caller]
fn server_of(sandbox: &Sandbox, target: &str) -> Value {
    let why = why_alone(sandbox, &[target]);
    assert!(kinds_in(&why).contains("fuse_server") && list(&why["stack"]).len() == 2, "{why}");
    why["stack"][1].clone()
}

#[scenario(Needs(Symptoms), Matrix)]
fn a_server_is_named_with_its_pod_and_so_is_the_signal_that_ends_it() {
    let sandbox = Sandbox::enter();
    let logs = name_the_pod(&sandbox);
    let [target, other] = ["bucket", "other"].map(|name| sandbox.path(name));
    let _neighbour = serve(&sandbox, &other);
    let server = serve(&sandbox, &target);
    let cgroup = Cgroup::of_pod_in_events(POD);
    cgroup.add(server.pid());
    let check = || {
        let layer = server_of(&sandbox, &target);
        assert!(
            layer["process"]["pid"] == server.pid()
                && layer["pod"]["name"] == "db-0"
                && layer["ok"] == true,
            "{layer}"
        );
    };
    check();
    let mut daemon = Daemon::start(&sandbox, &["--pod-logs", &logs]);
    check();

    processes::stop(server.pid());
    let mut user = Running::statfs(&target);
    let finding = await_cause(&daemon, "unresponsive", &target, "fuse_server");
    assert_says(&finding, "has been stopped by a signal");
    assert!(follow_remedy(&finding, "kill").status.success() && user.succeeds());
    await_no_findings(&daemon);

    signal(&server, Signal::SIGKILL);
    let alert = raised(&mut daemon, "fuse_disconnected", |_| true);
    assert_says(
        &alert,
        &format!(
            "the FUSE server bindfs[{}] of the pod shop/db-0 was killed by SIGKILL",
            server.pid()
        ),
    );
    assert_eq!(alert["alert"]["cause"]["process"]["pid"], server.pid());
}

#[test]
fn a_server_that_dies_at_once_or_exits_in_good_order_or_is_only_cut_off_is_told_apart() {
    let sandbox = Sandbox::enter();
    let daemon = Daemon::start(&sandbox, &[]);
    let [brief, orderly, kept, aborted] =
        ["brief", "orderly", "kept", "aborted"].map(|name| sandbox.dir(name));
    let mount = format!(
        "exec 7<>/dev/fuse; mount -i -t fuse -o fd=7,rootmode=40000,user_id=0,group_id=0 app {brief}; exit 3"
    );
    assert_eq!(Command::new("sh").args(["-c", &mount]).status().unwrap().code(), Some(3));
    assert_says(
        &await_cause(&daemon, "disconnected", &brief, "fuse_server"),
        "has exited with code 3",
    );

    // It unmounts its own path, and closes its connection before it exits.
    let server = serve(&sandbox, &orderly);
    mounts::bind(&orderly, &kept);
    server_of(&sandbox, &kept);
    signal(&server, Signal::SIGTERM);
    wait_until("its exit code", || {
        await_cause(&daemon, "disconnected", &kept, "fuse_server")["cause"]["state"]
            .as_str()
            .unwrap()
            .starts_with("exited with code")
    });

    let script = format!(
        "exec 7<>/dev/fuse; mount -i -t fuse -o fd=7,rootmode=40000,user_id=0,group_id=0 app {aborted}; exec sleep 600"
    );
    let _holder = Running::start(Command::new("sh").args(["-c", &script]));
    wait_until("the mount", || !mounts::lines_at(&aborted).is_empty());
    let control = sandbox.dir("control");
    run(&["mount", "-t", "fusectl", "fusectl", &control]);
    let minor = mounts::lines_at(&aborted)[0]
        .split(' ')
        .nth(2)
        .unwrap()
        .split_once(':')
        .unwrap()
        .1
        .to_owned();
    fs::write(format!("{control}/{minor}/abort"), "1").unwrap();
    assert_says(
        &await_cause(&daemon, "disconnected", &aborted, "fuse_server"),
        "still runs, but its connection has been aborted",
    );
}

#[scenario(GuestOnly, Needs(Symptoms), Matrix)]
fn a_server_that_outgrows_its_limit_was_killed_by_the_oom_killer() {
    let sandbox = Sandbox::enter();
    let daemon = Daemon::start(&sandbox, &[]);
    let target = sandbox.dir("bucket");
    fs::write("/sys/fs/cgroup/cgroup.subtree_control", "+memory").unwrap();
    fs::create_dir("/sys/fs/cgroup/greedy").unwrap();
    fs::write("/sys/fs/cgroup/greedy/memory.max", "24M").unwrap();
    let script = format!(
        "echo $$ >/sys/fs/cgroup/greedy/cgroup.procs; exec 7<>/dev/fuse; \
         mount -i -t fuse -o fd=7,rootmode=40000,user_id=0,group_id=0 app {target}; exec tail /dev/zero"
    );
    let mut server = Running::start(Command::new("sh").args(["-c", &script]));
    assert!(!server.succeeds());
    let finding = await_cause(&daemon, "disconnected", &target, "fuse_server");
    assert_says(&finding, "was killed by the OOM killer");
    assert!(finding["remedy"].as_str().unwrap().contains("more memory"), "{finding}");
    fs::remove_dir("/sys/fs/cgroup/greedy").unwrap();
}
