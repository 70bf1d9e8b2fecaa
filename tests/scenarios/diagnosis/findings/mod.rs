//! The one set of findings: the daemon finds each fault unasked, in every container, and all views agree on it.
//! Each scenario is alone in a pid namespace, so that it sees no other scenario's faults.

mod containers;
mod harmless;
mod kinds;
mod random;
mod remedies;
mod views;

use std::{collections::BTreeSet, time::Instant};

use mountscope_tests::{Daemon, Sandbox, WAIT_TIMEOUT, eventually};
use serde_json::Value;

use super::support::{doctor, list, summary};

/// Starts a daemon that watches every namespace, as it does by default.
#[track_caller]
fn start(sandbox: &Sandbox) -> Daemon {
    Daemon::start(sandbox, &["--scope=host", "--pod-logs", sandbox.own("pods").to_str().unwrap()])
}

/// Waits until the daemon has found what is `expected` by itself, and gives those findings.
#[track_caller]
fn await_findings(daemon: &Daemon, expected: &Value) -> Vec<Value> {
    let began = Instant::now();
    eventually("the findings", || {
        let open = daemon.get("/v1/findings");
        let found = summary(&open);
        assert!(
            found == *expected || began.elapsed() < WAIT_TIMEOUT * 9 / 10,
            "expected {expected}, and got {open}"
        );
        (found == *expected).then(|| list(&open["findings"]).to_vec())
    })
}

/// As [`await_findings`], and the alerts, the metrics and `doctor` with a daemon and without must say the same.
#[track_caller]
fn assert_all_agree(sandbox: &Sandbox, daemon: &Daemon, expected: &Value) -> Vec<Value> {
    let findings = await_findings(daemon, expected);
    let alerted = eventually("an alert for each finding", || {
        let alerts = list(&daemon.status()["alerts"]).to_vec();
        (alerts.len() == findings.len()).then_some(alerts)
    });
    let places = |item: &Value, kind: &str| {
        format!("{} {} {}", item[kind], item["targets"], item["containers"])
    };
    assert_eq!(
        BTreeSet::from_iter(alerted.iter().map(|alert| places(alert, "finding"))),
        BTreeSet::from_iter(findings.iter().map(|finding| places(finding, "kind")))
    );
    let metrics = String::from_utf8(daemon.api().get("/metrics").body).unwrap();
    let series = metrics
        .lines()
        .filter(|line| line.starts_with("mountscope_findings{") && !line.ends_with(" 0"));
    assert_eq!(
        BTreeSet::from_iter(series.map(|line| line.split('"').nth(1).unwrap())),
        BTreeSet::from_iter(findings.iter().map(|finding| finding["kind"].as_str().unwrap()))
    );
    let ids = |all: &[Value]| Vec::from_iter(all.iter().map(|finding| finding["id"].clone()));
    for socket in [sandbox.socket(), sandbox.own("no.sock")] {
        let (_, report) = doctor(sandbox, &["--socket", socket.to_str().unwrap()]);
        assert_eq!(summary(&report), *expected, "{}: {report}", socket.display());
        assert_eq!(ids(list(&report["findings"])), ids(&findings));
    }
    findings
}
