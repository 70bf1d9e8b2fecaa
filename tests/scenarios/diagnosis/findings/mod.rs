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
use serde_json::{Value, json};

use super::support::{self, doctor, list};

/// The probes see the calls of every scenario on the machine, whatever its pid namespace. No scenario here causes
/// one of these, so they are left out.
const FROM_CALLS: [&str; 5] =
    ["call_stuck", "child_stolen", "mount_failing", "pileup", "retry_storm"];

/// Those of the findings or the alerts that this scenario has caused.
pub(super) fn own(all: &[Value]) -> Vec<Value> {
    let is_foreign = |item: &&Value| {
        FROM_CALLS.iter().any(|kind| item["kind"] == *kind || item["finding"] == *kind)
    };
    all.iter().filter(|item| !is_foreign(item)).cloned().collect()
}

fn summary(answer: &Value) -> Value {
    support::summary(&json!({"findings": own(list(&answer["findings"]))}))
}

pub(super) fn all_alerts(daemon: &mut Daemon) -> Vec<Value> {
    own(&support::all_alerts(daemon))
}

fn cleared_alerts(daemon: &mut Daemon) -> Vec<Value> {
    own(&Vec::from_iter(
        daemon.events_of("alert.cleared").iter().map(|event| event["alert"].clone()),
    ))
}

/// Starts a daemon that watches every namespace, as it does by default.
#[track_caller]
pub(super) fn start(sandbox: &Sandbox) -> Daemon {
    Daemon::start(sandbox, &["--scope=host", "--pod-logs", sandbox.own("pods").to_str().unwrap()])
}

/// Waits until the daemon has found what is `expected` by itself, and gives those findings.
#[track_caller]
pub(super) fn await_findings(daemon: &Daemon, expected: &Value) -> Vec<Value> {
    let began = Instant::now();
    eventually("the findings", || {
        let open = daemon.get("/v1/findings");
        let found = summary(&open);
        assert!(
            found == *expected || began.elapsed() < WAIT_TIMEOUT * 9 / 10,
            "expected {expected}, and got {open}"
        );
        (found == *expected).then(|| own(list(&open["findings"])))
    })
}

/// As [`await_findings`], and the alerts, the metrics and `doctor` with a daemon and without must say the same.
#[track_caller]
pub(super) fn assert_all_agree(sandbox: &Sandbox, daemon: &Daemon, expected: &Value) -> Vec<Value> {
    let findings = await_findings(daemon, expected);
    let alerted = eventually("an alert for each finding", || {
        let alerts = own(list(&daemon.status()["alerts"]));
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
        BTreeSet::from_iter(
            series
                .map(|line| line.split('"').nth(1).unwrap())
                .filter(|kind| !FROM_CALLS.contains(kind))
        ),
        BTreeSet::from_iter(findings.iter().map(|finding| finding["kind"].as_str().unwrap()))
    );
    let ids = |all: &[Value]| Vec::from_iter(all.iter().map(|finding| finding["id"].clone()));
    for socket in [sandbox.socket(), sandbox.own("no.sock")] {
        let (_, report) = doctor(sandbox, &["--socket", socket.to_str().unwrap()]);
        assert_eq!(summary(&report), *expected, "{}: {report}", socket.display());
        assert_eq!(ids(&own(list(&report["findings"]))), ids(&findings));
    }
    findings
}
