//! `trace` gives a line for each action.

use std::{path::Path, process::Stdio};

use mountscope_tests::{Background, Daemon, Sandbox, mounts, wait_until};
use nix::sys::signal::Signal;
use rustix::{
    fs::CWD,
    mount::{self as api, FsMountFlags, FsOpenFlags, MountAttrFlags, MoveMountFlags},
};

/// Each line's action, type and result, and the rest.
fn actions(trace: &str) -> Vec<String> {
    const PHASES: [&str; 4] = ["lock_wait ", "fs_setup ", "rcu_wait ", "teardown "];
    let shorten = |line: &str| {
        // On a slow machine, an action also says where its time went.
        let is_timeless = |part: &&str| !PHASES.iter().any(|phase| part.starts_with(phase));
        let line = line.split("; ").filter(is_timeless).collect::<Vec<_>>().join("; ");
        let words: Vec<&str> = line.split_whitespace().collect();
        [&words[2..4], &words[5..]].concat().join(" ")
    };
    trace.lines().skip(1).map(shorten).collect()
}

#[test]
fn sequences_are_one_line_each_whether_they_finish_fail_or_are_abandoned() {
    let sandbox = Sandbox::enter();
    let _daemon = Daemon::start(&sandbox, &[]);
    let target = sandbox.dir("a");
    let trace = Background::watching(&sandbox, &["trace"]);
    let open = || api::fsopen("tmpfs", FsOpenFlags::FSOPEN_CLOEXEC).unwrap();
    let context = open();
    api::fsconfig_set_string(&context, "source", "scratch").unwrap();
    api::fsconfig_set_string(&context, "size", "1m").unwrap();
    api::fsconfig_create(&context).unwrap();
    let tree = api::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty());
    api::move_mount(tree.unwrap(), "", CWD, &*target, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)
        .unwrap();
    api::fsconfig_set_string(open(), "password", "CANARY").unwrap_err();
    let _unfinished = open();
    wait_until("the last to be given up", || trace.stdout().contains("abandoned"));
    assert_eq!(
        actions(&trace.interrupt()),
        [
            &format!("mount tmpfs ok scratch on {target} (size=1m)"),
            "mount tmpfs EINVAL - (+1 hidden); failed in fsconfig",
            "mount tmpfs abandoned -; stopped after fsopen",
        ]
        .map(str::to_owned)
    );
}

#[test]
fn without_a_daemon_a_tree_is_folded_and_a_hostile_name_is_text() {
    let sandbox = Sandbox::enter();
    ["tree", "tree/a", "tree/b"].iter().for_each(|name| mounts::tmpfs(sandbox.path(name)));
    let copy = sandbox.dir("copies/\x1b[2J\n");
    let trace = Background::watching(&sandbox, &["trace", "--path", &sandbox.path("copies")]);
    mounts::tmpfs(sandbox.path("elsewhere"));
    api::mount_bind_recursive(sandbox.path("tree"), copy).unwrap();
    let text = trace.interrupt();
    let lines: Vec<&str> = text.lines().filter(|line| line.contains(&sandbox.path(""))).collect();
    assert!(!text.contains('\x1b'), "{text}");
    assert_eq!(lines.len(), 1, "{text}");
    assert!(lines[0].contains(r"copies/\033[2J\012 (rec); made 3 mounts"), "{text}");
}

#[test]
fn a_command_is_traced_into_its_namespaces_and_nothing_else_is() {
    let sandbox = Sandbox::enter();
    let inside = sandbox.dir("inside");
    let started = sandbox.path("started");
    let script = format!(": >{started}; read _; unshare -m mount -t tmpfs x {inside}; exit 7");
    let mut command = sandbox.command(&["trace", "--", "sh", "-c", &script]);
    let mut trace = Background::spawn(&sandbox, command.stdin(Stdio::piped()));
    wait_until("the command to start", || Path::new(&started).exists());
    mounts::tmpfs(sandbox.path("stranger"));
    std::io::Write::write_all(trace.child.stdin.as_mut().unwrap(), b"\n").unwrap();
    assert_eq!(trace.exit_code(), Some(7), "{}", trace.stderr());
    let text = trace.stdout();
    assert!(text.contains(&format!("x on {inside}")) && !text.contains("stranger"), "{text}");
}

#[test]
fn a_signal_reaches_the_command_and_its_fate_is_the_exit_code() {
    let sandbox = Sandbox::enter();
    let script = "echo started; read _";
    let mut command = sandbox.command(&["trace", "--", "sh", "-c", script]);
    let mut trace = Background::spawn(&sandbox, command.stdin(Stdio::piped()));
    wait_until("the command to start", || trace.stdout().contains("started"));
    trace.signal(Signal::SIGTERM);
    assert_eq!(trace.exit_code(), Some(128 + 15));
    assert_eq!(sandbox.run(&["trace", "--", "/no/such/program"]).status.code(), Some(127));
}

#[test]
fn a_closed_pipe_ends_it_quietly() {
    let sandbox = Sandbox::enter();
    let _daemon = Daemon::start(&sandbox, &[]);
    let mut command = sandbox.command(&["trace"]);
    let mut trace = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    drop(trace.stdout.take());
    wait_until("it to notice", || {
        mounts::tmpfs(sandbox.path("a"));
        mounts::unmount(sandbox.path("a"));
        trace.try_wait().unwrap().is_some()
    });
    let output = trace.wait_with_output().unwrap();
    let stderr = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success() && stderr.lines().count() == 1, "{stderr}");
}
