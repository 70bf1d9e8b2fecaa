//! Real NFS, SMB and Ceph servers that refuse this node, have lost its directory, or cannot be reached.

use std::{fs, os::fd::AsRawFd, process::Command};

use mountscope_tests::{Daemon, Sandbox, eventually, faults, mounts, processes, run, wait_until};
use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};

use super::{assert_stack_begins, await_cause, await_no_findings};
use crate::diagnosis::{
    support::{Running, Undo, assert_says, why_route},
    symptoms::await_finding,
};

/// Asks, since an idle mount would otherwise wait for the sweep.
#[track_caller]
fn await_health(daemon: &Daemon, target: &str, health: &str) {
    eventually(health, || {
        let why = daemon.get(&why_route(target));
        println!("{} {}", why["health"], why["health_detail"]);
        (why["health"] == health).then_some(())
    });
}

#[scenario(GuestOnly, Needs(Symptoms), Matrix)]
fn an_export_that_no_longer_admits_the_node_is_denied() {
    let sandbox = Sandbox::enter();
    run(&["nfs-server", "start"]);
    let targets = ["vers=3", "vers=4.2"].map(|version| {
        let target = sandbox.dir(version);
        run(&["nfs-server", "mount", "127.0.0.2", &target, version]);
        target
    });
    let daemon = Daemon::start(&sandbox, &[]);
    assert_stack_begins(&daemon, &targets[0], "filesystem nfs_server");
    run(&["nfs-server", "revoke"]);
    let revoked = Undo::with("nfs-server", &["admit"]);
    for target in &targets {
        await_health(&daemon, target, "denied");
        assert_eq!(await_cause_of(&daemon, "denied", target), "nfs_server 127.0.0.2");
    }
    drop(revoked);
    await_no_findings(&daemon);
    targets.iter().for_each(mounts::unmount);
}

/// The kind and the name of the cause, for a finding whose own words name its server.
#[track_caller]
fn await_cause_of(daemon: &Daemon, kind: &str, target: &str) -> String {
    let cause = &await_finding(daemon, kind, target)["cause"];
    format!("{} {}", cause["kind"].as_str().unwrap(), cause["name"].as_str().unwrap())
}

#[scenario(GuestOnly, Needs(Symptoms), Matrix)]
fn a_mount_from_the_network_namespace_of_a_driver_that_has_gone_says_so() {
    let sandbox = Sandbox::enter();
    run(&["nfs-server", "start"]);
    let target = sandbox.dir("share");
    let driver = Running::start(Command::new("unshare").args(["--net", "sleep", "600"]));
    let own = fs::read_link("/proc/self/ns/net").unwrap();
    let namespace = format!("/proc/{}/ns/net", driver.pid());
    wait_until("its namespace", || fs::read_link(&namespace).is_ok_and(|theirs| theirs != own));
    let in_pod =
        |script: &str| run(&["nsenter", &format!("--net={namespace}"), "sh", "-ec", script]);
    // The pod's only way out is a relay, which goes with it as its veth would.
    in_pod("busybox ip link set lo up");
    let handle = fs::File::open(&namespace).unwrap();
    let start_relay = || {
        let network = format!("--net=/proc/{}/fd/{}", std::process::id(), handle.as_raw_fd());
        let onwards = "EXEC:'nsenter --net=/proc/1/ns/net socat - TCP\\:127.0.0.1\\:2049'";
        let words = [&network, "socat", "TCP-LISTEN:2049,reuseaddr", onwards];
        Running::start(Command::new("nsenter").args(words))
    };
    let relay = start_relay();
    wait_until("the relay", || in_pod("cat /proc/net/tcp").contains(":0801 "));
    in_pod(&format!(
        "mount -i -t nfs -o vers=4.0,addr=127.0.0.1,clientaddr=127.0.0.1,soft,timeo=100,retrans=2 127.0.0.1:/ {target}"
    ));
    let daemon = Daemon::start(&sandbox, &[]);
    assert_stack_begins(&daemon, &target, "filesystem nfs_server");

    for child in processes::children(relay.pid()) {
        run(&["kill", "-KILL", &child.to_string()]);
    }
    drop([relay, driver]);
    let user = Running::statfs(&target);
    let finding = eventually("the namespace to be named", || {
        Some(await_cause(&daemon, "unresponsive", &target, "nfs_server"))
            .filter(|finding| finding["message"].as_str().unwrap().contains("no process left"))
    });
    assert!(!finding["remedy"].as_str().unwrap().contains("check the server"), "{finding}");

    // A client that stayed cut off would be a finding in every later scenario.
    let _relay = start_relay();
    wait_until("the server to answer", || rustix::fs::statfs(&*target).is_ok());
    drop((user, daemon));
    mounts::unmount(&target);
}

#[scenario(GuestOnly, Needs(SmbServer), Matrix)]
fn an_smb_directory_that_has_gone_is_stale() {
    let sandbox = Sandbox::enter();
    let target = sandbox.dir("share");
    run(&["smb-server", "start"]);
    let directory = "/run/smb-server/share/volume";
    run(&["mkdir", "-m", "777", directory]);
    let options = c"ip=127.0.0.1,username=tester,password=CANARY,vers=3.0";
    mount("//127.0.0.1/share/volume", &target, "cifs", MountFlags::empty(), options).unwrap();
    let daemon = Daemon::start(&sandbox, &[]);
    assert_stack_begins(&daemon, &target, "filesystem smb_server");
    fs::remove_dir(directory).unwrap();
    await_health(&daemon, &target, "stale");
    assert_eq!(await_cause_of(&daemon, "stale", &target), "smb_server 127.0.0.1");
    unmount(&*target, UnmountFlags::DETACH).unwrap();
}

#[scenario(GuestOnly, Needs(Symptoms), Needs(Ceph), Matrix)]
fn ceph_is_the_cause_when_its_daemons_stop_and_when_it_evicts_its_client() {
    let sandbox = Sandbox::enter();
    let [files, image] = ["cephfs", "rbd"].map(|name| sandbox.dir(name));
    run(&["ceph-server", "start"]);
    mount("127.0.0.1:6789:/", &files, "ceph", MountFlags::empty(), c"name=admin").unwrap();
    let device = run(&["ceph-server", "image"]);
    run(&["mkfs.ext4", "-q", "-E", "nodiscard", &device]);
    run(&["mount", &device, &image]);
    let daemon = Daemon::start(&sandbox, &["--blocked-after=4s"]);
    assert_stack_begins(&daemon, &files, "filesystem ceph");
    assert_stack_begins(&daemon, &image, "filesystem rbd ceph");

    let mut users = Vec::new();
    run(&["ceph-server", "pause"]);
    let outage = Undo::with("ceph-server", &["resume"]);
    users.extend([&files, &image].map(|target| Running::start(&mut faults::writer(target))));
    assert_says(
        &await_cause(&daemon, "blocked", &files, "ceph"),
        "a request to its metadata server",
    );
    assert_says(&await_cause(&daemon, "stalled", &image, "ceph"), "a request to osd.0");
    drop(outage);
    assert!(users.iter_mut().all(Running::succeeds));
    await_no_findings(&daemon);
    mounts::unmount(&image);
    fs::write("/sys/bus/rbd/remove_single_major", "0").unwrap();

    run(&["ceph-server", "evict"]);
    wait_until("the client to be refused", || fs::write(format!("{files}/late"), "data").is_err());
    assert_says(&await_cause(&daemon, "denied", &files, "ceph"), "blocklist");
    unmount(&*files, UnmountFlags::FORCE).unwrap();
    run(&["ceph-server", "stop"]);
}
