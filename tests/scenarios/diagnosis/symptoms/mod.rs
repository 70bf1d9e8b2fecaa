//! What processes suffer: who is blocked, who gets errors, and which volume is slow.

mod blocked;
mod crowd;
mod errors;
mod latency;
mod servers;

use std::{
    process::{Command, Stdio},
    time::{Duration, Instant},
};

use mountscope_tests::{Daemon, Sandbox, eventually, wait_until};
use serde_json::Value;

use super::support::{POD, Running, list};

/// The answer of a command, with the sandbox's daemon if it has one.
#[track_caller]
pub(super) fn answer(sandbox: &Sandbox, arguments: &[&str]) -> Value {
    let mut command = sandbox.command(arguments);
    let output =
        command.arg("--json").env("MOUNTSCOPE_POD_LOGS", sandbox.own("pods")).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

/// Waits until `blocked` lists so many threads.
#[track_caller]
fn await_blocked(sandbox: &Sandbox, arguments: &[&str], count: usize) -> Vec<Value> {
    eventually(&format!("{count} blocked threads"), || {
        let blocked = answer(sandbox, &[&["blocked"], arguments].concat());
        assert_eq!(blocked["complete"], true, "{blocked}");
        Some(list(&blocked["tasks"]).to_vec()).filter(|tasks| tasks.len() >= count)
    })
}

/// The row of `volumes` for the mount on `target`.
#[track_caller]
fn volume(sandbox: &Sandbox, target: &str) -> Value {
    let answer = answer(sandbox, &["volumes", target]);
    let is_its_own = |row: &&Value| list(&row["targets"]).iter().any(|other| other == target);
    list(&answer["volumes"]).iter().find(is_its_own).unwrap_or_else(|| panic!("{answer}")).clone()
}

/// The path on which kubelet would mount a volume of [`POD`].
pub(super) fn of_pod(sandbox: &Sandbox, name: &str) -> String {
    sandbox.dir(&format!("pods/{POD}/volumes/kubernetes.io~csi/{name}/mount"))
}

pub(super) fn shell(script: &str) -> Running {
    Running::start(Command::new("sh").args(["-c", script]).stdin(Stdio::piped()))
}

/// Waits until the daemon has found a fault of this kind on `target`.
#[track_caller]
pub(super) fn await_finding(daemon: &Daemon, kind: &str, target: &str) -> Value {
    eventually(&format!("the finding {kind}"), || {
        let is_wanted = |finding: &&Value| {
            finding["kind"] == kind && list(&finding["targets"]).iter().any(|other| other == target)
        };
        list(&daemon.get("/v1/findings")["findings"]).iter().find(is_wanted).cloned()
    })
}

/// For what must not happen: lets the daemon's delays pass, and checks all the while.
#[track_caller]
pub(super) fn holds_for(time: Duration, mut check: impl FnMut()) {
    let began = Instant::now();
    wait_until("the daemon's delays to pass", || {
        check();
        began.elapsed() > time
    });
}
