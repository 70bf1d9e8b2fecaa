//! The daemon can say who did what to a path, also after much else has happened.

use std::{fs, os::unix::fs::PermissionsExt, process::Command};

use mountscope_tests::{
    Daemon, Sandbox, container::Container, encoded, eventually, floods::fail_as_nobody, host,
    mounts, run,
};
use serde_json::{Value, json};

use super::support::{exited_with, mount_and_unmount, with_each_source};

/// Runs these commands from a script that is named `cleanup.sh`.
fn run_script(sandbox: &Sandbox, commands: &str) {
    let text = sandbox.own("text");
    let script = sandbox.own("cleanup.sh");
    fs::write(&text, format!("#!/bin/sh -e\n{commands}\ntrue\n")).unwrap();
    fs::set_permissions(&text, fs::Permissions::from_mode(0o755)).unwrap();
    // A child of another test could inherit a file that this process writes, and keep it from running.
    run(&["cp", text.to_str().unwrap(), script.to_str().unwrap()]);
    assert!(
        sandbox
            .command(&[])
            .get_envs()
            .fold(&mut Command::new(script), |command, (name, value)| command
                .envs(value.map(|value| (name, value))))
            .status()
            .unwrap()
            .success()
    );
}

fn history(daemon: &Daemon, query: &str) -> Vec<Value> {
    daemon.get(&format!("/v1/why?{query}"))["history"].as_array().unwrap().clone()
}

fn changes(steps: &[Value]) -> Vec<&str> {
    steps.iter().map(|step| step["change"].as_str().unwrap()).collect()
}

#[test]
fn why_tells_who_changed_a_path_that_has_gone() {
    with_each_source(|sandbox, daemon| {
        let [old, new] = ["old", "new"].map(|name| sandbox.dir(name));
        for command in [
            format!("mount -t tmpfs x {old}"),
            format!("mount -o remount,ro {old}"),
            format!("mount --move {old} {new}"),
            format!("umount {new}; rmdir {new}"),
        ] {
            run_script(sandbox, &command);
            daemon.assert_table_is_exact();
        }
        let of_old = history(daemon, &format!("path={}", encoded(&old)));
        assert_eq!(changes(&of_old), ["mounted", "read_only", "moved"]);
        let of_new = history(daemon, &format!("path={}/file", encoded(&new)));
        assert_eq!(changes(&of_new), ["moved", "unmounted"]);
        for (step, program) in of_old.iter().zip(["mount"; 3]).chain([(&of_new[1], "umount")]) {
            let process = &step["process"];
            assert_eq!([&process["comm"], &process["parent"]["comm"]], [program, "cleanup.sh"]);
        }
        let text = sandbox.stdout(&["why", &new]);
        let says = |words| {
            text.lines().any(|line| line.contains(words) && line.contains("run by cleanup.sh["))
        };
        assert!(says("unmounted") && says(&format!("{old} to {new}")), "{text}");
    });
}

#[test]
fn an_unmount_outlasts_floods_and_the_reach_of_the_history_is_told() {
    let sandbox = Sandbox::enter();
    let daemon = Daemon::start(&sandbox, &["--calls", "notable"]);
    let volume = sandbox.path("volume");
    mount_and_unmount(&volume, 1);
    fail_as_nobody(std::slice::from_ref(&volume), |calls| calls < 10_000);
    let noise = sandbox.dir(&"n".repeat(200));
    let mut round = 0;
    let reach = eventually("the history to be full", || {
        for _ in 0..host::rounds(500, 100) {
            round += 1;
            mount_and_unmount(&format!("{noise}/{round}"), 1);
        }
        Some(daemon.status()["history"].clone())
            .filter(|history| history["complete_since"] != history["since"])
    });
    mount_and_unmount(&format!("{noise}/0"), round);
    assert!(reach["bytes"].as_u64().unwrap() <= 4 << 20);
    assert_eq!(changes(&history(&daemon, &format!("path={volume}"))), ["mounted", "unmounted"]);

    let output = sandbox.run(&["trace", "--since", "1h", "--for", "0", "--path", &volume]);
    assert!(exited_with(0, &output).contains("with gaps for the busiest callers"));
    assert!(String::from_utf8_lossy(&output.stdout).contains(" unmount "));
}

#[test]
fn a_stream_with_since_has_each_event_once_and_in_order() {
    let sandbox = Sandbox::enter();
    let mut daemon = Daemon::start(&sandbox, &[]);
    mounts::tmpfs(sandbox.path("before"));
    let [all, none] = ["1h", "0"]
        .map(|since| daemon.api().subscribe(&format!("/v1/events?since={since}&type=mount")));
    mounts::tmpfs(sandbox.path("after"));
    assert_eq!(daemon.api().get("/v1/events?since=yesterday").status, 400);
    daemon.stop();
    let logged = daemon.events_of("mount.added");
    assert_eq!((Vec::from_iter(all), Vec::from_iter(none)), (logged.clone(), logged[1..].to_vec()));
    assert!(
        exited_with(1, &sandbox.run(&["trace", "--since", "1h"]))
            .contains("needs a running daemon")
    );
}

#[test]
fn a_trace_since_the_time_of_an_event_begins_with_that_event() {
    let sandbox = Sandbox::enter();
    let mut daemon = Daemon::start(&sandbox, &[]);
    let [earlier, wanted] = ["earlier", "wanted"].map(|name| sandbox.path(name));
    mounts::tmpfs(&earlier);
    mounts::tmpfs(&wanted);
    let event = daemon.wait_for("mount.added", |event| event["mount"]["target"] == *wanted);
    let time = event["time"].as_str().unwrap();
    let trace = sandbox.stdout(&["trace", "--json", "--for=0", "--since", time]);
    assert!(trace.contains(&wanted) && !trace.contains(&earlier), "{trace}");
    let mut stream = daemon.api().subscribe(&format!("/v1/events?type=mount&since={time}"));
    assert_eq!(stream.next(), Some(event));
}

#[test]
fn an_unmount_in_a_running_container_is_logged_and_its_start_is_not() {
    let sandbox = Sandbox::enter();
    let mut daemon = Daemon::start(&sandbox, &["--scope", "host", "--slow", "1h"]);
    let inside = sandbox.dir("inside");
    let container = Container::unshared("private", &format!("mount -t tmpfs x {inside}"));
    // The sleep is the age at which a container counts as running.
    run_script(&sandbox, &format!("sleep 5; nsenter -m -t {} umount {inside}", container.pid));
    let steps = history(&daemon, &format!("pid={}&path={inside}", container.pid));
    assert_eq!(changes(&steps), ["unmounted"]);
    assert!(history(&daemon, &format!("path={inside}")).is_empty());

    let remembered = sandbox.stdout(&["trace", "--since=1m", "--for=0", "--path", &inside]);
    daemon.stop();
    let log = daemon.stream_path.to_str().unwrap();
    let saved = sandbox.stdout(&["trace", "--from", log, "--path", &inside]);
    for text in [remembered, saved] {
        let lines: Vec<&str> = text.lines().filter(|line| line.contains(&inside)).collect();
        assert!(
            matches!(lines[..], [only] if only.contains(" unmount ") && only.contains("run by cleanup.sh")),
            "{text}"
        );
    }
}

#[test]
fn a_saved_stream_without_calls_still_shows_its_changes() {
    let sandbox = Sandbox::enter();
    let mut daemon = Daemon::start(&sandbox, &["--calls", "notable", "--slow", "1h"]);
    mount_and_unmount(&sandbox.path("volume"), 1);
    daemon.stop();
    let log = daemon.stream_path.to_str().unwrap();
    let text = sandbox.stdout(&["trace", "--from", log]);
    let actions: Vec<_> =
        text.lines().skip(1).map(|line| line.split_whitespace().nth(2).unwrap()).collect();
    assert_eq!(actions, ["added", "removed"]);
    assert_eq!(
        sandbox.stdout(&["trace", "--json", "--from", log]),
        fs::read_to_string(log).unwrap()
    );
}

#[test]
fn the_executors_work_names_who_asked_for_it() {
    let sandbox = Sandbox::enter();
    let mut daemon = Daemon::with_executor(&sandbox);
    let [ours, theirs, plain] = ["ours", "theirs", "plain"].map(|name| sandbox.path(name));
    daemon.post("/v1/mount", &json!({"fstype": "tmpfs", "target": ours})).expect(200);
    mounts::tmpfs(&plain);
    let program = mountscope_tests::binary();
    run_script(&sandbox, &format!("{} umount {ours}", program.display()));
    let helped = json!({"fstype": "fuse.bindfs", "source": plain, "target": theirs});
    daemon.post("/v1/mount", &helped).expect(200);
    daemon.post("/v1/unmount", &json!({"target": theirs})).expect(200);
    let text = sandbox.stdout(&["why", &ours]);
    assert!(
        text.contains("mountscope, for mountscope[") && text.contains("run by cleanup.sh["),
        "{text}"
    );
    daemon.stop();

    let find = |daemon: &mut Daemon, kind, target: &str| {
        super::support::events_at(daemon, kind, target).remove(0)
    };
    for target in [&ours, &theirs] {
        let added = find(&mut daemon, "mount.added", target);
        assert_eq!(added["requested_by"]["pid"], std::process::id());
        assert_ne!(added["process"]["pid"], std::process::id());
    }
    assert_eq!(
        find(&mut daemon, "mount.removed", &ours)["requested_by"]["parent"]["comm"],
        "cleanup.sh"
    );
    assert!(find(&mut daemon, "mount.added", &plain).get("requested_by").is_none());
    let first_call = daemon.events_of("call").remove(0);
    assert_eq!(first_call["requested_by"]["pid"], std::process::id(), "{first_call}");
}

#[test]
fn a_remount_is_told_however_brief_the_mount_and_wherever_it_was_made() {
    let sandbox = Sandbox::enter();
    let daemon = Daemon::start(&sandbox, &["--scope", "host"]);
    let [brief, shared, bound] = ["brief", "shared", "bound"].map(|name| sandbox.dir(name));
    daemon.signal(nix::sys::signal::Signal::SIGSTOP);
    run_script(
        &sandbox,
        &format!("mount -t tmpfs x {brief}; mount -o remount,ro {brief}; umount {brief}"),
    );
    daemon.signal(nix::sys::signal::Signal::SIGCONT);
    let steps = history(&daemon, &format!("path={brief}"));
    assert_eq!(changes(&steps), ["mounted", "read_only", "unmounted"]);

    mounts::tmpfs(&shared);
    mounts::bind(&shared, &bound);
    daemon.assert_table_is_exact();
    run_script(&sandbox, &format!("unshare -m mount -o remount,ro {shared}"));
    let steps = history(&daemon, &format!("path={shared}"));
    assert_eq!(changes(&steps), ["mounted", "read_only"]);
    assert_eq!(steps[1]["process"]["parent"]["comm"], "cleanup.sh");
    assert!(
        sandbox.stdout(&["why", &bound]).contains("read-only, because its whole filesystem is")
    );
}

#[test]
fn the_trace_of_a_path_has_the_unmount_of_a_tree_above_it_and_the_date_of_an_old_event() {
    let sandbox = Sandbox::enter();
    let mut daemon = Daemon::start(&sandbox, &[]);
    let [top, inner] = ["top", "top/inner"].map(|name| sandbox.path(name));
    [&top, &inner].into_iter().for_each(mounts::tmpfs);
    run(&["umount", "--lazy", &top]);
    daemon.stop();
    let today = daemon.events()[0]["time"].as_str().unwrap()[..11].to_owned();
    let old = sandbox.path("old");
    fs::write(
        &old,
        fs::read_to_string(&daemon.stream_path).unwrap().replace(&today, "2020-02-29T"),
    )
    .unwrap();
    let text = sandbox.stdout(&["trace", "--from", &old, "--path", &inner]);
    assert!(text.contains("\nOn 2020-02-29:\n") && text.contains("removed 2 mounts"), "{text}");
}
