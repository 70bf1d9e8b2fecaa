//! The symptoms on real NFS, SMB and Ceph servers. No code of ours knows of Ceph.

use std::{fs, process::Command, time::Duration};

use mountscope_tests::{Daemon, Sandbox, eventually, mounts, nfs::NfsServer, run, wait_until};
use rustix::mount::{MountFlags, mount};
use serde_json::json;

use super::{await_blocked, await_finding, holds_for, shell, volume};
use crate::diagnosis::support::{Running, Undo, all_alerts, list, nanoseconds};

/// Writes a block at a time, each straight to the server.
fn writer(target: &str) -> Running {
    let words =
        ["if=/dev/zero", &format!("of={target}/busy"), "bs=4096", "count=100000", "oflag=direct"];
    Running::start(Command::new("dd").args(words))
}

/// The mount must show its operations while it works. Then `hang` stops its server, and each of several calls must be
/// named in a finding of this kind.
#[track_caller]
fn assert_is_measured_and_its_waiters_are_named<Outage>(
    sandbox: &Sandbox,
    target: &str,
    kind: &str,
    hang: impl FnOnce() -> Outage,
) {
    let daemon = Daemon::start(sandbox, &[]);
    let mut waiters = vec![writer(target)];
    let row = eventually("operations", || {
        Some(volume(sandbox, target)).filter(|row| row["ops_per_second"].as_f64() > Some(1.0))
    });
    assert!(
        row["health"] == "ok"
            && row["latency_ns"].as_u64() > Some(0)
            && row["waiting"].as_f64() > Some(0.0),
        "{row}"
    );

    let outage = hang();
    waiters.extend(
        ["cat absent", "mkdir new"]
            .map(|script| shell(&format!("exec {}", script.replace(' ', &format!(" {target}/"))))),
    );
    for task in await_blocked(sandbox, &["--longer=4s"], waiters.len()) {
        assert_eq!(task["target"], target, "{task}");
    }
    let finding = eventually("a finding with the waiters", || {
        Some(await_finding(&daemon, kind, target))
            .filter(|finding| list(&finding["blocked"]).len() == waiters.len())
    });
    let all = daemon.get("/v1/findings");
    let messages = Vec::from_iter(list(&all["findings"]).iter().map(|finding| &finding["message"]));
    assert_eq!(messages, [&finding["message"]]);
    drop(outage);
    wait_until("the finding to end", || daemon.get("/v1/findings")["findings"] == json!([]));
}

#[scenario(GuestOnly, Needs(Symptoms), Matrix)]
fn nfs_is_measured_and_its_waiters_are_named_although_they_keep_trying_again() {
    let sandbox = Sandbox::enter();
    let target = sandbox.path("share");
    let server = NfsServer::start();
    server.mount(&target, "vers=4.2");
    assert_is_measured_and_its_waiters_are_named(&sandbox, &target, "unresponsive", || {
        server.refuse_connections()
    });
    mounts::unmount(&target);
}

#[scenario(GuestOnly, Needs(Symptoms), Matrix)]
fn a_slow_nfs_server_is_slow_by_its_own_counters() {
    let sandbox = Sandbox::enter();
    let target = sandbox.path("share");
    let server = NfsServer::start();
    server.mount(&target, "vers=4.2");
    let mut daemon = Daemon::start(&sandbox, &["--slow-after=5s"]);
    let writer = writer(&target);
    wait_until("the first write", || {
        fs::metadata(server.directory().join("busy")).is_ok_and(|file| file.len() > 0)
    });
    let delay = server.delay_replies(Duration::from_millis(1500));
    let latency = nanoseconds(&await_finding(&daemon, "slow", &target)["latency_ns"]);
    assert!(latency > Duration::from_secs(1), "{latency:?}");
    holds_for(Duration::from_secs(5), || assert_eq!(volume(&sandbox, &target)["health"], "slow"));
    assert_eq!(
        Vec::from_iter(all_alerts(&mut daemon).iter().map(|alert| &alert["kind"])),
        ["slow"]
    );
    drop(delay);
    drop(writer);
    mounts::unmount(&target);
}

#[scenario(GuestOnly, Needs(SmbServer), Matrix)]
fn smb_is_measured_and_its_waiters_are_named() {
    let sandbox = Sandbox::enter();
    let target = sandbox.dir("share");
    run(&["smb-server", "start"]);
    run(&["sh", "-c", "chmod 777 /run/smb-server/share"]);
    let _empty = Undo::with("sh", &["-c", "rm -rf /run/smb-server/share/*"]);
    let options = c"ip=127.0.0.1,username=tester,password=CANARY,vers=3.0,cache=none,actimeo=0";
    mount("//127.0.0.1/share", &target, "cifs", MountFlags::empty(), options).unwrap();
    assert_is_measured_and_its_waiters_are_named(&sandbox, &target, "unresponsive", || {
        run(&["smb-server", "drop"]);
        Undo::with("smb-server", &["heal"])
    });
    mounts::unmount(&target);
}

/// A monitor goes on answering `statfs`, so only the processes show that anything is wrong.
#[scenario(GuestOnly, Needs(Symptoms), Needs(Ceph), Matrix)]
fn ceph_is_measured_and_is_blocked_while_its_metadata_server_and_its_osd_are_stopped() {
    let sandbox = Sandbox::enter();
    let target = sandbox.dir("cephfs");
    run(&["ceph-server", "start"]);
    mount("127.0.0.1:6789:/", &target, "ceph", MountFlags::empty(), c"name=admin").unwrap();
    assert_is_measured_and_its_waiters_are_named(&sandbox, &target, "blocked", || {
        run(&["ceph-server", "pause"]);
        Undo::with("ceph-server", &["resume"])
    });
    mounts::unmount(&target);
    run(&["ceph-server", "stop"]);
}
