//! The health of local filesystems, with `filesystem_failed` and `filesystem_stalled`.

use std::{
    fs,
    process::Command,
    time::{Duration, Instant},
};

use mountscope_tests::{
    Daemon, Sandbox,
    disk::Disk,
    faults::{self, Frozen, Nested},
    mounts, run, wait_until, while_repeating,
};
use serde_json::{Value, json};

use super::support::{
    Running, STUCK_AFTER, Undo, all_alerts, assert_says, cleared, list, nanoseconds, raised, show,
    why_alone, why_route, with_slack,
};

fn health(daemon: &Daemon, path: &str) -> Value {
    daemon.get(&why_route(path))["health"].clone()
}

/// A fault of one type of filesystem, with the health that follows and words of the kernel's log.
type Case = (&'static str, &'static str, fn(&Disk, &str), &'static str, &'static str);

const EXT4_ERROR: Case = (
    "ext4",
    "errors=remount-ro",
    |disk, target| {
        faults::ext4_error(disk);
        // On some kernels, a write then logs an error of its own, which is not the cause.
        assert!(fs::create_dir(format!("{target}/more")).is_err());
    },
    "read_only",
    "a scenario's error",
);

fn each_failure_is_an_alert(cases: &[Case]) {
    let sandbox = Sandbox::enter();
    // The first mount of a type loads its module. Under emulation, that can count as a stuck call.
    for (fstype, ..) in cases {
        rustix::mount::fsopen(*fstype, rustix::mount::FsOpenFlags::FSOPEN_CLOEXEC).unwrap();
    }
    let mut daemon = Daemon::with_executor(&sandbox);
    for (number, (fstype, options, fault, expected, cause)) in cases.iter().enumerate() {
        let [target, bind, later] =
            ["disk", "bind", "later"].map(|name| sandbox.dir(&format!("{name}-{number}")));
        let disk = faults::mounted(fstype, &target, options);
        mounts::bind(&target, &bind);
        let request = json!({"source": disk.device, "target": target, "fstype": fstype});
        assert_eq!(health(&daemon, &target), "ok", "{fstype}");
        assert_eq!(daemon.post("/v1/mount", &request).expect(200)["changed"], false);

        fault(&disk, &target);
        let failed = Instant::now();
        let alert = raised(&mut daemon, "filesystem_failed", |alert| {
            alert["targets"] == json!([target, bind])
        });
        show(&format!("filesystem_failed on {fstype}"), failed.elapsed());
        assert_eq!(
            (&alert["alert"]["device"], &alert["alert"]["health"]),
            (&json!(disk.device), &json!(expected))
        );
        assert_says(&alert, &disk.device);
        assert_says(&alert, cause);
        assert_eq!(health(&daemon, &bind), *expected, "{fstype}");
        let refusal = daemon.post("/v1/mount", &request).expect(409);
        assert!(refusal["error"]["message"].as_str().unwrap().contains(&disk.device), "{refusal}");

        let new = sandbox.path("new");
        let of_source = json!({"source": target, "target": new, "options": ["bind"]});
        for request in [json!({"source": disk.device, "target": new, "fstype": fstype}), of_source]
        {
            assert_ne!(daemon.post("/v1/mount", &request).status, 200, "{request}");
            assert!(!fs::exists(&new).unwrap(), "{request} has left something behind");
            // This ends the pause that follows a failure on that target.
            daemon.post("/v1/unmount", &json!({"target": new}));
        }

        rustix::mount::mount_move(&bind, &later).unwrap();
        wait_until("the alert's list to follow", || {
            daemon.status()["alerts"][0]["targets"] == json!([target, later])
        });
        [&target, &later].into_iter().for_each(mounts::unmount);
        cleared(&mut daemon, &alert);
    }
    let alerts = all_alerts(&mut daemon);
    assert_eq!(alerts.len(), cases.len(), "{alerts:?}");
}

#[scenario(Needs(Executor), Matrix)]
fn an_ext4_or_an_xfs_that_fails_is_an_alert_and_is_never_mounted_already() {
    each_failure_is_an_alert(&[
        EXT4_ERROR,
        ("ext4", "rw", |_, target| faults::shut_down(target), "failed", "shut down requested"),
        ("xfs", "rw", |_, target| faults::shut_down(target), "failed", "XFS"),
    ]);
}

#[scenario(Needs(Executor), Matrix)]
fn a_btrfs_that_fails_is_an_alert_and_is_never_mounted_already() {
    each_failure_is_an_alert(&[("btrfs", "rw", faults::truncate, "read_only", "BTRFS")]);
}

#[test]
fn a_fault_that_is_older_than_the_daemon_is_found_and_so_is_a_fault_without_one() {
    let sandbox = Sandbox::enter();
    let [target, merged] = ["disk", "merged"].map(|name| sandbox.dir(name));
    let disk = faults::mounted("ext4", &target, "errors=remount-ro");
    let [lower, upper, work] = ["lower", "disk/upper", "disk/work"].map(|name| sandbox.dir(name));
    run(&[
        "mount",
        "-t",
        "overlay",
        "-o",
        &format!("lowerdir={lower},upperdir={upper},workdir={work}"),
        "x",
        &merged,
    ]);
    assert_eq!(why_alone(&sandbox, &[&merged])["health"], "ok");
    faults::ext4_error(&disk);
    for path in [&target, &merged] {
        assert_eq!(why_alone(&sandbox, &[path])["health"], "read_only");
    }
    let mut daemon = Daemon::start(&sandbox, &[]);
    raised(&mut daemon, "filesystem_failed", |alert| alert["targets"] == json!([target, merged]));
}

#[test]
fn full_needs_a_writable_filesystem_and_read_only_needs_an_error() {
    let sandbox = Sandbox::enter();
    let mut daemon = Daemon::with_executor(&sandbox);
    let [ext4, small, few, packed, carrying_on] =
        ["ext4", "small", "few", "packed", "carrying on"].map(|name| sandbox.dir(name));
    let disk = faults::mounted("ext4", &ext4, "rw");
    let other = faults::mounted("ext4", &carrying_on, "errors=continue");
    mounts::tmpfs_with(&small, "size=1m");
    mounts::tmpfs_with(&few, "nr_inodes=2");
    let image = sandbox.path("image");
    run(&["mksquashfs", &few, &image, "-quiet"]);
    run(&["mount", "-o", "loop", &image, &packed]);
    for path in [&ext4, &small, &few, &packed] {
        assert_eq!(health(&daemon, path), "ok", "{path}");
    }
    [&ext4, &small].into_iter().for_each(|path| faults::fill(path));
    fs::write(format!("{few}/last"), "").unwrap();
    for path in [&ext4, &small, &few] {
        assert_eq!(health(&daemon, path), "full", "{path}");
    }
    let request = json!({"source": disk.device, "target": ext4, "fstype": "ext4"});
    assert_eq!(daemon.post("/v1/mount", &request).expect(200)["changed"], false);
    for path in [&ext4, &small] {
        run(&["mount", "-o", "remount,ro", path]);
        assert_eq!(health(&daemon, path), "ok", "{path}");
    }
    faults::ext4_error(&other);
    let answer = daemon.get(&why_route(&carrying_on));
    assert!(
        answer["health"] == "io_errors" && answer["findings"][0]["kind"] == "io_errors",
        "{answer}"
    );
    raised(&mut daemon, "full", |alert| alert["targets"] == json!([few]));
    assert!(all_alerts(&mut daemon).iter().all(|alert| alert["kind"] != "filesystem_failed"));
}

#[test]
fn the_remedy_for_a_freeze_can_be_pasted_and_an_unmounted_frozen_disk_is_explained() {
    let sandbox = Sandbox::enter();
    let target = sandbox.path("it's a\n\x1b\\ $name");
    let disk = faults::mounted("ext4", &target, "rw");
    let _thaw = Frozen::new(&target);
    mounts::unmount(&target);
    let unmounted = why_alone(&sandbox, &[&disk.device]);
    disk.mount(&target);
    assert_eq!((&unmounted["health"], &unmounted["in_use"]), (&json!("stalled"), &json!(true)));
    let remedy = why_alone(&sandbox, &[&target])["remedy"].clone();
    run(&["bash", "-c", remedy.as_str().unwrap().split('`').nth(1).unwrap()]);
    assert_eq!(why_alone(&sandbox, &[&target])["health"], "ok");
}

#[test]
fn without_the_probes_a_disk_is_not_called_ok() {
    let sandbox = Sandbox::enter();
    let daemon = Daemon::start(&sandbox, &["--without", "all"]);
    let target = sandbox.path("disk");
    let _disk = faults::mounted("ext4", &target, "rw");
    let _frozen = Frozen::new(&target);
    let answer = daemon.get(&why_route(&target));
    assert_eq!(
        (&answer["health"], &answer["complete"]),
        (&json!("unknown"), &json!(false)),
        "{answer}"
    );
    assert!(
        list(&daemon.status()["features"])
            .iter()
            .any(|feature| feature["name"] == "health" && feature["on"] == false)
    );
}

#[test]
fn a_freeze_is_an_alert_only_once_a_writer_has_waited_and_a_stuck_device_is_one_too() {
    let sandbox = Sandbox::enter();
    let mut daemon = Daemon::start(&sandbox, &[]);
    let snapshot = sandbox.path("snapshot");
    let nested = Nested::new(sandbox.path("outer"), sandbox.path("inner"));
    let _disk = faults::mounted("ext4", &snapshot, "rw");
    let _unnoticed = Frozen::new(&snapshot);
    assert_eq!(
        (health(&daemon, &snapshot), health(&daemon, &nested.inner)),
        (json!("stalled"), json!("ok"))
    );

    // The writer is declared first, so that the thaw comes before anybody waits for it to die.
    let mut writer;
    let frozen = Frozen::new(&nested.outer);
    let began = Instant::now();
    writer = Running::start(&mut faults::writer(&nested.inner));
    let alerts = [&nested.outer, &nested.inner].map(|target| {
        raised(&mut daemon, "filesystem_stalled", |alert| alert["targets"] == json!([target]))
    });
    show("filesystem_stalled, after the first write", began.elapsed());
    assert!((STUCK_AFTER..with_slack(5)).contains(&nanoseconds(&alerts[1]["alert"]["age_ns"])));
    assert_says(&alerts[0], &format!("fsfreeze --unfreeze {}", nested.outer));
    assert_says(&alerts[1], &format!("{} has finished nothing", nested.device));
    assert_eq!(health(&daemon, &nested.inner), "stalled");
    let elsewhere = sandbox.own("no.sock");
    let alone = why_alone(
        &sandbox,
        &["--socket", elsewhere.to_str().unwrap(), "--timeout=60s", &nested.inner],
    );
    assert_eq!(alone["health"], "stalled");

    drop(frozen);
    assert!(writer.succeeds());
    alerts.iter().for_each(|alert| drop(cleared(&mut daemon, alert)));
    assert_eq!(all_alerts(&mut daemon).len(), 2);
}

#[test]
fn brief_freezes_and_a_slow_device_raise_nothing_and_the_watch_fails_no_unmount() {
    let sandbox = Sandbox::enter();
    let mut daemon = Daemon::start(&sandbox, &[]);
    let nested = Nested::new(sandbox.path("outer"), sandbox.path("inner"));
    let other = Disk::ext4(16);
    let churned = sandbox.path("churned");
    let write = || assert!(faults::writer(&nested.inner).status().unwrap().success());
    // The length of the freeze is what is being tested, so there is no condition to wait for.
    let freeze =
        || drop((Frozen::new(&nested.outer), std::thread::sleep(Duration::from_millis(400))));
    let churn = || {
        other.mount(&churned);
        mounts::unmount(&churned);
    };
    let began = Instant::now();
    while_repeating(&[&write, &freeze, &churn], || {
        wait_until("the detectors to have had their time", || began.elapsed() > STUCK_AFTER * 2);
    });
    assert_eq!(all_alerts(&mut daemon), [] as [Value; 0]);
}

#[scenario(GuestOnly, Needs(ModuleTypes), Matrix)]
fn a_mapped_device_that_is_suspended_stalls_and_one_that_errs_fails() {
    let sandbox = Sandbox::enter();
    let disk = Disk::ext4(16);
    let target = sandbox.dir("disk");
    let dmsetup = |words: &[&str]| run(&[&["env", "DM_DISABLE_UDEV=1", "dmsetup"], words].concat());
    run(&["modprobe", "dm_mod"]);
    dmsetup(&["create", "scenario", "--table", &format!("0 32768 linear {} 0", disk.device)]);
    let _removal =
        Undo::with("env", &["DM_DISABLE_UDEV=1", "dmsetup", "remove", "--deferred", "scenario"]);
    run(&["mount", "-o", "errors=remount-ro", "/dev/mapper/scenario", &target]);
    let mut daemon = Daemon::start(&sandbox, &[]);
    assert_eq!(health(&daemon, &target), "ok");
    let holders = daemon.get(&why_route(&disk.device))["holders"].clone();
    assert!(list(&holders).iter().any(|holder| holder["kind"] == "device"), "{holders}");

    let mut writer;
    dmsetup(&["suspend", "--nolockfs", "scenario"]);
    let resumption = Undo::with("env", &["DM_DISABLE_UDEV=1", "dmsetup", "resume", "scenario"]);
    assert_eq!(health(&daemon, &target), "stalled");
    writer = Running::start(&mut faults::writer(&target));
    let stall =
        raised(&mut daemon, "filesystem_stalled", |alert| alert["targets"] == json!([target]));
    assert_says(&stall, "dmsetup resume scenario");
    dmsetup(&["load", "scenario", "--table", "0 32768 error"]);
    drop(resumption);
    assert!(!writer.succeeds());
    cleared(&mut daemon, &stall);
    let _ = Command::new("sh").args(["-c", "mkdir $0/more; sync -f $0", &target]).output();
    let failure = raised(&mut daemon, "filesystem_failed", |alert| alert["health"] == "read_only");
    assert_ne!(failure["alert"]["cause"]["state"], "suspended", "{failure}");
    mounts::unmount(&target);
    cleared(&mut daemon, &failure);
}
