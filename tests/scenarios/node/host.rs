//! The daemon's namespace, and what it tells systemd.

use std::{os::unix::net::UnixDatagram, process::Command};

use mountscope_tests::{Daemon, Sandbox, WAIT_TIMEOUT, binary, mounts, wait_until};
use serde_json::json;

/// As in a container, or under a unit's sandboxing.
fn start_apart(sandbox: &Sandbox, arguments: &[&str]) -> Daemon {
    let mut command = Command::new("unshare");
    command
        .arg("--mount")
        .arg(binary())
        .args(["run", "--allow-under", &sandbox.path("")])
        .args(arguments);
    Daemon::start_with(sandbox, &mut command)
}

#[test]
fn with_mount_ns_it_sees_and_works_in_that_namespace_and_leaves_nothing_behind() {
    let sandbox = Sandbox::enter();
    let before = mounts::mountinfo();
    let mut daemon =
        start_apart(&sandbox, &["--mount-ns", &format!("/proc/{}/ns/mnt", nix::unistd::gettid())]);
    let target = sandbox.path("volume");
    daemon.post("/v1/mount", &json!({"fstype": "tmpfs", "target": target})).expect(200);
    assert_eq!(mounts::lines_at(&target).len(), 1);
    daemon.assert_table_is_exact();
    mounts::unmount(&target);
    daemon.wait_for("call", |event| event["call"]["syscall"] == "umount2");
    assert!(daemon.stop().success() && !daemon.log().contains("cannot reach the host"));
    assert_eq!(mounts::mountinfo(), before);
}

#[test]
fn in_a_namespace_of_its_own_it_warns_that_its_mounts_stay_there() {
    let sandbox = Sandbox::enter();
    let daemon = start_apart(&sandbox, &[]);
    wait_until("the warning", || daemon.log().contains("cannot reach the host"));
}

#[test]
fn a_path_that_is_no_namespace_is_a_clear_error() {
    let output = Sandbox::enter().run(&["run", "--mount-ns", "/proc/version"]);
    assert_eq!(output.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&output.stderr).contains("must be a mount namespace"));
}

#[test]
fn systemd_hears_that_it_is_ready_and_that_its_loop_runs() {
    let sandbox = Sandbox::enter();
    let systemd = UnixDatagram::bind(sandbox.own("notify")).unwrap();
    systemd.set_read_timeout(Some(WAIT_TIMEOUT)).unwrap();
    let mut command = Command::new("sh");
    command.args(["-c", "WATCHDOG_PID=$$ exec \"$0\" run"]).arg(binary());
    let _daemon = Daemon::start_with(
        &sandbox,
        command.env("NOTIFY_SOCKET", sandbox.own("notify")).env("WATCHDOG_USEC", "300000"),
    );
    let messages = [(); 3].map(|()| {
        let mut message = [0; 64];
        let length = systemd.recv(&mut message).unwrap();
        String::from_utf8_lossy(&message[..length]).trim().to_owned()
    });
    assert_eq!(messages, ["READY=1", "WATCHDOG=1", "WATCHDOG=1"]);
}
