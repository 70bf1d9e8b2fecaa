//! Without probes the daemon still serves the table, and says what is off.

use std::{
    fs::{self, Permissions},
    os::unix::{fs::PermissionsExt, process::CommandExt},
    process::Command,
};

use mountscope_tests::{Daemon, Sandbox, binary, host, mounts};
use serde_json::json;

use super::support::{assert_has, exited_with};

const NOBODY: u32 = 65534;
const BTF: &str = "/sys/kernel/btf";

#[track_caller]
fn assert_serves_by_rescan(sandbox: &Sandbox, mut daemon: Daemon, remedy: &str) {
    let status = daemon.status();
    for body in [&status, &daemon.events()[0]["ready"]] {
        assert_has(body, json!({"table_source": "rescan", "call_source": "none"}));
    }
    let features = status["features"].as_array().unwrap();
    let calls = features.iter().find(|feature| feature["name"] == "calls").unwrap();
    assert!(calls["on"] == false && calls["reason"].is_string(), "{calls}");
    assert!(calls["remedy"].as_str().unwrap().contains(remedy), "{calls}");
    assert!(sandbox.stdout(&["status"]).contains(remedy));

    let target = sandbox.path("a");
    mounts::tmpfs(&target);
    daemon.wait_for("mount.added", |event| event["mount"]["target"] == target);
    mounts::unmount(&target);
    daemon.assert_table_is_exact();
    assert!(daemon.stop().success());
}

#[test]
fn without_privilege() {
    let sandbox = Sandbox::enter();
    fs::set_permissions(sandbox.own(""), Permissions::from_mode(0o777)).unwrap();
    // The checkout may be in a directory that others cannot enter.
    let program = sandbox.own("mountscope");
    fs::write(&program, "").unwrap();
    mounts::bind(binary(), &program);
    let mut command = Command::new(program);
    let daemon = Daemon::start_with(&sandbox, command.arg("run").uid(NOBODY).gid(NOBODY));
    assert_serves_by_rescan(&sandbox, daemon, "root");
}

#[test]
fn without_btf() {
    let sandbox = Sandbox::enter();
    mounts::tmpfs(BTF);
    assert_serves_by_rescan(&sandbox, Daemon::start(&sandbox, &[]), "CONFIG_DEBUG_INFO_BTF");
}

#[test]
fn without_probes_by_request() {
    let sandbox = Sandbox::enter();
    assert_serves_by_rescan(&sandbox, Daemon::start(&sandbox, &["--without", "all"]), "flag");
}

#[test]
fn a_named_source_that_cannot_work_is_an_error() {
    let sandbox = Sandbox::enter();
    mounts::tmpfs(BTF);
    let output = sandbox.run(&["run", "--table-source", host::event_source()]);
    let message = exited_with(1, &output);
    assert!(message.contains(host::event_source()) && message.contains("BTF"), "{message}");
    assert!(output.stdout.is_empty() && !sandbox.socket().exists());
}
