//! Nothing outside `--allow-under` changes through propagation or through a shared superblock.

use std::path::Path;

use mountscope_tests::{disk::Disk, fuse::Fuse, mounts, run};
use rustix::mount::{MountPropagationFlags, mount_bind_recursive, mount_change};
use serde_json::json;

use super::rig::{Rig, bind, count_at, from, is_read_only, refusal, remount, tmpfs};

#[test]
fn work_that_would_propagate_to_a_tree_outside_is_403() {
    Rig::for_each_source(|rig| {
        let outside = rig.outside("tree");
        let view = rig.sandbox.dir("view");
        mounts::tmpfs(&outside);
        mount_change(&outside, MountPropagationFlags::SHARED).unwrap();
        mounts::tmpfs(format!("{outside}/child"));
        mount_bind_recursive(&outside, &view).unwrap();
        let before = mounts::mountinfo();
        for request in [
            json!({"target": view, "lazy": true}),
            json!({"target": view, "recursive": true}),
            json!({"target": format!("{view}/child")}),
        ] {
            let message = refusal(rig.unmount(&request), 403, "not_allowed");
            assert!(message.contains(&format!("{outside}/child")), "{message}");
        }
        for target in [format!("{view}/new"), format!("{view}/child/new")] {
            refusal(rig.mount(&tmpfs(&target)), 403, "not_allowed");
            refusal(
                rig.mount(&bind(&rig.sandbox.dir("source"), &target, "bind")),
                403,
                "not_allowed",
            );
            assert!(!Path::new(&target).exists());
        }
        assert_eq!(mounts::mountinfo(), before);

        // A slave receives from the outside, and passes nothing back.
        mount_change(&view, MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)
            .unwrap();
        assert!(rig.changes(&tmpfs(&format!("{view}/new"))));
        rig.unmount(&json!({"target": view, "lazy": true})).expect(200);
        assert_eq!(count_at(&format!("{outside}/child")), 1);
    });
}

#[test]
fn a_slave_outside_counts_also_at_the_end_of_a_chain() {
    let rig = Rig::start();
    let inside = rig.path("inside");
    let between = rig.sandbox.dir("between");
    let outside = rig.outside("far");
    mounts::tmpfs(&inside);
    for (master, slave) in [(&inside, &between), (&between, &outside)] {
        mount_change(master, MountPropagationFlags::SHARED).unwrap();
        mounts::bind(master, slave);
        mount_change(slave, MountPropagationFlags::DOWNSTREAM).unwrap();
    }
    refusal(rig.mount(&tmpfs(&rig.path("inside/new"))), 403, "not_allowed");
}

#[test]
fn copies_under_a_peer_of_the_allowed_directory_are_what_the_operator_set_up() {
    let rig = Rig::start();
    mount_change(rig.sandbox.root(), MountPropagationFlags::SHARED).unwrap();
    let propagated_copy = rig.outside("mirror");
    mounts::bind(rig.sandbox.root(), &propagated_copy);
    for name in ["a", "a/b"] {
        assert!(rig.changes(&tmpfs(&rig.path(name))));
        assert_eq!(count_at(&format!("{propagated_copy}/{name}")), 1);
    }
    assert!(rig.changes(&remount(&rig.path("a/b"), "ro")));
    rig.unmount(&json!({"target": rig.path("a"), "recursive": true})).expect(200);
    assert_eq!(count_at(&format!("{propagated_copy}/a")), 0);
}

#[test]
fn a_superblock_with_a_mount_outside_is_neither_remounted_nor_forced() {
    let rig = Rig::start();
    let outside = rig.outside("data");
    let view = rig.sandbox.dir("view");
    mounts::tmpfs(&outside);
    mounts::bind(&outside, &view);
    assert!(refusal(rig.mount(&remount(&view, "ro")), 403, "not_allowed").contains(&outside));
    assert!(!is_read_only(&view));
    assert!(rig.changes(&remount(&view, "bind,ro")));
    assert!(is_read_only(&view) && !is_read_only(&outside));

    let remote = rig.outside("served");
    let view = rig.sandbox.dir("served-view");
    let _server = Fuse::mount(&remote);
    mounts::bind(&remote, &view);
    refusal(rig.unmount(&json!({"target": view, "force": true})), 403, "not_allowed");
    assert!(Path::new(&remote).join("file").exists());
}

#[scenario(Needs(RecentKernel))]
fn a_writable_mount_of_a_btrfs_that_is_read_only_outside_is_403() {
    let rig = Rig::start();
    let disk = Disk::made_by(&["mkfs.btrfs", "-q"], 128);
    let outside = rig.outside("disk");
    let target = rig.path("disk");
    run(&["mount", "-n", "-r", &disk.device, &outside]);
    let before = mounts::lines_at(&outside);
    assert!(
        refusal(rig.mount(&from(&disk.device, &target, "")), 403, "not_allowed").contains(&outside)
    );
    assert!(rig.changes(&from(&disk.device, &target, "ro")));
    assert_eq!(mounts::lines_at(&outside), before);
}
