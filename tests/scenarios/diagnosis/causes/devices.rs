//! Each kind of block device is broken for real, while its volume is idle unless it takes writes to break it.

use std::{fs, process::Command};

use mountscope_tests::{Daemon, Sandbox, disk::Disk, host, mounts, run};

use super::{assert_stack_begins, await_cause, await_no_findings, follow_remedy};
use crate::diagnosis::support::{Running, Undo, assert_says, why_alone};

/// Makes a device of the device mapper, which is removed when the second value is dropped.
fn map(name: &str, table: &str) -> (String, Undo) {
    run(&["dmsetup", "create", "--noudevsync", name, "--table", table]);
    run(&["dmsetup", "mknodes", name]);
    (
        format!("/dev/mapper/{name}"),
        Undo::with("dmsetup", &["remove", "--noudevsync", "--deferred", name]),
    )
}

/// Nothing is written to it afterwards unless the scenario does that.
fn format_and_mount(device: &str, target: &str) {
    run(&["mkfs.ext4", "-q", "-E", "nodiscard,lazy_itable_init=0,lazy_journal_init=0", device]);
    run(&["mount", "-o", "noatime", device, target]);
    run(&["sync", "-f", target]);
}

fn set_state(disk: &str, state: &str) {
    fs::write(
        format!("/sys/block/{}/device/state", disk.trim_start_matches("/dev/")),
        format!("{state}\n"),
    )
    .unwrap();
}

#[scenario(GuestOnly, Matrix)]
fn a_thin_pool_is_degraded_and_then_full_whatever_df_says() {
    let sandbox = Sandbox::enter();
    run(&["modprobe", "dm_thin_pool"]);
    let [metadata, data] = [8, 32].map(Disk::blank);
    let table =
        |sectors: u32| format!("0 {sectors} thin-pool {} {} 128 0", metadata.device, data.device);
    let (pool, _pool) = map("pool", &table(32768));
    run(&["dmsetup", "message", "pool", "0", "create_thin 0"]);
    let (thin, _thin) = map("thin", &format!("0 131072 thin {pool} 0"));
    let target = sandbox.dir("data");
    format_and_mount(&thin, &target);
    let daemon = Daemon::start(&sandbox, &[]);
    assert_stack_begins(&daemon, &target, "filesystem device_mapper thin_pool loop");

    let write = |name: &str, kibibytes: u64| {
        let words = [
            "if=/dev/zero",
            &format!("of={target}/{name}"),
            "bs=64k",
            &format!("count={}", kibibytes / 64),
            "oflag=direct",
        ];
        Running::start(Command::new("dd").args(words))
    };
    let status = run(&["dmsetup", "status", "pool"]);
    let used: u64 = status.split(' ').nth(5).unwrap().split('/').next().unwrap().parse().unwrap();
    assert!(write("most", (240 - used) * 64).succeeds());
    assert_says(&await_cause(&daemon, "degraded", &target, "thin_pool"), "% of its data space");
    let mut writer = write("more", 4096);
    let finding = await_cause(&daemon, "full", &target, "thin_pool");
    assert!(
        finding["cause"]["state"] == "out_of_data_space"
            && finding["remedy"].as_str().unwrap().contains("extend"),
        "{finding}"
    );

    run(&["dmsetup", "reload", "pool", "--table", &table(65536)]);
    run(&["dmsetup", "resume", "--noudevsync", "pool"]);
    assert!(writer.succeeds());
    await_no_findings(&daemon);
    mounts::unmount(&target);
}

#[scenario(GuestOnly, Matrix)]
fn an_offline_disk_fails_its_volume_and_is_one_lost_path_of_a_multipath_device() {
    let sandbox = Sandbox::enter();
    let paths = run(&["block-device", "make", "scsi"]);
    let [first, second] = Vec::from_iter(paths.lines())[..] else { panic!("{paths}") };
    let target = sandbox.dir("data");
    format_and_mount(first, &target);
    let daemon = Daemon::start(&sandbox, &[]);
    assert_stack_begins(&daemon, &target, "filesystem scsi");
    set_state(first, "offline");
    let finding = await_cause(&daemon, "failed", &target, "scsi");
    let alone =
        why_alone(&sandbox, &["--socket", sandbox.own("no.sock").to_str().unwrap(), &target]);
    assert!(alone["health"] == "failed" && alone["stack"][1]["state"] == "offline", "{alone}");
    // An older kernel cannot say that nothing holds a mount.
    if host::kernel_is_at_least(5, 19) {
        assert_eq!(alone["unchecked"], serde_json::json!([]));
    }
    assert!(follow_remedy(&finding, "echo running").status.success());
    await_no_findings(&daemon);
    fs::write(format!("{target}/file"), "it works").unwrap();
    mounts::unmount(&target);

    run(&["modprobe", "-a", "dm_multipath", "dm_round_robin", "dm_crypt"]);
    let (both, _both) = map(
        "paths",
        &format!(
            "0 65536 multipath 1 queue_if_no_path 0 1 1 round-robin 0 2 1 {first} 1 {second} 1"
        ),
    );
    let key = "0123456789abcdef".repeat(2);
    let (volume, _volume) = map("volume", &format!("0 65536 crypt aes-ecb {key} 0 {both} 0"));
    format_and_mount(&volume, &target);
    assert_stack_begins(&daemon, &target, "filesystem device_mapper multipath scsi scsi");
    run(&["dmsetup", "message", "paths", "0", "fail_path", second]);
    await_cause(&daemon, "degraded", &target, "multipath");
    run(&["dmsetup", "message", "paths", "0", "reinstate_path", second]);
    set_state(first, "offline");
    assert_says(&await_cause(&daemon, "degraded", &target, "scsi"), "has only 1 of its 2 paths");
    set_state(second, "offline");
    assert_says(
        &await_cause(&daemon, "stalled", &target, "scsi"),
        "the multipath device paths has no path left",
    );
    assert_stack_begins(&daemon, &target, "filesystem device_mapper multipath! scsi! scsi!");
    [first, second].iter().for_each(|path| set_state(path, "running"));
    await_no_findings(&daemon);
    mounts::unmount(&target);
}

#[scenario(GuestOnly, Matrix)]
fn a_mirror_that_has_lost_a_member_is_degraded_and_a_dead_map_has_failed() {
    let sandbox = Sandbox::enter();
    run(&["modprobe", "-a", "raid1", "dm_mirror"]);
    let disks = [32; 5].map(Disk::blank);
    let [array, mirrored, mapped] = ["array", "mirrored", "mapped"].map(|name| sandbox.dir(name));
    let members = [&*disks[0].device, &disks[1].device];
    run(&[
        &[
            "mdadm",
            "--create",
            "/dev/md0",
            "--run",
            "--assume-clean",
            "--level=1",
            "--raid-devices=2",
        ],
        &members[..],
    ]
    .concat());
    let _array = Undo::with("mdadm", &["--stop", "/dev/md0"]);
    format_and_mount("/dev/md0", &array);
    let linear = |disk: &Disk| format!("0 65536 linear {} 0", disk.device);
    let (leg, _leg) = map("leg", &linear(&disks[2]));
    let (mirror, _mirror) = map(
        "mirror",
        &format!("0 65536 mirror core 2 1024 nosync 2 {} 0 {leg} 0", disks[3].device),
    );
    format_and_mount(&mirror, &mirrored);
    let (plain, _plain) = map("plain", &linear(&disks[4]));
    format_and_mount(&plain, &mapped);
    let daemon = Daemon::start(&sandbox, &[]);
    assert_stack_begins(&daemon, &array, "filesystem md loop");

    run(&["mdadm", "/dev/md0", "--fail", members[0]]);
    assert_says(&await_cause(&daemon, "degraded", &array, "md"), "has lost 1 of its 2 members");
    let make_fail = |name: &str| {
        run(&["dmsetup", "reload", name, "--table", "0 65536 error"]);
        run(&["dmsetup", "resume", "--noudevsync", "--nolockfs", name]);
    };
    make_fail("leg");
    fs::write(format!("{mirrored}/file"), "it works").unwrap();
    run(&["sync", "-f", &mirrored]);
    assert_says(
        &await_cause(&daemon, "degraded", &mirrored, "device_mapper"),
        "mirror has lost 1 of its 2 members",
    );
    make_fail("plain");
    assert_says(
        &await_cause(&daemon, "failed", &mapped, "device_mapper"),
        "a table that fails every request",
    );
    [array, mirrored, mapped].iter().for_each(mounts::unmount);
}

#[track_caller]
fn assert_a_lost_transport_stalls(kind: &str, stack: &str, state: &str) {
    let sandbox = Sandbox::enter();
    let target = sandbox.dir("data");
    format_and_mount(&run(&["block-device", "make", kind]), &target);
    let daemon = Daemon::start(&sandbox, &[]);
    assert_stack_begins(&daemon, &target, stack);
    run(&["block-device", "break", kind]);
    let outage = Undo::with("block-device", &["heal", kind]);
    let finding = await_cause(&daemon, "stalled", &target, kind);
    assert_says(&finding, "127.0.0.1");
    assert!(state.split('|').any(|state| finding["cause"]["state"] == state), "{finding}");
    drop(outage);
    await_no_findings(&daemon);
    mounts::unmount(&target);
}

#[scenario(GuestOnly, Matrix)]
fn an_iscsi_session_that_has_failed_stalls_its_volume() {
    assert_a_lost_transport_stalls("iscsi", "filesystem scsi iscsi", "FAILED");
}

#[scenario(GuestOnly, Matrix)]
fn an_nvme_controller_that_is_reconnecting_stalls_its_volume() {
    assert_a_lost_transport_stalls("nvme", "filesystem nvme nvme", "connecting|resetting");
}
