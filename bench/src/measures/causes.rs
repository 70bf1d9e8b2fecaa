//! What it costs to follow devices and to time the set-up of a volume, and how much of a start that explains.

use std::{
    fs,
    os::unix::fs::{PermissionsExt, lchown},
    process::Command,
    time::{Duration, Instant},
};

use mountscope_tests::{
    Api, Sandbox, bundle::Bundle, container::Container, disk::Disk, eventually, host, mounts, run,
};
use serde_json::Value;

use crate::{
    observer::Observer,
    report::{Samples, at_most, figure, heading},
};

const POD: &str = "0f3a1b2c-1111-2222-3333-444455556666";
const FILES_IN_DIRECTORY: usize = 500;

fn volume_of_pod(sandbox: &Sandbox) -> String {
    sandbox.dir(&format!("kubelet/pods/{POD}/volumes/kubernetes.io~csi/pvc-1234/mount"))
}

/// Mounts a new ext4 with this many empty files.
fn with_files(count: usize, target: &str) -> Disk {
    let disk = Disk::made_by(
        &["mkfs.ext4", "-q", "-E", "lazy_itable_init=0", "-N", &(2 * count).to_string()],
        1024,
    );
    disk.mount(target);
    for number in 0..count {
        let directory = format!("{target}/{}", number / FILES_IN_DIRECTORY);
        fs::create_dir_all(&directory).unwrap();
        fs::write(format!("{directory}/{number}"), "").unwrap();
    }
    run(&["sync", "-f", target]);
    disk
}

/// Makes the calls that kubelet does for `fsGroup`.
fn give_to_group(path: &std::path::Path, group: u32) {
    let status = fs::symlink_metadata(path).unwrap();
    for entry in status.is_dir().then(|| fs::read_dir(path).unwrap()).into_iter().flatten() {
        give_to_group(&entry.unwrap().path(), group);
    }
    lchown(path, None, Some(group)).unwrap();
    fs::set_permissions(path, fs::Permissions::from_mode(status.permissions().mode() | 0o660))
        .unwrap();
}

pub fn walks(sandbox: &Sandbox, rounds: usize) {
    let count = if host::is_guest() { 2000 } else { 50_000 };
    heading(&format!("A walk of {count} cached files on ext4, by the clock, the fastest of five"));
    let volume = volume_of_pod(sandbox);
    let _disk = with_files(count, &volume);
    let fastest = |walk: &dyn Fn(u32)| {
        let time = |group| {
            let began = Instant::now();
            walk(group);
            began.elapsed().as_secs_f64() * 1e6 / count as f64
        };
        (2000..2005).map(time).fold(f64::INFINITY, f64::min)
    };
    let as_kubelet = |group| give_to_group(volume.as_ref(), group);
    let by_chown = |group: u32| drop(run(&["chown", "-R", &format!(":{group}"), &volume]));
    for (name, walk) in [("as kubelet walks", &as_kubelet as &dyn Fn(u32)), ("chown -R", &by_chown)]
    {
        let [mut alone, mut untimed, mut timed] = <[Samples; 3]>::default();
        for _ in 0..rounds {
            alone.push(fastest(walk));
            for (samples, arguments) in
                [(&mut untimed, &["--without", "steps"][..]), (&mut timed, &[])]
            {
                let _daemon = Observer::mountscope(sandbox, arguments);
                samples.push(fastest(walk));
            }
        }
        let alone = alone.show(&format!("{name}, for a file"), "µs");
        let untimed = untimed.show("under a daemon with --without steps", "µs");
        let timed = timed.show("under a daemon", "µs");
        at_most("ratio of timing it", timed / untimed, 1.1);
        figure("ratio to no daemon", timed / alone, "");
    }
    mounts::unmount(&volume);
}

pub fn starts(sandbox: &Sandbox, rounds: usize) {
    heading(
        "From blkid on a volume of 200,000 files, through fsck, mounts and a walk, to runc's container",
    );
    let volume = volume_of_pod(sandbox);
    let staging = sandbox.dir(&format!(
        "kubelet/plugins/kubernetes.io/csi/disk.example/{}/globalmount",
        "ab".repeat(32)
    ));
    let disk = with_files(200_000, &staging);
    let [mut whole, mut unexplained] = <[Samples; 2]>::default();
    for group in (2000..).take(rounds) {
        mounts::unmount(&staging);
        let _daemon = Observer::mountscope(sandbox, &[]);
        let mut bundle = Bundle::new(sandbox, &[(&volume, "/data")], &["/bin/sleep", "600"]);
        bundle.config["linux"]["cgroupsPath"] =
            format!("/{}-pod{}.slice", bundle.name, POD.replace('-', "_")).into();
        let began = Instant::now();
        run(&["blkid", "-p", &disk.device]);
        assert!(
            Command::new("fsck").args(["-fp", &disk.device]).output().unwrap().status.success()
        );
        run(&["mount", &disk.device, &staging]);
        run(&["mount", "--bind", &staging, &volume]);
        give_to_group(volume.as_ref(), group);
        let container = Container::of_bundle(bundle, &[]);
        let took = began.elapsed().as_secs_f64();
        let timeline: Vec<Value> = eventually("the container in the timeline", || {
            let why =
                Api::connect(&sandbox.socket()).get(&format!("/v1/why?pod={POD}")).expect(200);
            why["timeline"]
                .as_array()
                .filter(|steps| steps.last().is_some_and(|step| step["kind"] == "container"))
                .cloned()
        });
        let explained: f64 =
            timeline.iter().map(|step| step["duration_ns"].as_f64().unwrap() / 1e9).sum();
        whole.push(took);
        unexplained.push((100.0 * (1.0 - explained / took)).abs());
        drop(container);
        mounts::unmount(&volume);
    }
    whole.show("the start", "s");
    at_most("%", unexplained.show("not explained by its steps", "%"), 10.0);
    mounts::unmount(&staging);
}

/// Half of the disks are linear, as LVM's are, and the others are thin volumes of one pool.
pub fn idle_disks(sandbox: &Sandbox, _: usize) {
    heading("An idle daemon, beside 100 disks on the device mapper");
    if !host::is_guest() {
        return println!("  skipped: this needs a guest's device mapper, so pass --kernel");
    }
    const SECTORS: usize = 4096;
    run(&["modprobe", "dm_thin_pool"]);
    let [linear, metadata, data] = [128, 16, 256].map(Disk::blank);
    let create = |name: &str, table: &str| {
        run(&["dmsetup", "create", "--noudevsync", name, "--table", table]);
        run(&["dmsetup", "mknodes", name]);
        format!("/dev/mapper/{name}")
    };
    let pool =
        create("pool", &format!("0 524288 thin-pool {} {} 128 0", metadata.device, data.device));
    let targets = Vec::from_iter((0..100).map(|number| sandbox.dir(&format!("disks/{number}"))));
    for (number, target) in targets.iter().enumerate() {
        let table = if number < 50 {
            format!("0 {SECTORS} linear {} {}", linear.device, number * SECTORS)
        } else {
            run(&["dmsetup", "message", "pool", "0", &format!("create_thin {number}")]);
            format!("0 {SECTORS} thin {pool} {number}")
        };
        let device = create(&format!("disk{number}"), &table);
        run(&["mkfs.ext4", "-q", "-O", "^has_journal", "-E", "lazy_itable_init=0", &device]);
        run(&["mount", "-t", "ext4", &device, target]);
    }
    let daemon = Observer::mountscope(sandbox, &[]);
    at_most("% of a core, over a minute", daemon.idle_percentage(Duration::from_secs(60)), 0.3);
    targets.iter().for_each(mounts::unmount);
}
