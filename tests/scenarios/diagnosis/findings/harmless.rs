//! Looking does no harm, and a sick node does not keep us from answering or from exiting.

use std::{fs, process::Command};

use mountscope_tests::{
    Background, Daemon, Sandbox,
    container::alone,
    disk::Disk,
    encoded,
    faults::{self, Frozen},
    fuse::Fuse,
    host, mounts, processes, run, wait_until, while_repeating,
};
use nix::sys::signal::Signal;
use rustix::fs::{Mode, OFlags};
use serde_json::json;

use super::{await_findings, own, start, summary};
use crate::diagnosis::support::{Running, doctor, list};

#[test]
fn a_disk_that_is_unmounted_during_doctor_is_released_at_once_and_is_not_missed() {
    alone(|| {
        let sandbox = Sandbox::enter();
        let daemon = start(&sandbox);
        let target = sandbox.path("disk");
        let disk = Disk::ext4(16);
        let examine = || {
            let report = daemon.get("/v1/doctor?timeout=60s");
            assert_eq!((summary(&report), &report["unchecked"]), (json!([]), &json!([])));
        };
        while_repeating(&[&examine, &examine], || {
            for _ in 0..host::rounds(400, 10) {
                disk.mount(&target);
                daemon.check(&target);
                mounts::unmount(&target);
                rustix::fs::open(&disk.device, OFlags::EXCL | OFlags::CLOEXEC, Mode::empty())
                    .expect("the disk is still claimed");
            }
        });
    });
}

#[test]
fn a_connection_that_only_our_check_keeps_alive_is_a_finding_with_no_target() {
    alone(|| {
        let sandbox = Sandbox::enter();
        let daemon = start(&sandbox);
        let target = sandbox.path("hung");
        let server = Fuse::mount(&target);
        server.withhold_answers();
        assert_eq!(summary(&doctor(&sandbox, &[]).1), json!([["unresponsive", [target], []]]));
        mounts::unmount(&target);
        let leftover = await_findings(&daemon, &json!([["unresponsive", [], []]]));
        assert!(leftover[0]["remedy"].as_str().unwrap().contains("/abort"));
        server.resume();
        await_findings(&daemon, &json!([]));
    });
}

#[scenario(GuestOnly, Matrix)]
fn the_sweep_asks_an_idle_mount_unless_it_is_an_automount() {
    let sandbox = Sandbox::enter();
    run(&["modprobe", "autofs4"]);
    let automatic = sandbox.dir("automatic");
    let (_requests, pipe) = std::io::pipe().unwrap();
    let options =
        format!("fd={},minproto=5,maxproto=5,indirect", std::os::fd::AsRawFd::as_raw_fd(&pipe));
    let options = std::ffi::CString::new(options).unwrap();
    rustix::mount::mount(
        "map",
        &automatic,
        "autofs",
        rustix::mount::MountFlags::empty(),
        &*options,
    )
    .unwrap();
    let automount = Fuse::mount(format!("{automatic}/home"));
    let plain = Fuse::mount(sandbox.path("plain"));
    let _daemon = Daemon::start(&sandbox, &[]);
    wait_until("the first sweep", || plain.requests() > 1);
    wait_until("the second sweep", || plain.requests() > 2);
    assert_eq!(automount.requests(), 1);
}

#[test]
fn two_hundred_hung_servers_are_all_named_and_hide_nothing_else() {
    alone(|| {
        let sandbox = Sandbox::enter();
        let daemon = start(&sandbox);
        let count = if host::is_guest() { 20 } else { 200 };
        let targets: Vec<String> =
            (0..count).map(|number| sandbox.path(&format!("hung/{number:03}"))).collect();
        let servers: Vec<Fuse> = targets.iter().map(Fuse::mount).collect();
        servers.iter().for_each(Fuse::stop_reading);
        let _users: Vec<Running> = targets.iter().map(|target| Running::statfs(target)).collect();
        let [full, healthy] = ["full", "healthy"].map(|name| sandbox.path(name));
        let _disk = faults::mounted("ext4", &full, "rw");
        faults::fill(&full);
        let _healthy_server = Fuse::mount(&healthy);

        let hung = targets.iter().map(|target| json!(["unresponsive", [target], []]));
        let expected = hung.chain([json!(["full", [full], []])]).collect();
        await_findings(&daemon, &expected);
        wait_until("an alert for each", || {
            own(list(&daemon.status()["alerts"])).len() == count + 1
        });
        for socket in [sandbox.socket(), sandbox.own("no.sock")] {
            let (_, report) = doctor(&sandbox, &["--socket", socket.to_str().unwrap()]);
            assert_eq!((summary(&report), &report["unchecked"]), (expected.clone(), &json!([])));
        }
        assert_eq!(
            daemon.get(&format!("/v1/why?timeout=60s&path={}", encoded(&healthy)))["health"],
            "ok"
        );
        servers.iter().for_each(Fuse::resume);
        await_findings(&daemon, &json!([["full", [full], []]]));
    });
}

#[test]
fn more_disks_than_descriptors_are_all_checked_without_a_daemon() {
    alone(|| {
        let sandbox = Sandbox::enter();
        let targets: Vec<String> =
            (0..40).map(|number| sandbox.path(&format!("{number:02}"))).collect();
        let _disks: Vec<Disk> =
            targets.iter().map(|target| faults::mounted("ext4", target, "rw")).collect();
        targets.iter().for_each(|target| faults::shut_down(target));
        let mut command = Command::new("prlimit");
        command.arg("--nofile=80:80").arg(mountscope_tests::binary()).args([
            "doctor",
            "--json",
            "--timeout=60s",
        ]);
        let output = command.env("MOUNTSCOPE_SOCKET", sandbox.socket()).output().unwrap();
        let report =
            serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
        let expected = targets.iter().map(|target| json!(["failed", [target], []])).collect();
        assert_eq!((summary(&report), &report["unchecked"]), (expected, &json!([])));
    });
}

#[test]
fn a_bundle_or_a_log_on_a_frozen_disk_does_not_keep_us_from_exiting() {
    alone(|| {
        let sandbox = Sandbox::enter();
        let target = sandbox.path("disk");
        let _disk = faults::mounted("ext4", &target, "rw");
        let log = format!("{target}/log");
        let script = format!(r#"exec "$0" run >{log} 2>&1"#);
        let mut command = Command::new("sh");
        command.args(["-c", &script]).arg(mountscope_tests::binary());
        let mut daemon = Background::spawn(
            &sandbox,
            command.envs(
                sandbox.command(&[]).get_envs().filter_map(|(name, value)| Some((name, value?))),
            ),
        );
        wait_until("the daemon", || {
            fs::read_to_string(&log).is_ok_and(|text| text.contains("listening on"))
        });

        let frozen = Frozen::new(&target);
        let mut bundle = Background::spawn(
            &sandbox,
            &mut sandbox.command(&[
                "doctor",
                "--timeout=2s",
                "--bundle",
                &format!("{target}/bundle.tar.gz"),
            ]),
        );
        mounts::tmpfs(sandbox.path("news"));
        assert_eq!(bundle.exit_code(), Some(1));
        assert!(bundle.stderr().contains("its filesystem hangs"), "{}", bundle.stderr());
        daemon.signal(Signal::SIGTERM);
        assert_eq!(daemon.exit_code(), Some(0));
        drop(frozen);
        let is_ours = |pid: &u32| {
            processes::is_alive(*pid)
                && processes::name(*pid).is_some_and(|name| name.starts_with("mountscope"))
        };
        wait_until("the writers to end", || !processes::children(1).iter().any(is_ours));
        run(&["umount", &target]);
    });
}
