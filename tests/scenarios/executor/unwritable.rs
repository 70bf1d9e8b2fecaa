//! Filesystems whose mounts say `rw`, and whose writes fail all the same.

use std::{fs, path::Path};

use mountscope_tests::{faults, run};

use super::rig::{Rig, bind, count_at, from, is_read_only, remount};

#[scenario(Needs(Executor), Matrix)]
fn no_remount_makes_an_ext4_writable_after_an_error() {
    let rig = Rig::traced();
    let target = rig.path("disk");
    let disk = faults::mounted("ext4", &target, "errors=remount-ro");
    faults::ext4_error(&disk);
    // The error is EROFS, or on some kernels EIO.
    assert!(fs::write(format!("{target}/file"), "").is_err());
    for options in ["rw", "bind,rw"] {
        rig.assert_conflict(&remount(&target, options), "still read-only");
    }
}

#[test]
fn no_remount_makes_a_filesystem_writable_that_has_shut_down() {
    let rig = Rig::traced();
    for fstype in ["ext4", "xfs"] {
        let target = rig.path(fstype);
        let _disk = faults::mounted(fstype, &target, "rw");
        faults::shut_down(&target);
        rig.assert_conflict(&remount(&target, "rw"), "has failed");
    }
}

#[test]
fn a_read_only_btrfs_subvolume_is_never_given_as_writable() {
    let rig = Rig::start();
    let disk = faults::mounted("btrfs", &rig.path("top"), "rw");
    let snapshot = rig.path("top/snapshot");
    rig.sandbox.dir("top/directory");
    run(&["btrfs", "subvolume", "snapshot", "-r", &rig.path("top"), &snapshot]);
    let inside = format!("{snapshot}/directory");
    let sources = [(&disk.device, "subvol=snapshot"), (&snapshot, "bind"), (&inside, "rbind")];
    for (index, (source, options)) in sources.into_iter().enumerate() {
        let target = rig.path(&format!("target-{index}"));
        let insisting = from(source, &target, &format!("{options},rw"));
        rig.assert_conflict(&insisting, "read-only btrfs subvolume");
        assert!(count_at(&target) == 0 && !Path::new(&target).exists());

        for is_new in [true, false] {
            let done = rig.mount(&from(source, &target, options)).expect(200);
            assert_eq!(done["changed"], is_new);
            assert!(done["warning"].to_string().contains("read-only btrfs subvolume"), "{done}");
        }
        assert!(is_read_only(&target));
        rig.assert_conflict(&insisting, "read-only btrfs subvolume");
        rig.assert_conflict(&remount(&target, "bind,rw"), "read-only btrfs subvolume");
    }
    let writable = rig.mount(&bind(&rig.path("top"), &rig.path("view"), "bind,rw")).expect(200);
    assert!(writable["warning"].is_null() && !is_read_only(&rig.path("view")));
}
