//! Routine work stays out of the default stream, and whatever only looked like it does not.

use std::{
    fs::{self, File},
    process::{Command, Stdio},
    thread,
};

use mountscope_tests::{
    Daemon, Sandbox, bundle::Bundle, container::Container, fuse::Fuse, mounts, run,
};
use nix::{
    sched::{CloneFlags, unshare},
    unistd::{chroot, gettid},
};
use rustix::{
    fs::CWD,
    mount::{
        FsMountFlags, FsOpenFlags, MountAttrFlags, MoveMountFlags, UnmountFlags, fsconfig_create,
        fsconfig_set_string, fsmount, fsopen, move_mount, unmount,
    },
};
use serde_json::{Value, json};

use super::support::events_naming;

/// The type of each event since the previous call, or for a call its syscall.
fn news(daemon: &mut Daemon) -> Vec<String> {
    let name = |line: &str| {
        let event: Value = serde_json::from_str(line).unwrap();
        event["call"]["syscall"].as_str().or(event["type"].as_str()).unwrap().to_owned()
    };
    daemon.take_lines().lines().map(name).filter(|name| name != "ready").collect()
}

#[scenario(Matrix)]
fn a_start_is_one_event_that_counts_what_a_stream_of_all_calls_has() {
    let sandbox = Sandbox::enter();
    let mut daemon = Daemon::start(&sandbox, &["--scope", "host", "--slow", "1h"]);
    let bundle = Bundle::new(&sandbox, &[(&sandbox.dir("volume"), "/data")], &["/bin/true"]);
    let all_calls = daemon.api().subscribe("/v1/events?calls=all&type=call");
    let runc = bundle.command();
    let mut trace = sandbox.command(&["trace", "--json", "--"]);
    trace.arg(runc.get_program()).args(runc.get_args()).current_dir(&bundle.directory);
    let traced = String::from_utf8(trace.output().unwrap().stdout).unwrap();
    let traced =
        Vec::from_iter(traced.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()));
    let pivot = traced.iter().find(|event| event["call"]["syscall"] == "pivot_root").unwrap();
    let pid = &pivot["process"]["pid"];

    let event = daemon.wait_for("container.setup", |event| event["process"]["pid"] == *pid);
    let calls = traced.iter().map(|event| &event["call"]);
    let calls = Vec::from_iter(calls.filter(|call| call["mnt_ns"] == event["setup"]["mnt_ns"]));
    let failures = calls.iter().filter(|call| call["error"].is_string()).count();
    assert!(failures > 0);
    let setup = &event["setup"];
    assert_eq!(
        json!([setup["calls"], setup["expected_failures"], setup["new_root"]]),
        json!([calls.len(), failures, true])
    );
    assert!(setup["duration_ns"].as_u64() <= setup["elapsed_ns"].as_u64());
    assert!(daemon.stop().success());
    let mut logged = events_naming(&mut daemon, &bundle.name);
    logged.retain(|other| other["process"]["pid"] == *pid);
    assert_eq!(logged, std::slice::from_ref(&event));

    let saved = sandbox.own("saved.jsonl");
    let profile = |events: &[&Value]| {
        fs::write(&saved, String::from_iter(events.iter().map(|event| format!("{event}\n"))))
            .unwrap();
        let output =
            sandbox.command(&["profile", "--json", "--from"]).arg(&saved).output().unwrap();
        serde_json::from_slice::<Value>(&output.stdout).unwrap()
    };
    let report = profile(&[&event]);
    let sums = json!([report["calls"], report["total"]["total_ns"], report["total"]["errors"]]);
    assert_eq!(sums, json!([calls.len(), setup["duration_ns"], 0]));

    let all_calls = Vec::from_iter(all_calls.filter(|call| call["process"]["pid"] == *pid));
    let with_summary = profile(&Vec::from_iter(all_calls.iter().chain([&event])));
    assert_eq!(with_summary["calls"], all_calls.len());

    // A trace may begin or end in the middle of a start.
    let totals = |report: Value| {
        json!([report["calls"], report["total"]["total_ns"], report["total"]["routine_errors"]])
    };
    let counted =
        Vec::from_iter(all_calls.iter().filter(|call| call["call"]["mnt_ns"] == setup["mnt_ns"]));
    let (first_half, second_half) = counted.split_at(counted.len() / 2);
    for part in [first_half, second_half, &[]] {
        let merged = profile(&[part, &[&event]].concat());
        assert_eq!(totals(merged), json!([calls.len(), setup["duration_ns"], failures]));
    }

    fs::write(&saved, String::from_iter(traced.iter().map(|event| format!("{event}\n")))).unwrap();
    let failed =
        sandbox.command(&["trace", "--json", "--failed", "--from"]).arg(&saved).output().unwrap();
    assert_eq!((failed.status.code(), &failed.stdout[..]), (Some(0), &b""[..]));
}

#[scenario(Matrix)]
fn an_exec_and_a_health_check_log_nothing_and_are_still_counted() {
    let sandbox = Sandbox::enter();
    let bucket = sandbox.path("bucket");
    let _server = Fuse::mount(&bucket);
    let bundle = Bundle::new(&sandbox, &[], &["/bin/sleep", "600"]);
    let state = format!("--root={}", bundle.directory.join("state").display());
    let name = bundle.name.clone();
    let _container = Container::of_bundle(bundle, &[]);
    let mut daemon = Daemon::start(&sandbox, &["--slow", "1h"]);
    assert!(
        Command::new("runc").args([&state, "exec", &name, "/bin/true"]).status().unwrap().success()
    );
    assert_eq!(daemon.get(&format!("/v1/why?path={bucket}"))["health"], "ok");
    let metrics = String::from_utf8(daemon.api().get("/metrics").body).unwrap();
    assert!(daemon.stop().success());
    assert_eq!(news(&mut daemon), [""; 0]);
    assert!(metrics.contains(r#"syscall="open_tree""#), "{metrics}");
}

#[test]
fn a_trace_of_the_past_has_a_start_that_has_only_just_happened() {
    let sandbox = Sandbox::enter();
    let _daemon = Daemon::start(&sandbox, &["--scope", "host", "--slow", "1h"]);
    // With no new root, this set-up would be reported only after 6 s.
    let container = Container::unshared("private", "true");
    let pid = container.pid.to_string();
    let trace = sandbox.stdout(&["trace", "--since=1m", "--for=0", "--pid", &pid]);
    assert!(trace.contains("1 call, with no new root"), "{trace}");
}

#[test]
fn an_expected_failure_is_no_error_in_the_metrics() {
    let sandbox = Sandbox::enter();
    let daemon = Daemon::start(&sandbox, &[]);
    let [mounted, bare] = ["mounted", "bare"].map(|name| sandbox.dir(name));
    mounts::tmpfs(&mounted);
    for target in [&mounted, &mounted, &bare] {
        let _ = unmount(target, UnmountFlags::empty());
    }
    daemon.assert_table_is_exact();
    let metrics = String::from_utf8(daemon.api().get("/metrics").body).unwrap();
    let errors = metrics.lines().filter(|line| line.starts_with("mountscope_call_errors_total"));
    assert_eq!(
        Vec::from_iter(errors),
        [r#"mountscope_call_errors_total{error="EINVAL",syscall="umount2"} 1"#]
    );
}

#[test]
fn an_umount_command_whose_only_failure_is_an_expected_one_has_not_failed_either() {
    let sandbox = Sandbox::enter();
    let mut daemon = Daemon::start(&sandbox, &[]);
    let [test, bare] = ["kubelet-detect-safe-umount1", "bare"].map(|name| sandbox.dir(name));
    for targets in [&[&test][..], &[&bare], &[&bare, &test]] {
        let mut umount =
            Command::new("umount").args(targets).stderr(Stdio::null()).spawn().unwrap();
        assert!(!umount.wait().unwrap().success());
        daemon.wait_for("helper", |event| event["helper"]["pid"] == umount.id());
    }
    let trace = sandbox.stdout(&["trace", "--since=1m", "--for=0", "--failed"]);
    assert_eq!(trace.matches("exited with code").count(), 2, "{trace}");
    let metrics = String::from_utf8(daemon.api().get("/metrics").body).unwrap();
    assert!(metrics.contains("_count{helper=\"umount\",outcome=\"failed\"} 2\n"), "{metrics}");
    let saved = sandbox.own("saved.jsonl");
    let helpers = daemon.events_of("helper");
    fs::write(&saved, String::from_iter(helpers.iter().map(|event| format!("{event}\n")))).unwrap();
    let report = sandbox.stdout(&["profile", "--json", "--from", saved.to_str().unwrap()]);
    let row = &serde_json::from_str::<Value>(&report).unwrap()["helpers"][0];
    assert_eq!(json!([row["errors"], row["routine_errors"]]), json!([2, 1]), "{row}");
}

#[test]
fn a_failure_that_a_runtime_would_expect_is_a_warning_when_another_program_has_it() {
    let sandbox = Sandbox::enter();
    let mut daemon = Daemon::start(&sandbox, &["--scope", "host"]);
    let [plain, missing] = [sandbox.dir("plain"), sandbox.path("missing")];
    let in_container = format!("/missing-{:x}", fastrand::u64(..));
    let entrypoint = ["/usr/bin/mount", "-o", "rbind", &in_container, &in_container];
    assert!(!Bundle::new(&sandbox, &[], &entrypoint).run());
    for arguments in [&["--make-private", &plain][..], &["-o", "rbind", &missing, &missing]] {
        let output =
            Command::new("unshare").args(["-m", "mount"]).args(arguments).output().unwrap();
        assert!(!output.status.success());
    }
    for target in [in_container, plain, missing] {
        let event = daemon.wait_for("call", |event| event["call"]["target"] == *target);
        assert_eq!(event["level"], "warn", "{event}");
    }
}

#[test]
fn a_bind_of_an_executable_that_stays_is_logged_and_so_is_its_end() {
    let sandbox = Sandbox::enter();
    let mut daemon = Daemon::start(&sandbox, &["--slow", "1h"]);
    let target = sandbox.path("program");
    File::create(&target).unwrap();
    let bind_itself = || run(&["mount", "--no-canonicalize", "--bind", "/proc/self/exe", &target]);
    bind_itself();
    daemon.wait_for("mount.added", |event| event["mount"]["target"] == *target);
    mounts::unmount(&target);
    daemon.wait_for("mount.removed", |event| event["mount"]["target"] == *target);

    // A reader that has been shown the mount must hear that it has gone, however soon that is.
    bind_itself();
    daemon.assert_table_is_exact();
    mounts::unmount(&target);
    assert!(daemon.stop().success());
    assert_eq!(daemon.events_of("mount.removed").len(), 2);
    let calls = daemon.events_of("call");
    assert_eq!(calls.iter().filter(|event| event["call"]["target"] == *target).count(), 4);
}

#[test]
fn a_bind_of_an_executable_is_logged_if_it_covers_a_mount_or_is_covered() {
    let sandbox = Sandbox::enter();
    let mut daemon = Daemon::start(&sandbox, &["--slow", "1h"]);
    let [plain, below, above] = ["plain", "below", "above"].map(|name| {
        let path = sandbox.path(name);
        File::create(&path).unwrap();
        path
    });
    let bind =
        |source: &str, target: &str| run(&["mount", "--no-canonicalize", "--bind", source, target]);
    bind("/proc/self/exe", &below);
    bind(&plain, &below);
    bind(&plain, &above);
    bind("/proc/self/exe", &above);
    assert!(daemon.stop().success());
    let added = daemon.events_of("mount.added");
    let mounts = Vec::from_iter(added.iter().map(|event| &event["mount"]));
    assert_eq!(mounts.len(), 4, "{mounts:#?}");
    for stack in mounts.chunks(2) {
        assert_eq!(stack[1]["parent"], stack[0]["id"]);
    }
}

#[test]
fn a_detached_mount_is_logged_whole_once_it_is_attached_or_fails() {
    let sandbox = Sandbox::enter();
    let mut daemon = Daemon::start(&sandbox, &["--slow", "1h"]);
    let open = || fsopen("proc", FsOpenFlags::FSOPEN_CLOEXEC).unwrap();
    let detached = || {
        let context = open();
        fsconfig_create(&context).unwrap();
        fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty()).unwrap()
    };
    drop(detached());
    fsconfig_set_string(open(), "hidepid", "wrong").unwrap_err();
    move_mount(detached(), "", CWD, sandbox.dir("proc"), MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)
        .unwrap();
    assert!(daemon.stop().success());
    let mut calls = news(&mut daemon);
    calls.retain(|name| name != "mount.added");
    assert_eq!(calls, ["fsopen", "fsconfig", "fsopen", "fsconfig", "fsmount", "move_mount"]);
}

#[test]
fn a_call_in_a_new_namespace_that_reaches_beyond_it_is_logged_whole() {
    let sandbox = Sandbox::enter();
    let [forced, shared, root] = ["forced", "shared", "root"].map(|name| sandbox.path(name));
    for target in [&forced, &shared, &root] {
        mounts::tmpfs(target);
    }
    run(&["mount", "--make-shared", &shared]);
    let inner = sandbox.dir("shared/inner");
    let mut daemon = Daemon::start(&sandbox, &["--scope", "host", "--slow", "1h"]);
    let threads = [
        &(|| unmount(&forced, UnmountFlags::FORCE).unwrap()) as &(dyn Fn() + Sync),
        &|| mounts::bind(&inner, &inner),
        &|| {
            chroot(&*root).unwrap();
            unmount("/", UnmountFlags::empty()).unwrap();
        },
    ]
    .map(|work| {
        let in_new_namespace = || {
            unshare(CloneFlags::CLONE_NEWNS).unwrap();
            work();
            gettid().as_raw()
        };
        thread::scope(|scope| scope.spawn(in_new_namespace).join().unwrap())
    });
    assert!(daemon.stop().success());
    let calls = daemon.events_of("call");
    let is_logged = |tid| calls.iter().any(|event| event["process"]["tid"] == tid);
    assert_eq!(threads.map(is_logged), [true; 3]);
}
