//! What an unmount takes away, and all that it must leave.

use std::{
    fs::{self, File},
    io::ErrorKind,
    os::unix::fs::symlink,
    path::Path,
};

use mountscope_tests::{fuse::Fuse, mounts};
use rustix::mount::{MountPropagationFlags, mount_change};
use serde_json::json;

use super::rig::{Rig, bind, count_at, refusal};

#[test]
fn a_target_that_is_not_mounted_or_is_absent_is_unmounted_already() {
    let rig = Rig::start();
    fs::write(rig.path("file"), "").unwrap();
    rig.sandbox.dir("plain");
    let mut server = Fuse::mount(rig.path("dead"));
    server.die();
    for name in ["plain", "absent", "absent/below", "file/below", "dead/dir", &"long".repeat(99)] {
        let done = rig.unmount(&json!({"target": rig.path(name)})).expect(200);
        assert_eq!((&done["changed"], &done["remaining"]), (&json!(false), &json!(0)), "{name}");
    }
    let request = json!({"target": rig.path("absent/below"), "remove": true});
    assert_eq!(rig.unmount(&request).expect(200)["changed"], false);
}

#[test]
fn only_the_top_mount_goes_and_a_retry_by_uid_is_safe() {
    let rig = Rig::start();
    let target = rig.path("stack");
    let uids = [(); 3].map(|()| {
        mounts::tmpfs(&target);
        rig.daemon.check(&target)["mount"]["uid"].clone()
    });
    let lines = mounts::lines_at(&target);
    let by_uid = json!({"target": target, "mount_uid": uids[1]});
    refusal(rig.unmount(&by_uid), 409, "conflict");

    assert_eq!(rig.unmount(&json!({"target": target})).expect(200)["remaining"], 2);
    assert_eq!(mounts::lines_at(&target), lines[..2]);
    for changed in [true, false] {
        let done = rig.unmount(&by_uid).expect(200);
        assert_eq!((&done["changed"], &done["remaining"]), (&json!(changed), &json!(1)));
        assert_eq!(mounts::lines_at(&target), lines[..1]);
    }
}

#[test]
fn a_busy_mount_stays_unless_the_request_is_lazy() {
    let rig = Rig::start();
    let target = rig.path("busy");
    mounts::tmpfs(&target);
    let _holder = File::open(&target).unwrap();
    refusal(rig.unmount(&json!({"target": target})), 422, "EBUSY");
    assert_eq!(count_at(&target), 1);
    assert_eq!(rig.unmount(&json!({"target": target, "lazy": true})).expect(200)["detached"], true);
    assert_eq!(count_at(&target), 0);
}

#[test]
fn a_mount_whose_root_we_may_not_read_is_unmounted() {
    let rig = Rig::start();
    let target = rig.path("theirs");
    for lazy in [false, true] {
        let _server = Fuse::mount_forbidden(&target);
        assert_eq!(fs::metadata(&target).unwrap_err().kind(), ErrorKind::PermissionDenied);
        rig.unmount(&json!({"target": target, "lazy": lazy, "remove": true})).expect(200);
        assert!(!Path::new(&target).exists());
    }
}

#[test]
fn remove_takes_away_an_empty_directory_or_file() {
    let rig = Rig::start();
    fs::write(rig.path("data"), "data").unwrap();
    for (source, target) in [(rig.path("data"), "file"), (rig.sandbox.dir("source"), "directory")] {
        let target = rig.path(target);
        rig.mount(&bind(&source, &target, "bind")).expect(200);
        rig.unmount(&json!({"target": target, "remove": true})).expect(200);
        assert!(!Path::new(&target).exists() && Path::new(&source).exists());
    }
    assert_eq!(fs::read(rig.path("data")).unwrap(), b"data");
}

#[test]
fn remove_deletes_nothing_that_holds_files_data_or_a_mount() {
    let rig = Rig::start();
    rig.sandbox.dir("full");
    for name in ["full/file", "data"] {
        fs::write(rig.path(name), "data").unwrap();
    }
    for name in ["full", "stack", "stack", "above/mount"] {
        mounts::tmpfs(rig.path(name));
    }
    symlink(rig.sandbox.dir("empty"), rig.path("link")).unwrap();
    nix::unistd::mkfifo(&*rig.path("fifo"), nix::sys::stat::Mode::empty()).unwrap();
    for name in ["full", "data", "stack", "above", "link", "fifo"] {
        refusal(rig.unmount(&json!({"target": rig.path(name), "remove": true})), 409, "conflict");
        assert!(Path::new(&rig.path(name)).exists(), "{name}");
    }
    for name in ["full/file", "data"] {
        assert_eq!(fs::read(rig.path(name)).unwrap(), b"data");
    }
    assert_eq!((count_at(&rig.path("stack")), count_at(&rig.path("above/mount"))), (1, 1));
}

#[test]
fn remove_leaves_an_allowed_directory_itself() {
    let rig = Rig::start();
    refusal(rig.unmount(&json!({"target": rig.path(""), "remove": true})), 409, "conflict");
    assert!(rig.sandbox.root().exists());
}

#[test]
fn unmounting_an_rbind_of_a_shared_tree_spares_the_sources_children() {
    let rig = Rig::start();
    mount_change(rig.sandbox.root(), MountPropagationFlags::SHARED).unwrap();
    let [source, target] = ["source", "target"].map(|name| rig.path(name));
    for name in ["source", "source/a", "source/b", "source/b/c"] {
        mounts::tmpfs(rig.path(name));
    }
    rig.sandbox.dir("target");
    let before = mounts::mountinfo();
    rig.mount(&bind(&source, &target, "rbind")).expect(200);
    refusal(rig.unmount(&json!({"target": target})), 422, "EBUSY");
    assert_eq!(rig.unmount(&json!({"target": rig.path("target/a")})).expect(200)["changed"], true);
    rig.unmount(&json!({"target": target, "lazy": true})).expect(200);
    assert_eq!(mounts::mountinfo(), before);
}

#[test]
fn a_recursive_unmount_takes_a_tree_from_its_leaves_up_with_its_hidden_and_stacked_mounts() {
    Rig::for_each_source(|rig| {
        let before = mounts::mountinfo();
        for name in ["t", "t/a/hidden", "t/a", "t/a/b", "t/c", "t/c", "t", "t/d", "plain/e"] {
            mounts::tmpfs(rig.path(name));
        }
        let printed = rig.sandbox.stdout(&["umount", "-R", "--remove", &rig.path("t")]);
        assert!(printed.ends_with("is unmounted\n") && !Path::new(&rig.path("t")).exists());
        for changed in [true, false] {
            let done = rig.unmount(&json!({"target": rig.path("plain"), "recursive": true}));
            assert_eq!(done.expect(200)["changed"], changed);
        }
        assert_eq!(mounts::mountinfo(), before);
    });
}

#[test]
fn a_recursive_unmount_stops_at_a_busy_mount_and_names_it() {
    let rig = Rig::start();
    let [top, busy] = ["top", "top/busy"].map(|name| rig.path(name));
    [&top, &busy].into_iter().for_each(mounts::tmpfs);
    let holder = File::open(&busy).unwrap();
    let request = json!({"target": top, "recursive": true});
    assert!(refusal(rig.unmount(&request), 422, "EBUSY").contains(&busy));
    assert_eq!((count_at(&top), count_at(&busy)), (1, 1));
    drop(holder);
    assert_eq!(rig.after_backoff("unmount", &request).expect(200)["detached"], true);
    assert_eq!((count_at(&top), count_at(&busy)), (0, 0));
}
