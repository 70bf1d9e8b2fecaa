//! A remount changes what it names, and nothing else.

use std::fs::File;

use mountscope_tests::{disk::Disk, mounts};
use serde_json::json;

use super::rig::{Rig, bind, from, is_read_only, refusal, remount, shows, tmpfs, with};

#[test]
fn a_remount_changes_the_superblock_and_with_bind_only_one_mount() {
    Rig::for_each_source(|rig| {
        let [volume, view] = ["volume", "view"].map(|name| rig.path(name));
        assert!(
            rig.changes(&with(&tmpfs(&volume), json!({"options": ["nosuid,noatime,size=1m"]})))
        );
        assert!(rig.changes(&bind(&volume, &view, "bind")));
        let printed = rig.sandbox.stdout(&["mount", "-o", "remount,ro", &volume]);
        assert_eq!(printed, format!("{volume} is remounted\n"));
        assert!(is_read_only(&volume) && is_read_only(&view));
        assert!(!rig.changes(&remount(&volume, "ro")));
        rig.assert_conflict(&remount(&view, "bind,rw"), "still read-only");

        assert!(rig.changes(&remount(&volume, "rw,size=2m")));
        assert!(rig.changes(&remount(&view, "bind,ro")));
        assert!(!is_read_only(&volume) && is_read_only(&view));
        for word in ["nosuid", "noatime", "size=2048k"] {
            assert!(shows(&volume, word) && shows(&view, word), "{word}");
        }
        rig.daemon.assert_table_is_exact();
    });
}

#[test]
fn a_remount_that_is_refused_changes_nothing() {
    let rig = Rig::start();
    let target = rig.sandbox.dir("volume");
    rig.assert_conflict(&remount(&target, "ro"), "nothing is mounted");
    mounts::tmpfs(&target);
    let before = mounts::mountinfo();
    let _writer = File::create(rig.path("volume/file")).unwrap();
    assert!(refusal(rig.mount(&remount(&target, "ro,noexec")), 422, "EBUSY").contains("writing"));
    assert!(
        refusal(rig.mount(&remount(&target, "noexec,size=big")), 422, "EINVAL").contains("size")
    );
    assert_eq!(mounts::mountinfo(), before);
}

#[test]
fn a_remount_that_does_not_name_ro_leaves_xfs_read_only() {
    let rig = Rig::start();
    let disk = Disk::made_by(&["mkfs.xfs", "-q"], 300);
    let target = rig.path("disk");
    assert!(rig.changes(&from(&disk.device, &target, "ro")));
    assert!(rig.changes(&remount(&target, "nodev")));
    assert!(shows(&target, "nodev") && !shows(&target, "rw"));
}

#[test]
fn a_recursive_remount_changes_the_whole_tree() {
    let rig = Rig::start();
    let [top, child] = ["top", "top/child"].map(|name| rig.path(name));
    [&top, &child].into_iter().for_each(mounts::tmpfs);
    assert!(rig.changes(&remount(&top, "bind,ro")) && !is_read_only(&child));
    assert!(rig.changes(&remount(&top, "bind,ro=recursive")) && is_read_only(&child));
    assert!(rig.changes(&remount(&top, "rbind,rw")) && !is_read_only(&child));
}

#[test]
fn a_repeated_mount_is_compared_with_what_remounts_have_made_of_it() {
    let rig = Rig::start();
    let disk = Disk::ext4(16);
    let target = rig.path("disk");
    assert!(rig.changes(&from(&disk.device, &target, "errors=continue,sync")));
    assert!(rig.changes(&remount(&target, "errors=remount-ro,async")));
    assert!(!rig.changes(&from(&disk.device, &target, "errors=remount-ro")));
    rig.assert_conflict(&from(&disk.device, &target, "errors=continue"), "errors");
    rig.assert_conflict(&from(&disk.device, &target, "errors=remount-ro,sync"), "sync");
}

#[test]
fn a_remount_takes_the_options_of_the_mounts_own_fstab_line() {
    let rig = Rig::start();
    let disk = Disk::ext4(16);
    let [low, upper, work] = ["low", "upper", "work"].map(|name| rig.sandbox.dir(name));
    let layers = format!("lowerdir={low},upperdir={upper},workdir={work}");
    for (source, fstype, options) in [
        (&*disk.device, "ext4", "dirsync"),
        ("overlay", "overlay", &layers),
        (&low, "fuse.bindfs", "allow_other"),
    ] {
        let target = rig.path(fstype);
        assert!(rig.changes(&with(&from(source, &target, options), json!({"fstype": fstype}))));
        assert!(rig.changes(&remount(&target, &format!("ro,{options}"))) && is_read_only(&target));
        rig.unmount(&json!({"target": target})).expect(200);
    }
}
