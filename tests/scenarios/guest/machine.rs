//! What other scenarios expect of a guest.

use std::fs::{self, File};

use mountscope_tests::{Sandbox, mounts};

#[scenario(GuestOnly, Matrix)]
fn its_only_network_device_is_the_loopback() {
    let devices = fs::read_dir("/sys/class/net").unwrap().map(|entry| entry.unwrap().file_name());
    assert_eq!(devices.collect::<Vec<_>>(), ["lo"]);
}

#[scenario(GuestOnly, Matrix)]
fn fuse_and_loop_devices_need_no_modprobe() {
    for device in ["fuse", "loop-control"] {
        File::open(format!("/dev/{device}")).unwrap();
        assert!(fs::exists(format!("/sys/class/misc/{device}")).unwrap(), "{device}");
    }
}

#[scenario(GuestOnly, Matrix)]
fn it_has_the_usual_virtual_filesystems() {
    let _sandbox = Sandbox::enter();
    for (target, kind) in
        [("/dev/pts", "devpts"), ("/dev/shm", "tmpfs"), ("/sys/fs/cgroup", "cgroup2")]
    {
        assert!(mounts::lines_at(target).concat().contains(&format!(" - {kind} ")), "{target}");
    }
}
