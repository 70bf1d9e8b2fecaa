//! Each kind of mount, held against the kernel's account of it.

use std::{
    fs,
    path::Path,
    sync::atomic::{AtomicBool, Ordering},
    thread,
};

use mountscope_tests::{disk::Disk, host, mounts};
use rustix::mount::{MountFlags, MountPropagationFlags, mount_change, mount_remount};
use serde_json::json;

use super::rig::{Rig, bind, count_at, is_read_only, of_type, refusal, shows, tmpfs, with};

#[test]
fn a_tmpfs_gets_its_options_and_its_missing_target() {
    let rig = Rig::start();
    let target = rig.path("not/yet/there");
    let options = json!({"options": ["size=1m,nosuid", "noatime", "mode=\"750\"", "defaults"]});
    let done = rig.mount(&with(&tmpfs(&target), options)).expect(200);
    assert_eq!((&done["state"], &done["changed"]), (&json!("done"), &json!(true)));
    assert_eq!(done["mount_uid"], rig.daemon.check(&target)["mount"]["uid"]);
    for word in ["tmpfs", "volume", "size=1024k", "nosuid", "noatime", "mode=750"] {
        assert!(shows(&target, word), "{word}");
    }
}

#[test]
fn a_bind_shows_a_directory_or_a_file_and_only_an_rbind_their_mounts() {
    let rig = Rig::start();
    let [source, file] = ["source", "source/file"].map(|name| rig.path(name));
    mounts::tmpfs(rig.path("source/child"));
    fs::write(&file, "data").unwrap();
    for (options, children) in [("bind", 0), ("rbind", 1)] {
        let target = rig.path(options);
        rig.mount(&bind(&source, &target, options)).expect(200);
        assert_eq!(fs::read(format!("{target}/file")).unwrap(), b"data");
        assert_eq!(count_at(&format!("{target}/child")), children);
    }
    rig.mount(&bind(&file, &rig.path("new/file"), "bind")).expect(200);
    assert_eq!(fs::read(rig.path("new/file")).unwrap(), b"data");

    let message = refusal(rig.mount(&bind(&file, &rig.sandbox.dir("dir"), "bind")), 422, "EINVAL");
    assert!(message.contains("directory"), "{message}");
    refusal(rig.mount(&bind(&rig.path("absent"), &rig.path("unmade"), "bind")), 422, "ENOENT");
    assert!(!Path::new(&rig.path("unmade")).exists());
}

#[test]
fn a_read_only_bind_keeps_its_sources_flags_and_gains_no_writable_mount() {
    let rig = Rig::start();
    let [source, target] = ["source", "target"].map(|name| rig.path(name));
    mounts::tmpfs(&source);
    mount_remount(&source, MountFlags::BIND | MountFlags::NOSUID | MountFlags::NODEV, "").unwrap();
    mount_change(&source, MountPropagationFlags::SHARED).unwrap();
    mounts::tmpfs(rig.path("source/early"));
    let request = bind(&source, &target, "rbind,ro");
    rig.mount(&request).expect(200);
    mounts::tmpfs(rig.path("source/late"));

    assert!(shows(&target, "nosuid") && shows(&target, "nodev"));
    for name in ["target", "target/early", "target/late"] {
        assert!(is_read_only(&rig.path(name)), "{name}");
    }
    assert!(!is_read_only(&source) && !is_read_only(&rig.path("source/early")));
    refusal(rig.mount(&with(&request, json!({"propagation": "slave"}))), 400, "malformed");
}

#[test]
fn a_read_only_bind_is_not_writable_for_an_instant() {
    let rig = Rig::start();
    let source = rig.sandbox.dir("source");
    let target = rig.path("target");
    mounts::tmpfs(rig.path("source/child"));
    let stop = AtomicBool::new(false);
    let statuses: Vec<_> = thread::scope(|scope| {
        scope.spawn(|| {
            while !stop.load(Ordering::Relaxed) {
                // Only the bind has this directory.
                let _ = fs::write(format!("{target}/child/new"), "");
            }
        });
        let round = |_| {
            let mounted = rig.mount(&bind(&source, &target, "rbind,ro")).status;
            (mounted, rig.unmount(&json!({"target": target, "lazy": true})).status)
        };
        let statuses = (0..host::rounds(200, 10)).map(round).collect();
        stop.store(true, Ordering::Relaxed);
        statuses
    });
    assert!(statuses.iter().all(|pair| *pair == (200, 200)), "{statuses:?}");
    assert!(!Path::new(&rig.path("source/child/new")).exists());
}

#[test]
fn propagation_is_what_was_asked_for_also_under_a_shared_parent() {
    let rig = Rig::start();
    mount_change(rig.sandbox.root(), MountPropagationFlags::SHARED).unwrap();
    let source = rig.path("source");
    mounts::tmpfs(&source);
    for (wanted, word, receives) in [
        ("private", None, 0),
        ("unbindable", Some("unbindable"), 0),
        ("slave", Some("master"), 1),
        ("shared", Some("shared"), 1),
    ] {
        let target = rig.path(wanted);
        let request = with(&bind(&source, &target, "bind"), json!({"propagation": wanted}));
        rig.mount(&request).expect(200);
        assert!(word.map_or(!shows(&target, "shared"), |word| shows(&target, word)), "{wanted}");
        assert_eq!(rig.mount(&request).expect(200)["changed"], false);
        mounts::tmpfs(format!("{source}/{wanted}"));
        assert_eq!(count_at(&format!("{target}/{wanted}")), receives, "{wanted}");
    }
}

#[test]
fn an_overlay_merges_its_layers() {
    let mut rig = Rig::start();
    let [top, bottom, upper, work] =
        ["top", "bottom", "upper", "work"].map(|name| rig.sandbox.dir(name));
    for (layer, name) in [(&top, "both"), (&bottom, "both"), (&bottom, "low")] {
        fs::write(format!("{layer}/{name}"), layer).unwrap();
    }
    let options = format!("lowerdir={top}:{bottom},upperdir={upper},workdir={work}");
    let request = with(&of_type("overlay", &rig.path("merged")), json!({"options": [options]}));
    rig.mount(&request).expect(200);
    assert_eq!(fs::read_to_string(rig.path("merged/both")).unwrap(), top);
    assert_eq!(fs::read_to_string(rig.path("merged/low")).unwrap(), bottom);
    fs::write(rig.path("merged/new"), "written").unwrap();
    assert_eq!(fs::read(rig.path("upper/new")).unwrap(), b"written");
    rig.restart();
    assert_eq!(rig.mount(&request).expect(200)["changed"], false);
}

#[test]
fn a_block_filesystem_keeps_its_data_between_mounts() {
    let rig = Rig::start();
    let disk = Disk::ext4(16);
    let target = rig.path("disk");
    let request = json!({"source": disk.device, "target": target, "fstype": "ext4"});
    rig.mount(&request).expect(200);
    fs::write(rig.path("disk/file"), "data").unwrap();
    rig.unmount(&json!({"target": target})).expect(200);
    rig.mount(&with(&request, json!({"options": ["ro"]}))).expect(200);
    assert_eq!(fs::read(rig.path("disk/file")).unwrap(), b"data");
    assert!(shows(&target, &disk.device) && is_read_only(&target));
}

#[test]
fn a_blank_or_unreadable_device_is_never_formatted() {
    let rig = Rig::start();
    let disk = Disk::blank(4);
    let target = rig.path("disk");
    let request = |device: &str| json!({"source": device, "target": target, "fstype": "ext4"});
    let message = refusal(rig.mount(&request(&disk.device)), 422, "EINVAL");
    assert!(message.contains(&disk.device), "{message}");
    assert!(disk.is_blank());
    // No sector of a device of size zero can be read.
    assert_eq!(rig.mount(&request(&Disk::blank(0).device)).status, 422);
    assert_eq!(count_at(&target), 0);
}

#[test]
fn an_error_has_the_kernels_own_reason() {
    let rig = Rig::start();
    let target = rig.path("target");
    let request = with(&tmpfs(&target), json!({"options": ["size=big"]}));
    let message = refusal(rig.mount(&request), 422, "EINVAL");
    assert!(message.contains("Bad value for 'size'"), "{message}");
    let message = refusal(rig.mount(&of_type("nosuchfs", &target)), 422, "ENODEV");
    assert!(message.contains("mount.nosuchfs"), "{message}");
    assert_eq!(count_at(&target), 0);
}
