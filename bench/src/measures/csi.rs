//! The CSI plugin: what a pod's NFS volume costs beside spawning mount(8) and umount(8).

use std::{fs, process::Command};

use mountscope_tests::{
    Sandbox,
    cluster::pod_uid,
    csi::{Client, Volume},
    host,
};
use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};

use crate::{
    cpu,
    load::Standing,
    observer::Observer,
    report::{Samples, at_most, heading},
};

const CYCLES: usize = 40;

fn flags(sandbox: &Sandbox) -> [String; 2] {
    ["--csi-driver=nfs.csi.k8s.io".to_owned(), format!("--kubelet-root={}", sandbox.dir("kubelet"))]
}

/// kubelet connects anew for each call.
fn connect(sandbox: &Sandbox) -> Client {
    Client::connect(sandbox.path("kubelet/plugins/nfs.csi.k8s.io/csi.sock"))
}

pub fn cost(sandbox: &Sandbox, rounds: usize) {
    if !host::is_guest() {
        return heading("`csi` needs an NFS server: run `cargo xtask bench --kernel 6.12 csi`");
    }
    mountscope_tests::run(&["nfs-server", "start"]);
    let mut standing = Standing::new(sandbox, 0);
    let [few, many] = [100, 10_000].map(|mounts| {
        standing.grow_to(mounts);
        heading(&format!(
            "A publish and its unpublish, with {mounts} mounts: the server's only mount"
        ));
        compare(sandbox, rounds);
        heading(&format!(
            "A publish and its unpublish, with {mounts} mounts: another pod has the volume"
        ));
        let other = sandbox.dir("other");
        mount_by_syscall(&other);
        let ours = compare(sandbox, rounds);
        unmount(other, UnmountFlags::empty()).unwrap();
        ours
    });
    at_most("with 10,000 mounts over with 100", many / few, 1.0);
}

fn mount_by_syscall(target: &str) {
    let options = c"vers=4.2,addr=127.0.0.1,clientaddr=127.0.0.1";
    mount("127.0.0.1:/", target, "nfs", MountFlags::empty(), options).unwrap();
}

/// Gives the plugin's cost.
fn compare(sandbox: &Sandbox, rounds: usize) -> f64 {
    let target = sandbox.dir(&format!("kubelet/pods/{}/volumes/kubernetes.io~csi/nfs", pod_uid(1)))
        + "/mount";
    let volume = Volume::new("127.0.0.1", "/", &target).with_flags(&["vers=4.2"]);
    let spawn = |program: &str, arguments: &[&str]| {
        assert!(Command::new(program).args(arguments).status().unwrap().success());
    };
    let cycle = || {
        connect(sandbox).publish(&volume).ok();
        connect(sandbox).unpublish(&target).ok();
    };
    let [mut ours, mut peers, mut bare] = <[Samples; 3]>::default();
    let daemon = Observer::mountscope(sandbox, &flags(sandbox).each_ref().map(String::as_str));
    // The first one starts the workers.
    cycle();
    for _ in 0..rounds {
        ours.push(daemon.spent_on(|| (0..CYCLES).for_each(|_| cycle())) / CYCLES as f64);
    }
    drop(daemon);

    fs::create_dir(&target).unwrap();
    for _ in 0..rounds {
        let before = cpu::of_reaped();
        for _ in 0..CYCLES / 4 {
            spawn("mount", &["-t", "nfs", "-o", "vers=4.2", "127.0.0.1:/", &target]);
            spawn("umount", &[&target]);
        }
        peers.push((cpu::of_reaped() - before) / (CYCLES / 4) as f64);
        let by_syscalls = |_| {
            mount_by_syscall(&target);
            unmount(&target, UnmountFlags::empty()).unwrap();
        };
        bare.push(cpu::spent_on(|| (0..CYCLES).for_each(by_syscalls)) / CYCLES as f64);
    }
    fs::remove_dir(&target).unwrap();
    let ours = ours.show("the daemon and its workers, tracing and events included", "µs");
    bare.show("the two syscalls alone", "µs");
    at_most("ratio", ours / peers.show("spawning mount and umount", "µs"), 1.0 / 5.0);
    ours
}
