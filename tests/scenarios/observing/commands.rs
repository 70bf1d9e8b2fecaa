//! `status`, `list`, `check` and `schema`, with a daemon and without.

use std::{
    ffi::OsStr,
    io,
    os::unix::{ffi::OsStrExt, fs::symlink},
};

use mountscope_tests::{Daemon, Sandbox, host, mounts};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::support::{assert_has, exited_with, in_another_namespace, with_and_without_a_daemon};

fn parsed(sandbox: &Sandbox, arguments: &[&str]) -> Value {
    serde_json::from_str(&sandbox.stdout(arguments)).unwrap()
}

#[test]
fn status_describes_the_daemon_or_says_how_to_start_one() {
    let sandbox = Sandbox::enter();
    assert!(exited_with(1, &sandbox.run(&["status"])).contains("mountscope run"));
    let daemon = Daemon::start(&sandbox, &[]);
    let mounts = mounts::mountinfo().iter().filter(|byte| **byte == b'\n').count();
    assert_has(
        &parsed(&sandbox, &["status", "--json"]),
        json!({"pid": daemon.pid(), "table_source": host::event_source(), "mounts": mounts,
            "lost": 0, "alerts": [], "in_flight": []}),
    );
    let text = sandbox.stdout(&["status"]);
    assert!(text.contains(&format!("{mounts} mounts, from {}", host::event_source())), "{text}");
}

#[test]
fn list_prints_the_kernels_table_in_each_format() {
    with_and_without_a_daemon(|sandbox| {
        let [top, inner, copy] = ["a", "a/b", "copy"].map(|name| sandbox.path(name));
        mounts::tmpfs(&top);
        mounts::tmpfs(&inner);
        mounts::bind(&inner, sandbox.dir("copy"));
        assert_eq!(sandbox.run(&["list", "--format", "mountinfo"]).stdout, mounts::mountinfo());

        let first_column = |arguments: &[&str]| -> Vec<String> {
            let text = sandbox.stdout(arguments);
            text.lines().map(|line| line.split(' ').next().unwrap().to_owned()).collect()
        };
        assert_eq!(first_column(&["list", &top]), ["TARGET", &top, &format!("└─{inner}")]);
        assert_eq!(first_column(&["list", "--refs", &inner]), ["TARGET", &copy]);
        assert_eq!(sandbox.stdout(&["list", &sandbox.path("absent")]), "");
        assert_eq!(parsed(sandbox, &["list", "--json", &top])["mounts"][1]["target"], inner);
    });
}

#[test]
fn list_lets_no_control_character_reach_a_terminal() {
    with_and_without_a_daemon(|sandbox| {
        mounts::tmpfs(sandbox.path("a\x1b[2J\nb"));
        assert!(sandbox.stdout(&["list"]).contains(&sandbox.path(r"a\033[2J\012b")));
    });
}

#[test]
fn check_answers_by_its_exit_code() {
    with_and_without_a_daemon(|sandbox| {
        let target = sandbox.path("a");
        let link = sandbox.path("link");
        mounts::tmpfs(&target);
        symlink(&target, &link).unwrap();
        let stepping_up = format!("{}/../a", sandbox.dir("plain"));
        for (arguments, code) in [
            (&[&*target][..], 0),
            (&["a/"], 0),
            (&["../work/a"], 0),
            (&["plain"], 32),
            (&["absent"], 32),
            (&[&link], 0),
            (&["--resolve", "--timeout", "1m", &link], 0),
            (&["--resolve", "--timeout", "1m", &stepping_up], 0),
            (&["--resolve", "--timeout", "1m", "plain"], 32),
            (&[&stepping_up], 1),
        ] {
            println!("check {arguments:?}");
            let mut command = sandbox.command(&["check"]);
            exited_with(
                code,
                &command.args(arguments).current_dir(sandbox.root()).output().unwrap(),
            );
        }
        assert_eq!(parsed(sandbox, &["check", "--json", &target])["mount"]["target"], target);

        let odd = sandbox.root().join(OsStr::from_bytes(b"caf\xe9 \\040+&"));
        mounts::tmpfs(&odd);
        exited_with(0, &sandbox.command(&["check"]).arg(odd).output().unwrap());
    });
}

#[test]
fn a_daemon_answers_only_for_its_own_namespace() {
    let sandbox = Sandbox::enter();
    let daemon = Daemon::start(&sandbox, &[]);
    let target = sandbox.path("a");
    let home = mounts::mountinfo();
    assert_eq!(parsed(&sandbox, &["check", "--json", "/"])["seq"], daemon.status()["seq"]);
    in_another_namespace(|| {
        mounts::tmpfs(&target);
        exited_with(0, &sandbox.run(&["check", &target]));
        assert_eq!(sandbox.run(&["list", "--format", "mountinfo"]).stdout, mounts::mountinfo());
        let pid = daemon.pid().to_string();
        assert_eq!(sandbox.run(&["list", "--format", "mountinfo", "--pid", &pid]).stdout, home);
    });
    exited_with(32, &sandbox.run(&["check", &target]));
}

#[test]
fn check_does_without_a_daemon_that_does_not_answer() {
    let sandbox = Sandbox::enter();
    let daemon = Daemon::start(&sandbox, &[]);
    daemon.signal(Signal::SIGSTOP);
    let warning = exited_with(0, &sandbox.run(&["check", &sandbox.path("")]));
    assert!(warning.contains("working without it"), "{warning}");
}

#[test]
fn schema_is_the_same_with_a_daemon() {
    let sandbox = Sandbox::enter();
    let schema = parsed(&sandbox, &["schema"]);
    assert!(jsonschema::meta::is_valid(&schema) && schema["$schema"].is_string());
    let _daemon = Daemon::start(&sandbox, &[]);
    assert_eq!(parsed(&sandbox, &["schema", "--json"]), schema);
}

#[test]
fn wrong_usage_is_2_and_failure_is_1() {
    let sandbox = Sandbox::enter();
    for (arguments, code, mentions) in [
        (&["nonsense"][..], 2, "nonsense"),
        (&["check"], 2, "PATH"),
        (&["list", "--refs"], 2, "PATH"),
        (&["list", "--format", "xml"], 2, "mountinfo"),
        (&["list", "/a/../b"], 2, ".."),
        (&["run", "--slow", "10"], 2, "unit"),
        (&["run", "--ring-size", "5K"], 2, "power of two"),
        (&["list", "--pid", "4000000000"], 1, "4000000000"),
        (&["list", "--from", &sandbox.path("absent")], 1, "absent"),
    ] {
        let message = exited_with(code, &sandbox.run(arguments));
        assert!(message.contains(mentions), "{arguments:?}: {message}");
    }
}

#[test]
fn a_reader_that_has_gone_changes_no_exit_code() {
    let sandbox = Sandbox::enter();
    for (arguments, code) in [(&["list"][..], 0), (&["check", &sandbox.path("absent")], 32)] {
        let (_, writer) = io::pipe().unwrap();
        let output = sandbox.command(arguments).stdout(writer).output().unwrap();
        assert_eq!(exited_with(code, &output), "");
    }
}
