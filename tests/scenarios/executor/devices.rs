//! Block devices: finding them, reading their type, and leaving them safe to detach.

use std::{
    fs::{self, File},
    io::Write,
    os::unix::fs::{FileExt, symlink},
    path::Path,
    process::{Command, Stdio},
};

use mountscope_tests::{disk::Disk, mounts, run, wait_until};
use serde_json::json;

use super::rig::{Rig, bind, count_at, from, is_read_only, refusal, shows, tmpfs, with};

fn tag(device: &str, name: &str) -> String {
    run(&["blkid", "-c", "/dev/null", "-s", name, "-o", "value", device])
}

#[test]
fn a_device_is_found_by_any_of_its_names_and_its_type_is_read() {
    let label = format!("my {:08x}", fastrand::u32(..));
    let rig = Rig::start();
    let disk = Disk::made_by(&["mkfs.ext4", "-q", "-L", &label], 16);
    let target = rig.path("disk");
    let link = rig.path("by-id");
    let uuid = tag(&disk.device, "UUID");
    symlink(&disk.device, &link).unwrap();
    let names = [disk.device.clone(), link, format!("UUID={uuid}"), format!("LABEL=\"{label}\"")];
    for first in &names {
        rig.sandbox.stdout(&["mount", first, &target]);
        assert!(shows(&target, "ext4") && shows(&target, &disk.device), "{first}");
        assert!(names.iter().all(|again| !rig.changes(&from(again, &target, ""))), "{first}");
        assert_eq!(rig.unmount(&json!({"target": target})).expect(200)["in_use"], false);
    }
    rig.sandbox.stdout(&["mount", "-r", "-L", &label, &target]);
    assert!(is_read_only(&target));
    let other = Disk::ext4(16);
    for source in [
        other.device.clone(),
        format!("UUID={}", tag(&other.device, "UUID")),
        "LABEL=absent".into(),
    ] {
        rig.assert_conflict(&from(&source, &target, "ro"), &disk.device);
    }
    refusal(rig.mount(&from("LABEL=absent", &rig.path("other"), "")), 422, "unknown_device");
}

#[test]
fn a_partition_is_found_by_its_partuuid() {
    let rig = Rig::start();
    let disk = Disk::blank(32);
    let mut sfdisk = Command::new("sfdisk");
    sfdisk.args(["--quiet", "--no-reread", "--no-tell-kernel", &disk.device]).stdin(Stdio::piped());
    let mut sfdisk = sfdisk.spawn().unwrap();
    sfdisk.stdin.take().unwrap().write_all(b"label: gpt\n,\n").unwrap();
    assert!(sfdisk.wait().unwrap().success());
    let target = rig.path("disk");
    assert!(
        refusal(rig.mount(&from(&disk.device, &target, "")), 422, "no_filesystem").contains("gpt")
    );

    run(&["partx", "--add", &disk.device]);
    let partition = format!("{}p1", disk.device);
    run(&["mkfs.ext4", "-q", &partition]);
    let reply = rig.mount(&from(&format!("PARTUUID={}", tag(&partition, "PARTUUID")), &target, ""));
    let lines = mounts::lines_at(&target);
    // The loop device would keep its partition for the next test.
    rig.unmount(&json!({"target": target})).expect(200);
    run(&["partx", "--delete", &disk.device]);
    assert!(reply.status == 200 && lines[0].contains(&partition), "{lines:?}");
}

#[test]
fn what_is_blank_ambiguous_or_no_filesystem_is_refused_and_left_as_it_is() {
    let rig = Rig::start();
    let target = rig.path("disk");
    let blank = Disk::blank(4);
    let swap = Disk::made_by(&["mkswap"], 4);
    refusal(rig.mount(&from(&blank.device, &target, "")), 422, "no_filesystem");
    assert!(blank.is_blank());
    assert!(
        refusal(rig.mount(&from(&swap.device, &target, "")), 422, "no_filesystem").contains("swap")
    );

    // ext4 leaves the first sector free, and that is where XFS has its superblock.
    let both = Disk::ext4(300);
    let xfs = Disk::made_by(&["mkfs.xfs", "-q"], 300);
    let mut sector = [0; 512];
    File::open(&xfs.device).unwrap().read_exact_at(&mut sector, 0).unwrap();
    File::options().write(true).open(&both.device).unwrap().write_all_at(&sector, 0).unwrap();
    refusal(rig.mount(&from(&both.device, &target, "")), 422, "ambiguous");

    let original = Disk::ext4(8);
    let clone = Disk::blank(8);
    fs::write(&clone.device, fs::read(&original.device).unwrap()).unwrap();
    let by_uuid = from(&format!("UUID={}", tag(&original.device, "UUID")), &target, "");
    assert!(refusal(rig.mount(&by_uuid), 422, "ambiguous").contains(&clone.device));
    assert!(!Path::new(&target).exists());
}

#[test]
fn a_write_protected_device_is_mounted_read_only_with_a_warning_unless_rw_is_asked_for() {
    let mut rig = Rig::start();
    let disk = Disk::ext4(16).write_protected();
    let target = rig.path("disk");
    let request = |options| with(&from(&disk.device, &target, options), json!({"fstype": "ext4"}));
    assert_eq!(rig.mount(&request("nodev,rw")).status, 422);
    let output = rig.sandbox.run(&["mount", "-t", "ext4", &disk.device, &target]);
    assert!(
        output.status.success()
            && String::from_utf8_lossy(&output.stderr).contains("write-protected")
    );
    assert!(is_read_only(&target));
    for restarts in [true, false] {
        let done = rig.mount(&request("")).expect(200);
        assert!(done["changed"] == false && done["warning"].is_string(), "{done}");
        rig.assert_conflict(&request("rw"), "read-only");
        if restarts {
            rig.restart();
        }
    }
}

#[test]
fn a_disk_that_another_namespace_keeps_is_flushed_and_reported_until_it_is_free() {
    let rig = Rig::start();
    let ext4 = Disk::ext4(16);
    let xfs = Disk::made_by(&["mkfs.xfs", "-q"], 300);
    for (disk, how) in
        [(&ext4, json!({})), (&ext4, json!({"lazy": true})), (&xfs, json!({"recursive": true}))]
    {
        keeps_its_data(&rig, disk, &how);
    }
}

#[scenario(Needs(RecentKernel))]
fn the_same_holds_for_btrfs() {
    keeps_its_data(&Rig::start(), &Disk::made_by(&["mkfs.btrfs", "-q"], 128), &json!({}));
}

fn keeps_its_data(rig: &Rig, disk: &Disk, how: &serde_json::Value) {
    let [target, view] = ["disk", "view"].map(|name| rig.path(name));
    assert!(rig.changes(&with(
        &from(&disk.device, &target, ""),
        json!({"fstype": tag(&disk.device, "TYPE")})
    )));
    assert!(rig.changes(&bind(&target, &view, "bind")));
    let mut monitor = Command::new("unshare").args(["--mount", "sleep", "600"]).spawn().unwrap();
    wait_until("the namespace", || {
        fs::read(format!("/proc/{}/comm", monitor.id())).unwrap() == b"sleep\n"
    });
    let marker = format!("{:032x}", fastrand::u128(..));
    fs::write(format!("{target}/file"), marker.repeat(512)).unwrap();
    let is_on_disk =
        || Command::new("grep").args(["-qa", &marker, disk.image()]).status().unwrap().success();

    let unmount =
        |target: &str| rig.unmount(&with(&json!({"target": target}), how.clone())).expect(200);
    let answers = [unmount(&view), unmount(&target), unmount(&target)];
    let was_flushed = is_on_disk();
    monitor.kill().and_then(|()| monitor.wait()).unwrap();
    assert_eq!(
        answers.each_ref().map(|answer| answer["in_use"].as_bool()),
        [None, Some(true), Some(true)]
    );
    assert!(was_flushed && answers[1].get("warning").is_none(), "{answers:?}");
    // Other tests' namespaces cannot have it, since they were not copied from ours.
    wait_until("the disk to be free", || unmount(&target)["in_use"] == false);
}

#[test]
fn an_image_file_is_mounted_through_one_loop_device_which_goes_with_its_last_mount() {
    let mut rig = Rig::start();
    let [image, first, second] = ["image", "first", "second"].map(|name| rig.path(name));
    run(&["mkfs.ext4", "-q", "-E", "offset=1048576", &image, "8M"]);
    let requests =
        [from(&image, &first, "loop,offset=1MiB"), from(&image, &second, "offset=1048576")];
    assert!(requests.iter().all(|request| rig.changes(request)));
    rig.restart();
    assert!(requests.iter().all(|request| !rig.changes(request)));
    let loops = || run(&["losetup", "--associated", &image]).lines().count();
    assert_eq!(loops(), 1);
    rig.assert_conflict(&from(&image, &rig.path("third"), "loop"), "overlaps");
    for target in [&first, &second] {
        rig.unmount(&json!({"target": target})).expect(200);
    }
    wait_until("the loop device to go", || loops() == 0);

    let outside = format!("{}/image", rig.outside("images"));
    fs::copy(&image, &outside).unwrap();
    refusal(rig.mount(&from(&outside, &first, "loop,offset=1MiB")), 403, "not_allowed");
    assert_eq!(count_at(&first), 0);
}

#[scenario(Needs(RecentKernel))]
fn a_filesystem_that_is_read_only_by_design_is_done_already() {
    let mut rig = Rig::start();
    let [image, target] = ["image", "target"].map(|name| rig.path(name));
    fs::write(format!("{}/file", rig.sandbox.dir("content/part")), "data").unwrap();
    run(&["mksquashfs", &rig.path("content"), &image, "-quiet", "-no-progress"]);
    let requests = [
        from(&image, &target, ""),
        bind(&target, &rig.path("view"), "bind"),
        from(&image, &rig.path("part"), "X-mount.subdir=part"),
    ];
    assert!(requests.iter().all(|request| rig.changes(request)));
    assert_eq!(fs::read(rig.path("part/file")).unwrap(), b"data");
    rig.restart();
    assert!(requests.iter().all(|request| !rig.changes(request)));
}

#[test]
fn in_use_is_given_again_whatever_else_happens_on_the_target() {
    let rig = Rig::start();
    let disk = Disk::ext4(16);
    let [pod, target] = ["pod", "pod/disk"].map(|name| rig.path(name));
    disk.mount(&target);
    let holder = File::create(rig.path("pod/disk/file")).unwrap();
    let in_use = |request: &serde_json::Value| rig.unmount(request).expect(200)["in_use"].as_bool();
    assert_eq!(in_use(&json!({"target": target, "lazy": true})), Some(true));
    assert!(rig.changes(&tmpfs(&target)));
    let repeats = [json!({"target": target}), json!({"target": pod, "recursive": true})];
    assert_eq!(repeats.each_ref().map(in_use), [Some(true); 2]);
    drop(holder);
    // Another test's child may have the file for a moment, between its fork and its exec.
    wait_until("the disk to be free", || in_use(&repeats[0]) == Some(false));
    assert_eq!(repeats.each_ref().map(in_use), [Some(false); 2]);
    mounts::tmpfs(&target);
    assert_eq!(in_use(&repeats[0]), None);
}
