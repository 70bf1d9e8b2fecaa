//! When a filesystem is `full`, although `statfs` says otherwise, and when it is not.

use std::{
    fs::{self, File},
    io::Write,
};

use mountscope_tests::{Daemon, Sandbox, disk::Disk, fuse::Fuse, mounts, run};
use rustix::fs::{FallocateFlags, fallocate, statvfs};

use super::support::assert_health;

const MIB: u64 = 1 << 20;

fn mount_new(mkfs: &[&str], megabytes: u64, target: &str) -> Disk {
    let disk = Disk::made_by(mkfs, megabytes);
    run(&["mount", &disk.device, target]);
    disk
}

/// Allocates all but this many bytes of a filesystem.
fn leave(bytes: u64, target: &str) {
    let space = statvfs(target).unwrap();
    let file = File::create(format!("{target}/ballast")).unwrap();
    fallocate(&file, FallocateFlags::empty(), 0, space.f_bavail * space.f_frsize - bytes).unwrap();
    file.sync_all().unwrap();
}

fn fill_with_one_file(target: &str, bytes_per_write: usize) {
    let mut file = File::create(format!("{target}/large")).unwrap();
    let chunk = vec![1; bytes_per_write];
    while file.write_all(&chunk).is_ok() {}
    file.sync_all().unwrap();
}

fn fill_with_files(target: &str, bytes_per_file: usize) {
    let contents = vec![1; bytes_per_file];
    let is_refused = |index: &u32| fs::write(format!("{target}/{index}"), &contents).is_err();
    (0..u32::MAX).find(is_refused).unwrap();
    rustix::fs::syncfs(File::open(target).unwrap()).unwrap();
}

#[test]
fn a_disk_that_refuses_writes_is_full_and_one_with_a_few_megabytes_is_not() {
    let sandbox = Sandbox::enter();
    let daemon = Daemon::start(&sandbox, &[]);
    let target = sandbox.dir("disk");
    let ways_to_fill: [fn(&str); 3] = [
        |target| fill_with_one_file(target, 4096),
        |target| fill_with_one_file(target, MIB as usize),
        |target| fill_with_files(target, 5000),
    ];
    for (mkfs, megabytes) in [
        (&["mkfs.xfs", "-q"][..], 320),
        (&["mkfs.xfs", "-q"], 4096),
        (&["mkfs.ext4", "-q", "-m0"], 64),
        (&["mkfs.btrfs", "-q"], 320),
    ] {
        for (way, fill) in ways_to_fill.iter().enumerate() {
            println!("{mkfs:?} of {megabytes} MiB, filled in way {way}");
            let _disk = mount_new(mkfs, megabytes, &target);
            leave(4 * MIB, &target);
            assert_health(&daemon, &target, "ok");
            fill(&target);
            assert_health(&daemon, &target, "full");
            mounts::unmount(&target);
        }
    }
}

#[test]
fn an_xfs_without_inodes_is_full() {
    let sandbox = Sandbox::enter();
    let daemon = Daemon::start(&sandbox, &[]);
    let target = sandbox.dir("disk");
    let _disk = mount_new(&["mkfs.xfs", "-q", "-i", "maxpct=1"], 320, &target);
    fill_with_files(&target, 0);
    assert_health(&daemon, &target, "full");
}

#[test]
fn a_tiny_filesystem_with_room_is_not_full() {
    let sandbox = Sandbox::enter();
    let daemon = Daemon::start(&sandbox, &[]);
    let [memory, disk] = ["memory", "disk"].map(|name| sandbox.dir(name));
    mounts::tmpfs_with(&memory, "size=64k");
    let _disk = mount_new(&["mkfs.ext4", "-q"], 1, &disk);
    assert_health(&daemon, &memory, "ok");
    assert_health(&daemon, &disk, "ok");
}

#[test]
fn a_fuse_server_is_full_only_by_counts_that_can_be_true() {
    const BILLION: u64 = 1_000_000_000;
    let sandbox = Sandbox::enter();
    let daemon = Daemon::start(&sandbox, &[]);
    let target = sandbox.path("fuse");
    let server = Fuse::mount(&target);
    for (counts, health) in [
        // rclone 1.60 reports these inodes, whatever it serves.
        ([BILLION, BILLION / 2, BILLION / 2, BILLION, 0], "ok"),
        ([1000, 500, 500, 1, 0], "ok"),
        ([1000, 1000, 0, 0, 0], "ok"),
        ([BILLION, 0, 0, BILLION, 0], "full"),
        // A full XFS shows through a server such as bindfs.
        ([60_000, 5, 5, 1000, 100], "full"),
    ] {
        println!("{counts:?}");
        server.report_space(counts);
        assert_health(&daemon, &target, health);
    }
}
