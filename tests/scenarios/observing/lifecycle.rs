//! Starting, logging and stopping.

use std::{fs, os::unix::net::UnixStream, process::Stdio};

use mountscope_tests::{
    Api, Background, Daemon, Sandbox, churn::Churn, host, mounts, processes, wait_until,
};
use nix::sys::signal::Signal;
use rustix::{
    mount::{MountPropagationFlags, mount_bind_recursive, mount_change},
    process::{Pid, getpriority_process, setpriority_process},
};
use serde_json::json;

use super::support::{
    Redirected, all_calls, events_at, exited_with, mount_and_unmount, with_each_source,
};

#[test]
fn a_second_daemon_on_the_same_socket_is_refused() {
    let sandbox = Sandbox::enter();
    let daemon = Daemon::start(&sandbox, &[]);
    // One that is stopped still lives.
    for signal in [Signal::SIGSTOP, Signal::SIGCONT] {
        daemon.signal(signal);
        assert!(exited_with(1, &sandbox.run(&["run"])).contains("already listening"));
    }
    assert_eq!(daemon.status()["pid"], daemon.pid());
}

#[test]
fn a_socket_left_by_a_crash_is_replaced() {
    let sandbox = Sandbox::enter();
    let crashed = Daemon::start(&sandbox, &[]).status();
    assert!(sandbox.socket().exists());
    assert_eq!(exited_with(0, &sandbox.run(&["check", "/"])), "");
    assert_ne!(Daemon::start(&sandbox, &[]).status()["instance"], crashed["instance"]);
}

#[test]
fn a_file_in_the_sockets_place_is_left_alone() {
    let sandbox = Sandbox::enter();
    fs::write(sandbox.socket(), "precious").unwrap();
    assert!(exited_with(1, &sandbox.run(&["run"])).contains("not a socket"));
    assert_eq!(fs::read_to_string(sandbox.socket()).unwrap(), "precious");
}

#[test]
fn sigterm_flushes_and_removes_the_socket() {
    let sandbox = Sandbox::enter();
    let mut daemon = Daemon::start(&sandbox, &[]);
    // The signal is there before the daemon has read any of this.
    daemon.signal(Signal::SIGSTOP);
    mount_and_unmount(&sandbox.path("a"), 100);
    daemon.signal(Signal::SIGTERM);
    daemon.signal(Signal::SIGCONT);
    assert_eq!(all_calls(&mut daemon).len(), 200);
    assert_eq!(daemon.events_of("mount.removed").len(), 100);
    assert!(!sandbox.socket().exists());
}

#[test]
fn sigterm_flushes_a_change_that_follows_a_query() {
    with_each_source(|sandbox, daemon| {
        // With a large table, rescan pauses for long after each read.
        let source = sandbox.dir("source");
        for index in 0..host::rounds(2000, 200) {
            mounts::bind(&source, sandbox.dir(&index.to_string()));
        }
        daemon.status();
        let last = sandbox.path("last");
        mounts::tmpfs(&last);
        assert!(daemon.stop().success());
        assert_eq!(events_at(daemon, "mount.added", &last).len(), 1);
    });
}

#[test]
fn a_blocked_stdout_holds_up_neither_the_table_nor_sigterm() {
    let sandbox = Sandbox::enter();
    let mut daemon = Redirected::start(&sandbox, Stdio::piped());
    // Far more than a pipe holds.
    mount_and_unmount(&sandbox.path("a"), 200);
    mounts::tmpfs(sandbox.path("b"));
    assert_eq!(daemon.api.get("/v1/mounts?format=mountinfo").body, mounts::mountinfo());
    assert!(daemon.stop().success());
    assert!(!sandbox.socket().exists());
}

#[test]
fn the_daemon_keeps_no_working_directory_busy() {
    let sandbox = Sandbox::enter();
    let target = sandbox.path("a");
    mounts::tmpfs(&target);
    let daemon = Daemon::start_with(&sandbox, sandbox.command(&["run"]).current_dir(&target));
    mounts::unmount(&target);
    assert_eq!(daemon.check(&target)["mounted"], false);
}

#[test]
fn the_probes_messages_reach_the_log_at_their_level() {
    const GREETING: &str = "the probes are running";
    let sandbox = Sandbox::enter();
    let mut daemon = Daemon::start(&sandbox, &["--log", "debug"]);
    wait_until("the probes' greeting", || daemon.log().contains(GREETING));
    assert!(daemon.stop().success());

    let daemon = Daemon::start(&sandbox, &[]);
    wait_until("the daemon's greeting", || daemon.log().contains("listening on"));
    assert!(!daemon.log().contains(GREETING));
}

/// A probe describes a stack, so this one has all that a probe could get wrong.
#[test]
fn a_start_beside_a_stack_gives_an_exact_table() {
    let sandbox = Sandbox::enter();
    let stack = mounts::stack(&sandbox.path("shared"), 8);
    let slave = sandbox.dir("slave");
    let change = |path: &str, how| mount_change(path, how).unwrap();
    mount_bind_recursive(sandbox.path("shared"), &slave).unwrap();
    change(&slave, MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC);
    change(&stack, MountPropagationFlags::PRIVATE);
    mounts::tmpfs_with(format!("{stack}/own"), "size=3m");
    let mut churn = Churn::new(sandbox.dir("churn"), 11);
    churn.tangles = true;
    (0..200).for_each(|_| drop(churn.step()));
    Daemon::start(&sandbox, &[]).assert_table_is_exact();
}

#[test]
fn while_the_table_loads_health_and_status_are_answered_and_the_rest_waits() {
    let sandbox = Sandbox::enter();
    // Reading this much mountinfo takes the kernel seconds, even on a fast machine.
    let stack = mounts::stack(&sandbox.path("shared"), if host::is_guest() { 12 } else { 14 });
    let _daemon =
        Background::spawn(&sandbox, &mut sandbox.command(&["run", "--table-source", "rescan"]));
    wait_until("the socket", || UnixStream::connect(sandbox.socket()).is_ok());
    let mut api = Api::connect(&sandbox.socket());
    assert_eq!(api.get("/healthz").body, b"ok\n");
    let status = api.get("/v1/status").expect(200);
    assert!(status["loading"] == true && status["stale"] == true, "{status}");
    assert_eq!(api.get(&format!("/v1/check?path={stack}")).expect(200)["mounted"], true);
}

#[test]
fn only_the_event_loop_has_a_raised_priority() {
    let sandbox = Sandbox::enter();
    // The daemon would keep any other priority that the scenarios were started with.
    setpriority_process(None, 0).unwrap();
    let daemon = Daemon::with_executor(&sandbox);
    let request = json!({"source": "x", "target": sandbox.path("volume"), "fstype": "tmpfs"});
    daemon.post("/v1/mount", &request).expect(200);
    let nice = |pid: u32| getpriority_process(Pid::from_raw(pid as i32)).unwrap();
    let workers = processes::children(daemon.pid());
    assert_eq!((nice(daemon.pid()), workers.into_iter().map(nice).min()), (-10, Some(0)));
}
