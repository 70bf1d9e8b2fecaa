//! `mount_failing`, the failed attempts in `why`, and the same words in the executor's errors.

use std::{fs, os::unix::fs::FileExt, process::Command, time::Duration};

use mountscope_tests::{
    Daemon, Sandbox, bundle::Bundle, disk::Disk, eventually, faults, mounts, run,
};
use rustix::mount::{self as raw, FsOpenFlags, MountFlags};
use serde_json::json;

use super::{await_no_findings, follow_remedy, staging};
use crate::diagnosis::{
    support::{POD, Undo, assert_says, cleared, list, name_the_pod, raised, why_alone},
    symptoms::{answer, await_finding, holds_for, of_pod},
};

#[track_caller]
fn fail(arguments: &[&str]) {
    assert!(!Command::new("mount").args(arguments).output().unwrap().status.success());
}

/// An XFS whose root directory's inode has been overwritten.
fn damaged_xfs(sandbox: &Sandbox) -> Disk {
    let scratch = sandbox.path("scratch");
    let disk = faults::mounted("xfs", &scratch, "defaults");
    mounts::unmount(&scratch);
    let offset =
        run(&["xfs_db", "-r", "-c", "sb 0", "-c", "addr rootino", "-c", "stack", &disk.device]);
    let offset: u64 =
        offset.split("byte offset ").last().unwrap().split(',').next().unwrap().parse().unwrap();
    let device = fs::File::options().write(true).open(&disk.device).unwrap();
    device.write_all_at(&[0xff; 64], offset + 8).unwrap();
    device.sync_all().unwrap();
    disk
}

#[scenario(Matrix)]
fn a_damaged_xfs_is_explained_in_the_kernels_words_and_its_remedy_works() {
    let sandbox = Sandbox::enter();
    let disk = damaged_xfs(&sandbox);
    let target = of_pod(&sandbox, "data");
    let mut daemon = Daemon::start(&sandbox, &["--pod-logs", &name_the_pod(&sandbox)]);
    // Without a type, and then with a second try that is read-only, one command makes several calls.
    fail(&["-t", "ext4,xfs", &disk.device, &target]);
    fail(&["-t", "xfs", &disk.device, &target]);
    holds_for(Duration::from_secs(2), || {
        assert_eq!(daemon.get("/v1/findings")["findings"], json!([]))
    });
    let early = &why_alone(&sandbox, &[&target])["failed_mounts"][0];
    assert!(
        early["count"] == 2 && early["remedy"].as_str().unwrap().contains("xfs_repair"),
        "{early}"
    );

    fail(&["-t", "xfs", &disk.device, &target]);
    let alert = raised(&mut daemon, "mount_failing", |_| true);
    assert_says(
        &alert,
        &format!("The kernel logged \"XFS ({}): ", disk.device.trim_start_matches("/dev/")),
    );
    assert!(alert["pod"]["name"] == "db-0" && alert["alert"]["count"] == 3, "{alert}");
    for question in [&[&*target][..], &[&disk.device], &["--pod", "db-0"]] {
        let why = why_alone(&sandbox, question);
        assert_eq!(list(&why["failed_mounts"][0]["attempts"]).len(), 3, "{why}");
        assert_eq!(why["findings"][0]["kind"], "mount_failing", "{why}");
    }
    let text = sandbox.stdout(&["why", &target]);
    assert!(text.contains("3 failed attempts") && !text.contains("No change to it"), "{text}");

    follow_remedy(&await_finding(&daemon, "mount_failing", &target), "xfs_repair");
    run(&["mount", &disk.device, &target]);
    cleared(&mut daemon, &alert);
    mounts::unmount(&target);
}

#[test]
fn a_runtime_that_cannot_bind_a_pods_volume_is_found_until_it_can() {
    let sandbox = Sandbox::enter();
    let pod_logs = name_the_pod(&sandbox);
    let mut daemon = Daemon::start(&sandbox, &["--scope", "host", "--pod-logs", &pod_logs]);
    let sub_path = sandbox.dir(&format!("pods/{POD}/volume-subpaths/config/app")) + "/0";
    fs::write(&sub_path, "").unwrap();
    mounts::bind(&sub_path, &sub_path);
    let start = |image_has_directory: bool, has_own_users: bool| {
        let binds = [(&*sub_path, "/harmless.conf"), (&*sub_path, "/app.conf")];
        let mut bundle = Bundle::new(&sandbox, &binds, &["/bin/true"]);
        if has_own_users {
            bundle.map_users();
            let cgroup = format!("/{}-pod{}.slice", bundle.name, POD.replace('-', "_"));
            bundle.config["linux"]["cgroupsPath"] = json!(cgroup);
        }
        if image_has_directory {
            fs::create_dir(bundle.directory.join("rootfs/app.conf")).unwrap();
        }
        bundle.run()
    };
    assert_eq!([false, true, false].map(|has_own_users| start(true, has_own_users)), [false; 3]);
    let alert = raised(&mut daemon, "mount_failing", |_| true);
    assert!(alert["pod"]["name"] == "db-0" && alert["alert"]["count"] == 3, "{alert}");
    assert_says(&alert, "rootfs/app.conf");
    assert_says(&alert, "a file can be mounted only on a file");
    for question in [&[&*sub_path][..], &["--pod", "db-0"]] {
        let why = why_alone(&sandbox, question);
        assert_eq!(why["failed_mounts"][0]["attempts"][2]["error"], "ENOTDIR", "{why}");
        assert_eq!(why["findings"][0]["kind"], "mount_failing", "{why}");
    }
    assert!(start(false, true));
    cleared(&mut daemon, &alert);
}

#[test]
fn failures_of_every_kind_count_and_end_with_their_pod_but_those_of_a_plain_user_do_not() {
    let sandbox = Sandbox::enter();
    let daemon = Daemon::start(&sandbox, &[]);
    let [volume, plain, unnamed] =
        [of_pod(&sandbox, "data"), sandbox.dir("plain"), staging(&sandbox)];
    let blank = Disk::blank(16);
    for _ in 0..3 {
        let as_nobody =
            ["setpriv", "--reuid=65534", "busybox", "mount", "-t", "tmpfs", "none", &plain];
        assert!(
            !Command::new(as_nobody[0]).args(&as_nobody[1..]).output().unwrap().status.success()
        );
        fail(&["-o", "remount,ro", &plain]);
        // A helper can fail without any call.
        fail(&["-t", "fuse.no-such-server", "bucket", &unnamed]);
        raw::mount("none", &*volume, "tmpfs", MountFlags::empty(), c"size=lots").unwrap_err();
        // The new API fails before it has named a target.
        let context = raw::fsopen("ext4", FsOpenFlags::empty()).unwrap();
        raw::fsconfig_set_string(&context, "source", &blank.device).unwrap();
        raw::fsconfig_create(&context).unwrap_err();
    }
    assert_says(&await_finding(&daemon, "mount_failing", &volume), "tmpfs: Bad value for 'size'");
    await_finding(&daemon, "mount_failing", &unnamed);
    let of_device = eventually("the device's finding", || {
        why_alone(&sandbox, &[&blank.device])["findings"].get(0).cloned()
    });
    assert!(of_device["remedy"].as_str().unwrap().contains("blkid -p"), "{of_device}");
    assert_eq!(list(&daemon.get("/v1/findings")["findings"]).len(), 3);

    fs::remove_dir_all(sandbox.path(&format!("pods/{POD}"))).unwrap();
    mounts::tmpfs(&unnamed);
    run(&["mkfs.ext4", "-q", &blank.device]);
    blank.mount(&plain);
    await_no_findings(&daemon);
    mounts::unmount(&plain);
}

#[scenario(GuestOnly, Needs(Executor), Matrix)]
fn a_map_that_multipathd_has_built_on_the_disk_is_named_also_by_the_executor() {
    let sandbox = Sandbox::enter();
    let disk = Disk::ext4(16);
    run(&["modprobe", "dm_mod"]);
    let table = format!("0 32768 linear {} 0", disk.device);
    run(&[
        "dmsetup",
        "create",
        "--noudevsync",
        "mpatha",
        "--uuid",
        "mpath-3600",
        "--table",
        &table,
    ]);
    let _map = Undo::with("dmsetup", &["remove", "--noudevsync", "mpatha"]);
    let daemon = Daemon::with_executor(&sandbox);
    let target = staging(&sandbox);
    (0..3).for_each(|_| fail(&["-t", "ext4", &disk.device, &target]));
    let finding = await_finding(&daemon, "mount_failing", &target);
    assert_says(&finding, "multipathd has built the map mpatha");
    assert!(finding["remedy"].as_str().unwrap().contains("multipath -f mpatha"), "{finding}");
    let output = sandbox.run(&["mount", "-t", "ext4", &disk.device, &sandbox.dir("by-executor")]);
    let error = String::from_utf8(output.stderr).unwrap();
    assert!(error.contains("multipathd has built the map mpatha"), "{error}");
}

#[test]
fn the_executors_failures_count_too_and_have_the_kernels_words() {
    let sandbox = Sandbox::enter();
    let disk = damaged_xfs(&sandbox);
    let daemon = Daemon::with_executor(&sandbox);
    let target = sandbox.dir("data");
    let output = sandbox.run(&["mount", "--retry-for=3s", "-t", "xfs", &disk.device, &target]);
    let error = String::from_utf8(output.stderr).unwrap();
    assert!(error.contains("The kernel logged \"XFS (") && error.contains("xfs_repair"), "{error}");
    assert_says(&await_finding(&daemon, "mount_failing", &target), "xfs_repair");
}

#[test]
fn files_in_a_bare_mount_point_are_pointed_out() {
    let sandbox = Sandbox::enter();
    let target = of_pod(&sandbox, "data");
    let empty_dir = sandbox.dir(&format!("pods/{POD}/volumes/kubernetes.io~empty-dir/cache"));
    assert_eq!(answer(&sandbox, &["why", &target])["files_in_mount_point"], 0);
    for directory in [&target, &empty_dir] {
        fs::write(format!("{directory}/left"), "behind").unwrap();
    }
    assert!(sandbox.stdout(&["why", &target]).contains("it holds 1 file"));
    assert_eq!(answer(&sandbox, &["why", &empty_dir])["files_in_mount_point"], json!(null));
    mounts::tmpfs(&target);
    assert_eq!(answer(&sandbox, &["why", &target])["files_in_mount_point"], json!(null));
}

#[test]
fn a_helper_that_mounts_and_then_fails_counts_and_a_guessed_type_is_not_blamed() {
    let sandbox = Sandbox::enter();
    let [share, target] = ["share", "blank"].map(|name| sandbox.dir(name));
    let blank = Disk::blank(16);
    let daemon = Daemon::start(&sandbox, &[]);
    for _ in 0..3 {
        fail(&["-t", "fuse.sshfs", "-o", "ssh_command=/bin/false", "server:/data", &share]);
        fail(&[&blank.device, &target]);
    }
    assert_says(&await_finding(&daemon, "mount_failing", &share), "3 times in a row");
    let finding = await_finding(&daemon, "mount_failing", &target);
    assert_says(&finding, &format!("the mount of {} has failed", blank.device));
    assert!(finding["remedy"].as_str().unwrap().contains("blkid -p"), "{finding}");
}
