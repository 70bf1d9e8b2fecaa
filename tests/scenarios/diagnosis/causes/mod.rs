//! The cause of a fault: the layers under a filesystem, its server, and why a volume does not come up.

mod automounts;
mod devices;
mod failing_mounts;
mod fuse_servers;
mod loop_devices;
mod servers;
mod set_up;

use mountscope_tests::{Daemon, Sandbox, eventually, wait_until};
use serde_json::{Value, json};

use super::{
    support::{list, why_route},
    symptoms::await_finding,
};

/// Each layer under a path as its kind, with a `!` if it is not `ok`.
fn kinds_in(why: &Value) -> String {
    let kind = |layer: &Value| {
        format!("{}{}", layer["kind"].as_str().unwrap(), if layer["ok"] == true { "" } else { "!" })
    };
    Vec::from_iter(list(&why["stack"]).iter().map(kind)).join(" ")
}

#[track_caller]
fn assert_stack_begins(daemon: &Daemon, path: &str, expected: &str) {
    let why = daemon.get(&why_route(path));
    assert!(
        format!("{} ", kinds_in(&why)).starts_with(&format!("{expected} ")),
        "not `{expected}`: {:#}",
        why["stack"]
    );
}

/// Waits until the daemon has by itself found a fault of this kind, whose cause is this kind of layer, and has raised
/// an alert with that cause.
#[track_caller]
fn await_cause(daemon: &Daemon, kind: &str, target: &str, layer: &str) -> Value {
    let mut latest = Value::Null;
    let finding = eventually(&format!("the cause {layer}"), || {
        let finding = await_finding(daemon, kind, target);
        if finding != latest {
            println!("{}", finding["message"]);
        }
        latest = finding.clone();
        (finding["cause"]["kind"] == layer).then_some(finding)
    });
    assert_eq!(finding["cause"]["ok"], false);
    let name = finding["cause"]["name"].as_str().unwrap();
    assert!(finding["message"].as_str().unwrap().contains(name) || layer == "ceph", "{finding}");
    wait_until("its alert", || {
        let is_its_own = |alert: &Value| {
            alert["finding"] == kind
                && alert["cause"]["kind"] == layer
                && list(&alert["targets"]).iter().any(|other| other == target)
        };
        list(&daemon.status()["alerts"]).iter().any(is_its_own)
    });
    finding
}

#[track_caller]
fn await_no_findings(daemon: &Daemon) {
    wait_until("the findings to end", || daemon.get("/v1/findings")["findings"] == json!([]));
}

/// Runs the first command of a finding's remedy that begins with `program`, as it is printed.
#[track_caller]
fn follow_remedy(finding: &Value, program: &str) -> std::process::Output {
    let mut commands =
        list(&finding["remedies"]).iter().filter_map(|step| step["command"].as_str());
    let command = commands
        .find(|command| command.starts_with(program))
        .unwrap_or_else(|| panic!("{finding}"));
    std::process::Command::new("sh").args(["-c", command]).output().unwrap()
}

/// The directory in which kubelet would have a CSI volume staged.
fn staging(sandbox: &Sandbox) -> String {
    sandbox
        .dir(&format!("plugins/kubernetes.io/csi/disk.example.com/{}/globalmount", "ab".repeat(32)))
}
