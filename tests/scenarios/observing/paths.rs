//! `check` and `list PATH` go where the kernel would, and neither hang nor disturb a mount.

use std::{fs, os::unix::fs::symlink, process::Command, thread};

use mountscope_tests::{
    Background, Daemon, Sandbox, encoded, fuse::Fuse, host, mounts, run, wait_until,
    while_repeating,
};
use serde_json::{Value, json};

use super::support::{exited_with, with_and_without_a_daemon, with_each_source};

fn check(daemon: &Daemon, path: &str) -> Value {
    daemon.get(&format!("/v1/check?path={}", encoded(path)))
}

fn listed(sandbox: &Sandbox, arguments: &[&str]) -> Value {
    let text = sandbox.stdout(&[&["list", "--json"], arguments].concat());
    let answer: Value = serde_json::from_str(&text).unwrap();
    answer["mounts"].as_array().unwrap().iter().map(|mount| mount["target"].clone()).collect()
}

#[test]
fn check_and_list_follow_symlinks() {
    with_and_without_a_daemon(|sandbox| {
        let [top, inner, copy] = ["run", "run/a/inner", "copy"].map(|name| sandbox.path(name));
        mounts::tmpfs(&top);
        mounts::tmpfs(&inner);
        mounts::bind(&inner, sandbox.dir("copy"));
        sandbox.dir("var");
        fs::write(sandbox.path("file"), "").unwrap();
        for (link, to) in [
            ("var/run", "../run"),
            ("absolute", &inner),
            ("chain", "var/run/a/../a/inner/"),
            ("run/out", "../copy"),
            ("up", "var/run/a/.."),
            ("dangling", "absent/../run"),
            ("through_file", "file/../run"),
            ("circle", "circle"),
        ] {
            symlink(to, sandbox.path(link)).unwrap();
        }
        for (name, code) in [
            ("var/run", 0),
            ("var/run/a", 32),
            ("var/run/a/inner", 0),
            ("var/run/absent", 32),
            ("var/run/out", 0),
            ("absolute", 0),
            ("chain", 0),
            ("up", 0),
            ("dangling", 32),
            ("through_file", 32),
            ("circle", 32),
        ] {
            println!("check {name}");
            let path = sandbox.path(name);
            let theirs = Command::new("mountpoint").args(["-q", &path]).status().unwrap();
            assert_eq!(theirs.success(), code == 0);
            exited_with(code, &sandbox.run(&["check", &path]));
        }
        let link = sandbox.path("var/run");
        assert_eq!(listed(sandbox, &[&link]), json!([top, inner]));
        assert_eq!(listed(sandbox, &["--refs", &sandbox.path("chain")]), json!([copy]));
        let other = Background::spawn(sandbox, Command::new("sleep").arg("600"));
        let pid = other.child.id().to_string();
        assert_eq!(listed(sandbox, &["--pid", &pid, &link]), json!([top, inner]));
    });
}

#[test]
fn the_first_question_after_a_rename_gets_the_kernels_answer() {
    with_each_source(|sandbox, daemon| {
        let directory = |number: u32| sandbox.path(&number.to_string());
        let target = |number: u32| format!("{}/volume", directory(number));
        let rename_to = |number| fs::rename(directory(number - 1), directory(number)).unwrap();
        mounts::tmpfs(target(0));
        assert_eq!(check(daemon, &target(0))["mounted"], true);
        rename_to(1);
        assert_eq!(check(daemon, &target(0))["mounted"], false);
        rename_to(2);
        assert_eq!(check(daemon, &target(2))["mount"]["target"], target(2));
        rename_to(3);
        assert_eq!(listed(sandbox, &[&directory(3)]), json!([target(3)]));
        rename_to(4);
        fs::create_dir_all(target(3)).unwrap();
        assert_eq!(check(daemon, &target(3))["mounted"], false);
    });
}

#[test]
fn a_symlink_is_followed_through_a_server_that_answers() {
    with_and_without_a_daemon(|sandbox| {
        let [source, remote, target] = ["source", "served", "target"].map(|name| sandbox.dir(name));
        mounts::tmpfs(&target);
        symlink(&target, format!("{source}/link")).unwrap();
        let mut command = Command::new("bindfs");
        let _server = Background::spawn(sandbox, command.args(["-f", &source, &remote]));
        wait_until("the server's mount", || !mounts::lines_at(&remote).is_empty());
        exited_with(0, &sandbox.run(&["check", &format!("{remote}/link")]));
        run(&["umount", &remote]);
    });
}

#[test]
fn a_hung_server_gets_one_request_however_often_it_is_checked() {
    with_and_without_a_daemon(|sandbox| {
        let [hung, link] = ["hung", "link"].map(|name| sandbox.path(name));
        let server = Fuse::mount(&hung);
        symlink("hung", &link).unwrap();
        server.withhold_answers();
        exited_with(0, &sandbox.run(&["check", &hung]));
        exited_with(0, &sandbox.run(&["check", &link]));
        assert_eq!(server.withheld(), 0);
        let check_inside = |name: &str| {
            let warning = exited_with(32, &sandbox.run(&["check", &format!("{link}/{name}")]));
            assert!(warning.contains("from the list of mounts alone"), "{warning}");
        };
        thread::scope(|scope| {
            for name in ["dir", "file", "dir/inner"] {
                scope.spawn(move || check_inside(name));
            }
        });
        check_inside("absent");
        assert_eq!(listed(sandbox, &[&format!("{link}/other")]), json!([]));
        assert_eq!(server.withheld(), 1);
        mounts::unmount(&hung);
    });
}

#[test]
fn a_mount_behind_a_hung_server_is_found_without_asking_it() {
    with_and_without_a_daemon(|sandbox| {
        let server = Fuse::mount(sandbox.path("hung"));
        mounts::tmpfs(sandbox.path("hung/dir"));
        symlink("hung", sandbox.path("link")).unwrap();
        server.withhold_answers();
        exited_with(0, &sandbox.run(&["check", &sandbox.path("link/dir")]));
        assert_eq!(server.withheld(), 0);
        exited_with(32, &sandbox.run(&["check", &sandbox.path("link/dir/absent")]));
    });
}

#[test]
fn no_automount_is_triggered() {
    with_and_without_a_daemon(|sandbox| {
        // The kernel mounts tracefs on `tracing` as soon as anything enters that directory.
        let debugfs = sandbox.dir("debugfs");
        run(&["mount", "-t", "debugfs", "none", &debugfs]);
        symlink("debugfs/tracing", sandbox.path("link")).unwrap();
        for name in ["link", "link/events", "link/events/absent"] {
            exited_with(32, &sandbox.run(&["check", &sandbox.path(name)]));
        }
        let tracing = format!("{debugfs}/tracing");
        assert_eq!(mounts::lines_at(&tracing), [""; 0]);
        let _ = fs::metadata(format!("{tracing}/events"));
        assert_eq!(mounts::lines_at(&tracing).len(), 1, "this kernel has no such automount");
    });
}

#[test]
fn checking_a_mount_point_never_makes_its_unmount_fail() {
    let sandbox = Sandbox::enter();
    let daemon = Daemon::start(&sandbox, &[]);
    let [target, link] = ["volume", "link"].map(|name| sandbox.path(name));
    symlink("volume", &link).unwrap();
    let keep_checking = |path: &str| (0..50).for_each(|_| drop(check(&daemon, path)));
    while_repeating(&[&|| keep_checking(&target), &|| keep_checking(&link)], || {
        for _ in 0..host::rounds(2000, 50) {
            mounts::tmpfs(&target);
            mounts::unmount(&target);
        }
        mounts::tmpfs(&target);
        assert_eq!(check(&daemon, &link)["mounted"], true);
    });
}
