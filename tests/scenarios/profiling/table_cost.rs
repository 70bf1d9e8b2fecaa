//! `profile` finds what a large table costs outside mount calls.

use std::fs;

use mountscope_tests::{Background, Daemon, Sandbox, mounts, processes, wait_until};
use serde_json::Value;

fn report(sandbox: &Sandbox, script: &str) -> Value {
    serde_json::from_str(&sandbox.stdout(&["profile", "--json", "--", "sh", "-c", script])).unwrap()
}

#[test]
fn reading_and_copying_are_timed_by_caller_and_the_table_is_explained() {
    let sandbox = Sandbox::enter();
    (0..300).for_each(|pod| mounts::tmpfs(sandbox.path(&format!("pods/{pod}/token"))));
    let script =
        "cat /proc/self/mountinfo /proc/mounts /proc/self/mountstats /proc/self/status >/dev/null
        unshare --mount --propagation unchanged sh -c '/bin/echo >/dev/null; exec /bin/true'
        unshare --uts /bin/true";
    let cost = &report(&sandbox, script)["table_cost"];
    let row = |row: &Value| {
        let [reads, read_ns, copies, copy_ns] =
            ["reads", "read_ns", "copies", "copy_ns"].map(|key| row[key].as_u64().unwrap());
        assert_eq!((reads > 0, copies > 0), (read_ns > 0, copy_ns > 0), "{row}");
        (row["name"].as_str().unwrap().to_owned(), reads, copies)
    };
    let mut callers: Vec<_> = cost["callers"].as_array().unwrap().iter().map(row).collect();
    callers.sort();
    // The process keeps the name that it had at its first cost, which is followed by the teardown.
    assert_eq!(callers, [("cat".to_owned(), 3, 0), ("unshare".to_owned(), 0, 2)]);
    assert_eq!(cost["mounts"], mounts::mountinfo().iter().filter(|byte| **byte == b'\n').count());
    let largest = &cost["groups"][0];
    assert!(
        largest["mounts"] == 300 && largest["pattern"].as_str().unwrap().ends_with("/pods/*/*")
    );

    let page = sandbox.path("page.html");
    let text = sandbox.stdout(&["profile", "--html", &page, "--", "wc", "/proc/mounts"]);
    for shown in [text, fs::read_to_string(page).unwrap()] {
        assert!(
            shown.contains("The largest cost was reading mountinfo") && shown.contains("/pods/*/*"),
            "{shown}"
        );
    }
}

#[test]
fn the_probes_are_attached_only_while_a_profile_runs() {
    let sandbox = Sandbox::enter();
    let daemon = Daemon::start(&sandbox, &[]);
    let is_attached = || {
        processes::descriptors(daemon.pid())
            .iter()
            .any(|descriptor| descriptor.contains("sched_switch"))
    };
    assert!(!is_attached());
    let profile = Background::watching(&sandbox, &["profile"]);
    assert!(is_attached());
    drop(profile);
    wait_until("the probes to be detached", || !is_attached());
}
