//! `--calls`, `--slow` and `--scope`. The rest of the host makes calls too, which are ignored.

use mountscope_tests::{Daemon, Sandbox, mounts};
use rustix::mount::{UnmountFlags, unmount};

use super::support::{all_calls, in_another_namespace, namespace};

/// Makes a call that succeeds and one that fails, at home and away, and names those logged.
fn logged(arguments: &[&str]) -> Vec<String> {
    let sandbox = Sandbox::enter();
    let mut daemon = Daemon::start(&sandbox, arguments);
    let make_calls = |place: &str| {
        mounts::tmpfs(sandbox.path(place));
        unmount(sandbox.path(&format!("{place}-failed")), UnmountFlags::empty()).unwrap_err();
        namespace()
    };
    let home = make_calls("home");
    let away = in_another_namespace(|| make_calls("away"));
    daemon.assert_table_is_exact();
    let calls = all_calls(&mut daemon);
    // No flag hides a change to the table, or lets another namespace's in.
    assert_eq!(daemon.events_of("mount.added").len(), 1);
    let name = |call: &serde_json::Value| {
        let name = call["target"].as_str()?.strip_prefix(&sandbox.path(""))?;
        assert_eq!(call["mnt_ns"], if name.starts_with("home") { home } else { away });
        Some(name.to_owned())
    };
    calls.iter().filter_map(name).collect()
}

#[test]
fn all_logs_every_call_on_the_host() {
    let calls = logged(&["--scope", "host", "--calls", "all", "--slow", "1h"]);
    assert_eq!(calls, ["home", "home-failed", "away", "away-failed"]);
}

#[test]
fn by_default_only_notable_calls_are_logged_from_other_namespaces() {
    assert_eq!(
        logged(&["--scope", "host", "--slow", "1h"]),
        ["home", "home-failed", "away-failed"]
    );
}

#[test]
fn notable_logs_failures() {
    let calls = logged(&["--scope", "host", "--calls", "notable", "--slow", "1h"]);
    assert_eq!(calls, ["home-failed", "away-failed"]);
}

#[test]
fn notable_logs_slow_calls() {
    let calls = logged(&["--scope", "host", "--calls", "notable", "--slow", "1ns"]);
    assert_eq!(calls, ["home", "home-failed", "away", "away-failed"]);
}

#[test]
fn the_namespace_scope_logs_nothing_from_elsewhere() {
    assert_eq!(logged(&["--scope", "namespace", "--calls", "all"]), ["home", "home-failed"]);
}
