//! What these scenarios share.

use std::{
    io::{self, Write},
    process::Command,
    time::Duration,
};

pub use mountscope_tests::Running;
use mountscope_tests::{Daemon, Sandbox, encoded, eventually, host};
use serde_json::{Value, json};

/// The default of `--stuck-after`.
pub const STUCK_AFTER: Duration = Duration::from_secs(3);

/// The first alert of this kind whose facts are `wanted`, as a whole event.
#[track_caller]
pub fn raised(daemon: &mut Daemon, kind: &str, wanted: impl Fn(&Value) -> bool) -> Value {
    daemon.wait_for("alert", |event| event["alert"]["kind"] == kind && wanted(&event["alert"]))
}

/// The event that clears an alert.
#[track_caller]
pub fn cleared(daemon: &mut Daemon, raised: &Value) -> Value {
    daemon.wait_for("alert.cleared", |event| event["alert"]["id"] == raised["alert"]["id"])
}

/// Stops the daemon, and gives the facts of all its alerts. None may have been cleared twice.
#[track_caller]
pub fn all_alerts(daemon: &mut Daemon) -> Vec<Value> {
    assert!(daemon.stop().success());
    let alerts = daemon.events_of("alert");
    let ends = daemon.events_of("alert.cleared");
    for alert in &alerts {
        let ends = ends.iter().filter(|end| end["alert"]["id"] == alert["alert"]["id"]);
        assert!(ends.count() <= 1, "cleared twice: {alert}");
    }
    alerts.iter().map(|event| event["alert"].clone()).collect()
}

#[track_caller]
pub fn assert_says(event: &Value, words: &str) {
    assert!(event["message"].as_str().unwrap().contains(words), "no `{words}` in {event}");
}

pub fn nanoseconds(value: &Value) -> Duration {
    Duration::from_nanos(value.as_u64().unwrap())
}

/// A promised time, with slack for a loaded machine and more for an emulated one.
pub fn with_slack(seconds: u64) -> Duration {
    Duration::from_secs(seconds + if host::is_guest() { 10 } else { 2 })
}

/// Shows a measurement. Not eprintln, whose output the test runner hides.
pub fn show(what: &str, time: Duration) {
    let _ = writeln!(io::stderr(), "{what}: {time:.2?}");
}

pub fn why_route(path: &str) -> String {
    format!("/v1/why?path={}", encoded(path))
}

/// A whole answer: on a loaded machine, a search can run out of time.
#[track_caller]
pub fn why(daemon: &Daemon, path: &str) -> Value {
    eventually("a complete answer", || {
        Some(daemon.get(&why_route(path))).filter(|why| why["complete"] == true)
    })
}

/// On a loaded machine, the first answer can be `unresponsive` whatever the server does.
#[track_caller]
pub fn assert_health(daemon: &Daemon, path: &str, expected: &str) {
    let health = eventually("the server's answer", || {
        Some(daemon.get(&why_route(path))["health"].clone())
            .filter(|health| health != "unresponsive")
    });
    assert_eq!(health, expected, "{path}");
}

/// The answer of the command, which uses a daemon only if the sandbox has one.
#[track_caller]
pub fn why_alone(sandbox: &Sandbox, arguments: &[&str]) -> Value {
    let mut command = sandbox.command(&["why", "--json"]);
    let output =
        command.args(arguments).env("MOUNTSCOPE_POD_LOGS", sandbox.own("pods")).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

/// The exit code and the report of the command.
#[track_caller]
pub fn doctor(sandbox: &Sandbox, arguments: &[&str]) -> (i32, Value) {
    let mut command = sandbox.command(&["doctor", "--json", "--timeout=60s"]);
    let output =
        command.args(arguments).env("MOUNTSCOPE_POD_LOGS", sandbox.own("pods")).output().unwrap();
    let report = serde_json::from_slice(&output.stdout);
    (
        output.status.code().unwrap(),
        report.unwrap_or_else(|_| panic!("{}", String::from_utf8_lossy(&output.stderr))),
    )
}

pub const POD: &str = "0f3a1b2c-1111-2222-3333-444455556666";

/// Names [`POD`] `shop/db-0` as kubelet does, and gives the directory of pods' logs.
pub fn name_the_pod(sandbox: &Sandbox) -> String {
    std::fs::create_dir_all(sandbox.own(&format!("pods/shop_db-0_{POD}"))).unwrap();
    sandbox.own("pods").to_str().unwrap().to_owned()
}

pub fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap()
}

/// A command that is run when this is dropped.
pub struct Undo(Command);

impl Undo {
    pub fn with(program: &str, arguments: &[&str]) -> Self {
        let mut command = Command::new(program);
        command.args(arguments);
        Self(command)
    }
}

impl Drop for Undo {
    fn drop(&mut self) {
        let _ = self.0.output();
    }
}

/// Each finding as its kind, its targets, and the target in each container.
pub fn summary(report: &Value) -> Value {
    let summarise = |finding: &Value| {
        let inside: Vec<&Value> =
            list(&finding["containers"]).iter().map(|mount| &mount["target"]).collect();
        json!([finding["kind"], finding["targets"], inside])
    };
    list(&report["findings"]).iter().map(summarise).collect()
}

/// Mounts a tmpfs, and waits until the coarse clock of its root shows it to be older than whatever starts next.
pub fn aged_tmpfs(target: &str) {
    mountscope_tests::mounts::tmpfs(target);
    let born = std::fs::metadata(target).unwrap().modified().unwrap();
    mountscope_tests::wait_until("the clock", || {
        born.elapsed().is_ok_and(|age| age > Duration::from_millis(40))
    });
}
