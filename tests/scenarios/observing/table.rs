//! The table, on the inputs that have tripped other tools.

use std::{
    ffi::OsStr,
    fs,
    os::unix::{
        ffi::OsStrExt,
        fs::{MetadataExt, symlink},
    },
};

use mountscope_tests::{Daemon, Sandbox, host, mounts, wait_until};
use rustix::{
    fs::CWD,
    mount::{
        FsPickFlags, MountFlags, UnmountFlags, fsconfig_reconfigure, fsconfig_set_string, fspick,
        mount, mount_bind_recursive, mount_move, mount_remount, unmount,
    },
    process::pivot_root,
};
use serde_json::{Value, json};

use super::support::{
    all_calls, assert_has, events_at, in_another_namespace, mount_and_unmount, with_each_source,
};

fn listed(daemon: &Daemon, query: &str, field: &str) -> Vec<Value> {
    let body = daemon.get(&format!("/v1/mounts?resolve=false&{query}"));
    body["mounts"].as_array().unwrap().iter().map(|mount| mount[field].clone()).collect()
}

#[test]
fn an_event_has_the_fields_of_the_kernels_line() {
    with_each_source(|sandbox, daemon| {
        let target = sandbox.dir("a");
        mount("src", &target, "tmpfs", MountFlags::NOSUID, c"size=64k").unwrap();
        let event = daemon.wait_for("mount.added", |event| event["mount"]["target"] == target);
        let line = mounts::lines_at(&target).remove(0);
        let fields: Vec<&str> = line.split(' ').collect();
        let number = |index: usize| fields[index].parse::<u32>().unwrap();
        let list = |index: usize| fields[index].split(',').collect::<Vec<_>>();
        assert_has(
            &event["mount"],
            json!({"id": number(0), "parent": number(1), "dev": fields[2], "root": "/",
                "options": list(5), "propagation": [], "fstype": "tmpfs", "source": "src",
                "covered": false}),
        );
        assert_eq!(listed(daemon, &format!("under={target}"), "super_options"), [json!(list(9))]);
    });
}

#[test]
fn an_empty_source_prints_back_the_same() {
    with_each_source(|sandbox, daemon| {
        let target = sandbox.dir("a");
        mount("", &target, "tmpfs", MountFlags::empty(), None).unwrap();
        daemon.assert_table_is_exact();
        assert_has(&daemon.check(&target)["mount"], json!({"source": "", "fstype": "tmpfs"}));
    });
}

#[test]
fn paths_that_are_not_text_stay_distinct() {
    with_each_source(|sandbox, daemon| {
        let names: [(&[u8], &str); 4] = [
            (b"caf\xe9 \nx", "caf\\351 \nx"),
            (b"caf\xe8 \nx", "caf\\350 \nx"),
            (b"caf\\351 \nx", "caf\\134351 \nx"),
            ("caf\u{fffd} \nx".as_bytes(), "caf\u{fffd} \nx"),
        ];
        for (bytes, written) in names {
            let written = sandbox.path(written);
            assert_eq!(daemon.check(&written)["mounted"], false);
            mounts::tmpfs(sandbox.root().join(OsStr::from_bytes(bytes)));
            assert_eq!(daemon.check(&written)["mount"]["target"], written);
            daemon.wait_for("mount.added", |event| event["mount"]["target"] == written);
            daemon.wait_for("call", |event| event["call"]["target"] == written);
        }
        daemon.assert_table_is_exact();
    });
}

#[test]
fn a_bind_within_one_filesystem_is_a_mount_point() {
    with_each_source(|sandbox, daemon| {
        let source = sandbox.dir("source");
        let target = sandbox.dir("target");
        mounts::bind(&source, &target);
        let dev = |path: &str| fs::metadata(path).unwrap().dev();
        assert_eq!(dev(&target), dev(&sandbox.path("")));
        assert_eq!(daemon.check(&target)["mount"]["root"], "/source");
        assert_eq!(daemon.check(&source)["mounted"], false);
        assert_eq!(listed(daemon, &format!("refs={source}"), "target"), [json!(target)]);
    });
}

#[test]
fn a_deleted_source_and_a_renamed_ancestor_are_reconciled_unasked() {
    with_each_source(|sandbox, daemon| {
        let source = sandbox.path("source");
        let target = sandbox.path("target");
        for file in [&source, &target] {
            fs::write(file, "").unwrap();
        }
        mounts::bind(&source, &target);
        mounts::tmpfs(sandbox.path("old/inner"));
        let uid = daemon.check(&target)["mount"]["uid"].clone();

        fs::remove_file(&source).unwrap();
        fs::rename(sandbox.path("old"), sandbox.path("new")).unwrap();
        let event = daemon.wait_for("mount.changed", |event| event["mount"]["uid"] == uid);
        assert_eq!(event["mount"]["root"], "/source//deleted");
        assert_eq!(event["previous"]["root"], "/source");
        wait_until("the table to be reconciled", || daemon.table_difference().is_none());
    });
}

#[test]
fn stacked_and_repeated_mounts_each_have_an_entry() {
    with_each_source(|sandbox, daemon| {
        let first = sandbox.dir("first");
        let second = sandbox.dir("second");
        let inner = sandbox.path("second/inner");
        mounts::tmpfs(&first);
        mounts::bind(&first, &second);
        assert_eq!(listed(daemon, &format!("refs={first}"), "target"), [json!(second)]);
        mounts::tmpfs(&inner);
        mounts::tmpfs(&second);
        daemon.assert_table_is_exact();

        let under = format!("under={second}");
        assert_eq!(listed(daemon, &under, "covered"), [true, true, false]);
        assert_eq!(daemon.check(&second)["mount"]["uid"], listed(daemon, &under, "uid")[2]);
        assert_eq!(daemon.check(&inner)["mounted"], false);
        mounts::unmount(&second);
        assert_eq!(listed(daemon, &under, "covered"), [false, false]);
        assert_eq!(daemon.check(&inner)["mounted"], true);
    });
}

#[test]
fn each_of_many_binds_costs_one_event_and_no_read_of_mountinfo() {
    let sandbox = Sandbox::enter();
    let mut daemon = Daemon::start(&sandbox, &[]);
    let before = daemon.status();
    assert_eq!(before["table_source"], host::event_source());
    let binds = host::rounds(2000, 200);
    let source = sandbox.dir("source");
    for index in 0..binds {
        mounts::bind(&source, sandbox.dir(&index.to_string()));
    }
    let mounts = before["mounts"].as_u64().unwrap() + binds as u64;
    assert_has(
        &daemon.status(),
        json!({"mounts": mounts, "mountinfo_reads": before["mountinfo_reads"], "lost": 0}),
    );
    daemon.assert_table_is_exact();
    assert!(daemon.stop().success());
    let counts =
        ["mount.added", "mount.removed", "resync"].map(|kind| daemon.events_of(kind).len());
    assert_eq!(counts, [binds, 0, 0]);
}

#[test]
fn only_rescan_reads_mountinfo_after_changes() {
    with_each_source(|sandbox, daemon| {
        let before = daemon.status();
        let first = sandbox.dir("first");
        let second = sandbox.dir("second");
        mount_and_unmount(&first, 10);
        mounts::tmpfs(&first);
        mount_remount(&first, MountFlags::BIND | MountFlags::RDONLY, "").unwrap();
        mount_move(&first, &second).unwrap();
        let has_read = daemon.status()["mountinfo_reads"] != before["mountinfo_reads"];
        assert_eq!(has_read, before["table_source"] == "rescan");
    });
}

#[test]
fn a_moved_mount_keeps_its_uid_and_a_new_one_never_reuses_it() {
    let sandbox = Sandbox::enter();
    let mut daemon = Daemon::start(&sandbox, &[]);
    let first = sandbox.dir("first");
    let second = sandbox.dir("second");
    mounts::tmpfs(&first);
    let uid = daemon.check(&first)["mount"]["uid"].clone();
    mount_move(&first, &second).unwrap();
    let moved = daemon.wait_for("mount.changed", |event| event["mount"]["target"] == second);
    assert_eq!(moved["mount"]["uid"], uid);
    assert_eq!(moved["previous"]["target"], first);
    mounts::unmount(&second);
    mounts::tmpfs(&second);
    assert_ne!(daemon.check(&second)["mount"]["uid"], uid);
}

#[test]
fn a_remount_from_another_namespace_is_seen_at_once() {
    with_each_source(|sandbox, daemon| {
        let target = sandbox.path("a");
        mounts::tmpfs_with(&target, "size=64k");
        daemon.assert_table_is_exact();

        in_another_namespace(|| mount_remount(&target, MountFlags::RDONLY, "size=128k").unwrap());
        assert!(mounts::lines_at(&target)[0].contains(" ro,size=128k"));
        daemon.assert_table_is_exact();

        in_another_namespace(|| {
            let context = fspick(CWD, &target, FsPickFlags::FSPICK_CLOEXEC).unwrap();
            fsconfig_set_string(&context, "size", "256k").unwrap();
            fsconfig_reconfigure(&context).unwrap();
        });
        assert!(mounts::lines_at(&target)[0].contains("size=256k"));
        daemon.assert_table_is_exact();

        // Those calls feed the table, but are out of the daemon's scope.
        assert_eq!(all_calls(daemon).len(), 1);
    });
}

#[test]
fn a_remount_through_a_symlink_is_seen_at_once() {
    with_each_source(|sandbox, daemon| {
        let target = sandbox.path("a");
        let link = sandbox.path("link");
        mounts::tmpfs(&target);
        symlink(&target, &link).unwrap();
        daemon.assert_table_is_exact();
        mount_remount(&link, MountFlags::BIND | MountFlags::NOEXEC, "").unwrap();
        assert_eq!(daemon.check(&target)["mount"]["options"], json!(["rw", "noexec", "relatime"]));
    });
}

#[test]
fn removing_a_mount_point_from_another_namespace_removes_the_mount() {
    with_each_source(|sandbox, daemon| {
        let target = sandbox.path("a");
        mounts::tmpfs(&target);
        daemon.assert_table_is_exact();
        in_another_namespace(|| {
            mounts::unmount(&target);
            fs::remove_dir(&target).unwrap();
        });
        daemon.assert_table_is_exact();
        assert!(daemon.stop().success());
        assert_eq!(events_at(daemon, "mount.removed", &target).len(), 1);
    });
}

#[test]
fn pivot_root_changes_every_path() {
    with_each_source(|sandbox, daemon| {
        let new_root = sandbox.dir("new");
        let old_root = sandbox.dir("old");
        // A copy of everything, so that the socket and /proc stay where they are.
        mount_bind_recursive("/", &new_root).unwrap();
        daemon.assert_table_is_exact();
        let put_old = format!("{new_root}{old_root}");
        pivot_root(&new_root, &put_old).unwrap();
        daemon.assert_table_is_exact();
        assert_eq!(daemon.check(&old_root)["mounted"], true);
        unmount(&old_root, UnmountFlags::DETACH).unwrap();
        daemon.assert_table_is_exact();

        let event = daemon.wait_for("call", |event| event["call"]["syscall"] == "pivot_root");
        assert_has(&event["call"], json!({"target": new_root, "source": put_old, "error": null}));
    });
}
