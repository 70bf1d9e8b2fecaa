//! `slow`, `volumes`, and the rule that a server which completes requests is never unresponsive.

use std::{fs, process::Command, time::Duration};

use mountscope_tests::{
    Daemon, Sandbox,
    container::alone,
    disk::Disk,
    eventually, faults,
    fuse::{Fuse, LOG},
    mounts, run,
    sshfs::Sshfs,
    wait_until,
};
use serde_json::{Value, json};

use super::{answer, await_finding, holds_for, of_pod, shell, volume};
use crate::diagnosis::support::{
    Running, all_alerts, cleared, doctor, list, name_the_pod, nanoseconds, raised, why_alone,
};

/// Reads a large file slowly enough for ever, a block at a time and past the cache.
fn reader(path: &str) -> Running {
    Running::start(Command::new("dd").args([
        &format!("if={path}"),
        "of=/dev/null",
        "bs=512",
        "iflag=direct",
    ]))
}

fn sparse_file(path: &str, gibibytes: u64) {
    fs::File::create(path).unwrap().set_len(gibibytes << 30).unwrap();
}

#[track_caller]
fn assert_about(latency: &Value, milliseconds: u64) {
    let latency = nanoseconds(latency).as_millis() as u64;
    assert!(
        (milliseconds * 3 / 4..milliseconds * 4).contains(&latency),
        "{latency} ms is not about {milliseconds} ms"
    );
}

#[test]
fn an_sshfs_that_has_become_slow_is_one_finding_with_its_latency_and_its_pod() {
    let sandbox = Sandbox::enter();
    let target = of_pod(&sandbox, "share");
    sparse_file(&format!("{}/file", sandbox.dir("source")), 1000);
    let sshfs = Sshfs::mount(&sandbox.path("source"), &target);
    let mut daemon =
        Daemon::start(&sandbox, &["--slow-after=4s", "--pod-logs", &name_the_pod(&sandbox)]);
    sshfs.delay(2);
    let _reader = reader(&format!("{target}/file"));
    wait_until("quick requests", || {
        volume(&sandbox, &target)["ops_per_second"].as_f64() > Some(10.0)
    });
    sshfs.delay(350);
    let alert = raised(&mut daemon, "slow", |alert| alert["targets"] == json!([target]));
    assert_eq!([&alert["level"], &alert["pod"]["name"]], ["warn", "db-0"]);
    assert_about(&alert["alert"]["latency_ns"], 350);
    let row = volume(&sandbox, &target);
    assert_eq!(row["health"], "slow");
    assert_about(&row["latency_ns"], 350);
    assert_eq!(why_alone(&sandbox, &[&target])["health"], "slow");
    sshfs.delay(2);
    cleared(&mut daemon, &alert);
    assert_eq!(all_alerts(&mut daemon).len(), 1);
}

#[scenario(Needs(Symptoms), Matrix)]
fn a_server_that_takes_longer_than_stuck_after_is_slow_and_is_spared_our_checks() {
    let sandbox = Sandbox::enter();
    let target = sandbox.path("bucket");
    let _writer;
    let server = Fuse::mount(&target);
    let mut daemon = Daemon::start(&sandbox, &["--slow-after=6s", "--stuck-after=1s"]);
    server.take_for_each_request(Duration::from_millis(20));
    _writer = Running::start(Command::new("dd").args([
        "if=/dev/zero",
        &format!("of={target}/{LOG}"),
        "bs=1",
        "conv=notrunc",
    ]));
    // Where FUSE has no tracepoints, it takes three scans to see a steady load, and they can be 4 s apart.
    let warm_up = Duration::from_secs(if mountscope_tests::host::is_guest() { 18 } else { 8 });
    holds_for(warm_up, || assert_eq!(daemon.status()["alerts"], json!([])));
    server.take_for_each_request(Duration::from_millis(1800));
    assert_about(&await_finding(&daemon, "slow", &target)["latency_ns"], 1800);
    let checks = server.statfs_requests();
    holds_for(Duration::from_secs(6), || {
        assert_eq!(why_alone(&sandbox, &[&target])["health"], "slow")
    });
    assert_eq!(server.statfs_requests(), checks);
    assert_eq!(
        Vec::from_iter(all_alerts(&mut daemon).iter().map(|alert| &alert["kind"])),
        ["slow"]
    );
}

#[test]
fn without_a_daemon_a_slow_server_is_not_called_silent_either() {
    alone(|| {
        let sandbox = Sandbox::enter();
        let target = sandbox.path("bucket");
        let _writer;
        let server = Fuse::mount(&target);
        _writer = Running::start(Command::new("dd").args([
            "if=/dev/zero",
            &format!("of={target}/{LOG}"),
            "bs=1",
            "conv=notrunc",
        ]));
        wait_until("the first write", || !server.logged().is_empty());
        for (milliseconds, may_stay_undecided) in [(1200, false), (4000, true)] {
            server.take_for_each_request(Duration::from_millis(milliseconds));
            let written = server.logged().len();
            wait_until("a slow write", || server.logged().len() > written + 1);
            // On a busy machine one run may see too few requests to decide, and must then say so.
            wait_until("the finding", || {
                let (code, report) = doctor(&sandbox, &[]);
                let kinds = Vec::from_iter(
                    list(&report["findings"]).iter().map(|finding| &finding["kind"]),
                );
                assert!(kinds == ["slow"] || kinds.is_empty() && code == 33, "{report}");
                !kinds.is_empty() || may_stay_undecided
            });
        }
    });
}

#[test]
fn a_disk_that_has_become_slow_is_found_by_its_counters() {
    let sandbox = Sandbox::enter();
    let [share, target] = ["share", "disk"].map(|name| sandbox.dir(name));
    run(&[
        "mkfs.ext4",
        "-q",
        "-E",
        "lazy_itable_init=0,lazy_journal_init=0",
        &format!("{}/image", sandbox.dir("source")),
        "32M",
    ]);
    let sshfs = Sshfs::mount(&sandbox.path("source"), &share);
    run(&["mount", "-o", "loop,noatime", &format!("{share}/image"), &target]);
    fs::write(format!("{target}/file"), vec![1; 8 << 20]).unwrap();
    run(&["sync", "-f", &target]);
    let daemon = Daemon::start(&sandbox, &["--slow-after=4s"]);
    sshfs.delay(1200);
    let reader = reader(&format!("{target}/file"));
    let finding = await_finding(&daemon, "slow", &target);
    assert_about(&finding["latency_ns"], 1200);
    assert!(finding["since"].is_string());
    sshfs.delay(0);
    drop(reader);
    mounts::unmount(&target);
}

#[test]
fn volumes_gives_what_df_and_the_disks_counters_give() {
    let sandbox = Sandbox::enter();
    name_the_pod(&sandbox);
    let [first, second] = ["first", "second"].map(|name| of_pod(&sandbox, name));
    let staging = sandbox.path("staging");
    let _disks: Vec<Disk> = ["ext4", "xfs", "btrfs"]
        .iter()
        .map(|fstype| faults::mounted(fstype, &sandbox.path(fstype), "defaults"))
        .collect();
    let _shared = faults::mounted("ext4", &staging, "defaults");
    for (name, target) in [("a", &first), ("b", &second)] {
        mounts::bind(sandbox.dir(&format!("staging/{name}")), target);
    }
    let token = first.replace("csi/first/mount", "projected/token");
    mounts::tmpfs(&token);
    for fstype in ["ext4", "xfs", "btrfs"] {
        let target = sandbox.path(fstype);
        fs::write(format!("{target}/file"), vec![1; 3 << 20]).unwrap();
        run(&["sync", "-f", &target]);
        let row = volume(&sandbox, &target);
        let kernel = rustix::fs::statfs(&*target).unwrap();
        let [total, free] =
            [kernel.f_blocks, kernel.f_bfree].map(|blocks| blocks * kernel.f_bsize as u64);
        assert_eq!(
            [&row["total_bytes"], &row["shared"], &row["health"]],
            [&json!(total), &json!(false), &json!("ok")],
            "{fstype}"
        );
        assert!(
            row["used_bytes"].as_u64().unwrap().abs_diff(total - free) < total / 100,
            "{fstype}: {row}"
        );
    }
    fs::write(format!("{first}/file"), vec![1; 1 << 20]).unwrap();
    let _reader =
        shell(&format!("while :; do dd if={first}/file of=/dev/null bs=4096 iflag=direct; done"));
    let row = eventually("the reads", || {
        let row = volume(&sandbox, &first);
        let size = row["bytes_per_second"].as_f64()? / row["ops_per_second"].as_f64()?;
        (4000.0..4200.0).contains(&size).then_some(row)
    });
    assert_eq!(
        [&row["shared"], &row["pods"][0]["name"], &row["sampled"]],
        [&json!(true), &json!("db-0"), &json!(false)]
    );
    for (flags, has_token) in [(&[][..], false), (&["--all"], true)] {
        let rows = answer(&sandbox, &[&["volumes", "--for=10ms", "--pod=db-0"], flags].concat())["volumes"].clone();
        assert_eq!(
            (list(&rows).len(), rows.to_string().contains(&token)),
            (1 + usize::from(has_token), has_token),
            "{rows}"
        );
    }
}

#[test]
fn nobody_is_told_that_all_is_well_while_a_slow_volume_is_not_yet_a_finding() {
    let sandbox = Sandbox::enter();
    let target = sandbox.path("bucket");
    let _writer;
    let server = Fuse::mount(&target);
    let daemon = Daemon::start(&sandbox, &[]);
    server.take_for_each_request(Duration::from_millis(1200));
    let output = format!("of={target}/{LOG}");
    _writer =
        Running::start(Command::new("dd").args(["if=/dev/zero", &output, "bs=1", "conv=notrunc"]));
    wait_until("the latency to be told", || {
        daemon.get(&format!("/v1/why?path={target}"))["unchecked"]
            .to_string()
            .contains("not yet for --slow-after")
    });
    assert_eq!(daemon.status()["alerts"], json!([]));
}
