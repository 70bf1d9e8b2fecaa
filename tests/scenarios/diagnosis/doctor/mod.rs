//! `doctor`. Each scenario is alone in a pid namespace, so that it sees no other scenario's faults.

mod filesystems;
mod mounts;
mod output;
mod pods;
mod unchecked;

use mountscope_tests::{Daemon, Sandbox};
use serde_json::{Value, json};

use super::support::{doctor, summary};

/// Examines the node without a daemon and then with a new one. Both must find what is `expected`.
#[track_caller]
fn assert_finds(sandbox: &Sandbox, expected: Value) -> Value {
    let (code, alone) = doctor(sandbox, &[]);
    assert_eq!(summary(&alone), expected, "{alone}");
    assert_eq!(code, if expected == json!([]) { 0 } else { 32 }, "{alone}");
    let daemon = Daemon::start(sandbox, &["--pod-logs", sandbox.own("pods").to_str().unwrap()]);
    assert_eq!(summary(&daemon.get("/v1/doctor?timeout=60s")), expected);
    alone
}
