//! "Done" rests on the kernel's word, also where the table or an earlier request would say otherwise.

use std::{
    fs::{self, File},
    os::{fd::AsRawFd, unix::fs::symlink},
    path::Path,
    process::Command,
};

use mountscope_tests::{disk::Disk, host, mounts, run, sys, wait_until};
use rustix::{
    fs::CWD,
    mount::{MountFlags, MoveMountFlags, OpenTreeFlags, mount_remount, move_mount, open_tree},
};
use serde_json::json;

use super::rig::{Rig, bind, count_at, from, is_read_only, of_type, refusal, shows, tmpfs, with};

#[test]
fn a_rename_above_a_mount_fools_neither_an_unmount_nor_a_mount() {
    Rig::for_each_source(|rig| {
        let [before, after] = ["pod/a", "old/a"].map(|name| rig.path(name));
        let rename = || fs::rename(rig.path("pod"), rig.path("old")).unwrap();
        assert!(rig.changes(&tmpfs(&before)));
        rename();
        assert_eq!(rig.unmount(&json!({"target": after})).expect(200)["changed"], true);
        assert_eq!(count_at(&after), 0);

        fs::remove_dir_all(rig.path("old")).unwrap();
        assert!(rig.changes(&tmpfs(&before)));
        rename();
        assert!(rig.changes(&tmpfs(&before)));
        assert_eq!((count_at(&before), count_at(&after)), (1, 1));
        rig.daemon.assert_table_is_exact();

        fs::rename(rig.path("old"), rig.path("older")).unwrap();
        assert!(!rig.changes(&tmpfs(&rig.path("older/a"))));
        fs::rename(rig.path("older"), rig.path("oldest")).unwrap();
        let request = json!({"target": rig.path("oldest"), "recursive": true});
        assert_eq!(rig.unmount(&request).expect(200)["changed"], true);
        assert_eq!(count_at(&rig.path("oldest/a")), 0);
    });
}

#[test]
fn a_repeated_bind_is_done_only_if_it_shows_what_its_source_is_now() {
    Rig::for_each_source(|rig| {
        let [stage, first, second] = ["stage", "first", "second"].map(|name| rig.sandbox.dir(name));
        let [file, link] = ["file", "link"].map(|name| rig.path(name));
        fs::write(&file, "old").unwrap();
        symlink(&first, &link).unwrap();
        let repeat_after = |source: &str, change: &dyn Fn(), difference: &str| {
            let request = bind(source, &format!("{source}-view"), "bind");
            assert!(rig.changes(&request) && !rig.changes(&request));
            change();
            rig.assert_conflict(&request, difference);
        };
        repeat_after(&stage, &|| mounts::tmpfs(&stage), "is now / on tmpfs");
        let replace =
            || fs::write(rig.path("new"), "new").and_then(|()| fs::rename(rig.path("new"), &file));
        repeat_after(&file, &|| replace().unwrap(), "deleted or replaced /file");
        let flip = || fs::remove_file(&link).and_then(|()| symlink(&second, &link));
        repeat_after(&link, &|| flip().unwrap(), "is now /second");
        let swap = || fs::rename(&second, rig.path("aside")).and_then(|()| fs::create_dir(&second));
        repeat_after(&second, &|| swap().unwrap(), "shows /aside");
        repeat_after(&first, &|| fs::remove_dir(&first).unwrap(), "does not exist");
    });
}

#[test]
fn a_repeated_rbind_must_have_the_mounts_that_its_source_has() {
    let rig = Rig::start();
    mounts::tmpfs(rig.path("source/early"));
    let request = bind(&rig.path("source"), &rig.path("view"), "rbind");
    assert!(rig.changes(&request));
    mounts::tmpfs(rig.path("view/own"));
    assert!(!rig.changes(&request));
    mounts::tmpfs(rig.path("source/late"));
    rig.assert_conflict(&request, "source/late");
    mounts::unmount(rig.path("source/late"));
    mounts::unmount(rig.path("source/early"));
    rig.assert_conflict(&request, "view/early");
}

#[test]
fn a_repeated_overlay_must_have_the_layers_that_their_paths_lead_to_now() {
    let rig = Rig::start();
    let [top, bottom] = ["top", "bottom"].map(|name| rig.sandbox.dir(name));
    let layers = json!({"options": [format!("lowerdir={top}:{bottom}")]});
    let request = with(&of_type("overlay", &rig.path("merged")), layers);
    assert!(rig.changes(&request) && !rig.changes(&request));
    mounts::tmpfs(&bottom);
    rig.assert_conflict(&request, &bottom);
}

#[test]
fn a_superblock_that_has_become_read_only_is_no_read_write_mount() {
    Rig::for_each_source(|mut rig| {
        let [volume, view, late] = ["volume", "view", "late"].map(|name| rig.path(name));
        let requests = [tmpfs(&volume), bind(&volume, &view, "bind")];
        assert!(requests.iter().all(|request| rig.changes(request)));
        let other = rig.outside("other");
        mounts::bind(&volume, &other);
        mount_remount(&other, MountFlags::RDONLY, "").unwrap();

        rig.assert_conflict(&bind(&volume, &late, "bind,rw"), "rw was asked for");
        assert!(!Path::new(&late).exists());
        let done = rig.mount(&bind(&volume, &late, "bind")).expect(200);
        assert!(done["warning"].as_str().unwrap().contains("read-only") && shows(&late, "ro"));
        for restarts in [!host::is_guest(), false] {
            requests
                .iter()
                .for_each(|request| rig.assert_conflict(request, "read-only superblock"));
            assert!(!rig.changes(&bind(&volume, &late, "bind")));
            if restarts {
                rig.restart();
            }
        }
    });
}

#[scenario(Needs(RecentKernel))]
fn an_ext4_that_an_error_made_read_only_is_no_read_write_mount() {
    let rig = Rig::start();
    let disk = Disk::ext4(16);
    let target = rig.path("disk");
    let request = from(&disk.device, &target, "errors=remount-ro");
    let request = with(&request, json!({"fstype": "ext4"}));
    assert!(rig.changes(&request));
    let name = disk.device.trim_start_matches("/dev/");
    fs::write(format!("/sys/fs/ext4/{name}/trigger_fs_error"), "scenario").unwrap();
    assert!(is_read_only(&target));
    rig.assert_conflict(&request, "read-only");
}

#[test]
fn a_bind_of_a_part_of_a_filesystem_is_not_a_mount_of_all_of_it() {
    let rig = Rig::start();
    let disk = Disk::ext4(16);
    disk.mount(rig.path("whole"));
    let target = rig.sandbox.dir("target");
    mounts::bind(rig.path("whole/lost+found"), &target);
    let request = json!({"source": disk.device, "target": target, "fstype": "ext4"});
    rig.assert_conflict(&request, "only /lost+found");
}

/// Binds `source` on `target` with the id mapping of a new user namespace.
fn bind_idmapped(source: &str, target: &str) {
    let mut owner = Command::new("unshare").args(["--user", "sleep", "600"]).spawn().unwrap();
    let procfs = format!("/proc/{}", owner.id());
    let own_namespace = fs::read_link("/proc/self/ns/user").unwrap();
    wait_until("a user namespace", || {
        fs::read_link(format!("{procfs}/ns/user")).unwrap() != own_namespace
    });
    for map in ["uid_map", "gid_map"] {
        fs::write(format!("{procfs}/{map}"), "0 100000 65536").unwrap();
    }
    let namespace = File::open(format!("{procfs}/ns/user")).unwrap();
    owner.kill().and_then(|()| owner.wait()).unwrap();
    let tree = open_tree(CWD, source, OpenTreeFlags::OPEN_TREE_CLONE).unwrap();
    let attributes = [libc::MOUNT_ATTR_IDMAP, 0, 0, namespace.as_raw_fd() as u64];
    sys::mount_setattr(
        std::os::fd::AsFd::as_fd(&tree),
        Path::new(""),
        libc::AT_EMPTY_PATH,
        attributes,
    )
    .unwrap();
    move_mount(&tree, "", CWD, target, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH).unwrap();
}

#[test]
fn an_idmapped_bind_is_neither_a_plain_bind_nor_a_plain_mount() {
    let rig = Rig::start();
    let disk = Disk::ext4(16);
    let source = rig.path("disk");
    let target = rig.sandbox.dir("mapped");
    disk.mount(&source);
    bind_idmapped(&source, &target);
    rig.assert_conflict(&bind(&source, &target, "bind"), "id mapping");
    rig.assert_conflict(
        &json!({"source": disk.device, "target": target, "fstype": "ext4"}),
        "id mapping",
    );
    let of_mapped = bind(&target, &rig.path("view"), "bind");
    assert!(rig.changes(&of_mapped) && !rig.changes(&of_mapped));
}

#[scenario(Needs(RecentKernel))]
fn another_btrfs_subvolume_is_other_data() {
    let mut rig = Rig::start();
    let disk = Disk::made_by(&["mkfs.btrfs", "-q"], 128);
    let [top, target] = ["top", "target"].map(|name| rig.path(name));
    let request = |target: &str, options: &str| {
        with(&from(&disk.device, target, options), json!({"fstype": "btrfs"}))
    };
    assert!(rig.changes(&request(&top, "")));
    for name in ["top/a", "top/b"] {
        run(&["btrfs", "subvolume", "create", &rig.path(name)]);
    }
    assert!(rig.changes(&request(&target, "subvol=a")));
    rig.restart();
    for same in ["subvol=a", "subvol=/a/", "subvolid=256"] {
        assert!(!rig.changes(&request(&target, same)), "{same}");
    }
    for other in ["subvol=b", "subvolid=257", "subvol=absent", ""] {
        rig.assert_conflict(&request(&target, other), "subvolume");
    }
    run(&["btrfs", "subvolume", "set-default", &rig.path("top/a")]);
    assert!(!rig.changes(&request(&target, "")));
    rig.assert_conflict(&request(&top, ""), "subvolume");
}

#[test]
fn an_id_from_before_a_restart_is_no_success() {
    Rig::for_each_source(|mut rig| {
        let target = rig.path("target");
        let before = rig.mount(&tmpfs(&target)).expect(200);
        rig.restart();
        rig.assert_others_go_on();
        let route = format!("/v1/operations/{}", before["id"].as_str().unwrap());
        refusal(rig.daemon.api().get(&route), 404, "not_found");

        refusal(rig.unmount(&json!({"target": target, "mount_uid": "73"})), 409, "conflict");
        let status =
            rig.unmount(&json!({"target": target, "mount_uid": before["mount_uid"]})).status;
        assert!(matches!((status, count_at(&target)), (200, 0) | (409, 1)), "{status}");
    });
}

#[test]
fn the_same_directories_in_other_roles_are_another_overlay() {
    let rig = Rig::start();
    let [low, upper, work] = ["low", "upper", "work"].map(|name| rig.sandbox.dir(name));
    let request = |layers: String| {
        with(&of_type("overlay", &rig.path("merged")), json!({"options": [layers]}))
    };
    assert!(rig.changes(&request(format!("lowerdir={low}:{upper}:{work}"))));
    rig.assert_conflict(
        &request(format!("lowerdir={low},upperdir={upper},workdir={work}")),
        "layers",
    );
}

#[test]
fn a_mount_that_hides_its_own_source_is_done_already() {
    let mut rig = Rig::start();
    let [low, other] = ["low", "other"].map(|name| rig.sandbox.dir(name));
    let layers = json!({"options": [format!("lowerdir={low}:{other}")]});
    let requests = [
        with(&of_type("overlay", &low), layers),
        bind(&rig.sandbox.dir("a/b"), &rig.path("a"), "bind"),
    ];
    assert!(requests.iter().all(|request| rig.changes(request) && !rig.changes(request)));
    rig.restart();
    assert!(requests.iter().all(|request| !rig.changes(request)));
    rig.assert_conflict(&bind(&rig.path("a/c"), &rig.path("a"), "bind"), "hides");
}

#[test]
fn the_flags_of_an_rbind_are_compared_in_its_whole_tree() {
    let rig = Rig::start();
    mounts::tmpfs(rig.path("source/child"));
    let request = bind(&rig.path("source"), &rig.path("view"), "rbind,noexec");
    assert!(rig.changes(&request));
    for (flags, difference) in
        [(MountFlags::empty(), "noexec"), (MountFlags::NOEXEC | MountFlags::RDONLY, "ro")]
    {
        mount_remount(rig.path("view/child"), MountFlags::BIND | flags, "").unwrap();
        rig.assert_conflict(&request, &format!("{difference} on {}", rig.path("view/child")));
    }
}

#[test]
fn a_bind_that_does_not_follow_or_join_its_source_is_neither_slave_nor_shared() {
    let rig = Rig::start();
    let source = rig.path("source");
    assert!(rig.changes(&with(&tmpfs(&source), json!({"propagation": "shared"}))));
    let kinds = ["shared", "slave", "private"];
    for made in kinds {
        let request = |kind| bind(&source, &rig.path(made), &format!("bind,{kind}"));
        assert!(rig.changes(&request(made)));
        for other in kinds.into_iter().filter(|other| *other != made) {
            rig.assert_conflict(&request(other), "propagation");
        }
    }
}

#[test]
fn the_flags_of_a_superblock_are_compared_and_what_a_second_mount_cannot_set_is_a_warning() {
    let rig = Rig::start();
    let disk = Disk::ext4(16);
    let [first, second] = ["first", "second"].map(|name| rig.path(name));
    disk.mount(&first);
    rig.assert_conflict(&from(&disk.device, &first, "sync"), "sync");
    for changed in [true, false] {
        let done = rig.mount(&from(&disk.device, &second, "sync,data=journal")).expect(200);
        assert!(
            done["changed"] == changed && done["warning"].as_str().unwrap().contains("sync, data"),
            "{done}"
        );
    }
}
