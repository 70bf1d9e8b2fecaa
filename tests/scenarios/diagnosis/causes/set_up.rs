//! The steps in which a volume is set up: their events, the timeline in `why`, and the profile.

use std::{
    fs,
    io::Write,
    os::unix::fs::{PermissionsExt, lchown},
    process::{Command, Stdio},
    thread,
};

use mountscope_tests::{
    Daemon, Sandbox,
    container::{Cgroup, Container, alone},
    disk::Disk,
    eventually, mounts, run,
};
use serde_json::{Value, json};

use super::staging;
use crate::diagnosis::{
    support::{POD, Running, list, name_the_pod, why_alone},
    symptoms::{answer, of_pod},
};

/// Makes this many files under `root`, and gives their paths. A walk by kubelet names each in full.
fn populate(root: &str, count: usize) -> Vec<String> {
    let paths = Vec::from_iter((0..count).map(|number| format!("{root}/file-{number}")));
    paths.iter().for_each(|path| fs::write(path, "data").unwrap());
    paths
}

/// As kubelet does for `fsGroup`.
fn give_to_group(paths: &[String]) {
    for path in paths {
        lchown(path, None, Some(2000)).unwrap();
        fs::set_permissions(path, fs::Permissions::from_mode(0o660)).unwrap();
    }
}

fn kinds(steps: &Value) -> Vec<&str> {
    list(steps).iter().map(|step| step["kind"].as_str().unwrap()).collect()
}

#[track_caller]
fn await_step(daemon: &mut Daemon, kind: &str, target: &str) -> Value {
    daemon.wait_for("volume.step", |event| {
        event["step"]["kind"] == kind && event["step"]["target"] == target
    })
}

#[scenario(Matrix)]
fn each_step_from_blkid_to_the_relabel_is_charged_to_the_pod_that_then_gets_the_volume() {
    let sandbox = Sandbox::enter();
    let mut daemon = Daemon::start(&sandbox, &["--pod-logs", &name_the_pod(&sandbox)]);
    let [staged, published] = [staging(&sandbox), of_pod(&sandbox, "data")];
    let disk = Disk::blank(64);
    let _ = Command::new("blkid").args(["-p", &disk.device]).output();
    run(&["mkfs.ext4", "-q", "-N", "2000", &disk.device, "32M"]);
    run(&["fsck", "-a", &disk.device]);
    run(&["mount", "-t", "ext4", &disk.device, &staged]);
    // It may lack a capability here, and is timed all the same.
    let _ = Command::new("resize2fs").arg(&disk.device).output();
    run(&["mount", "--bind", &staged, &published]);
    let files = populate(&published, 300);
    give_to_group(&files);
    for path in &files {
        let label = b"system_u:object_r:container_file_t:s0";
        rustix::fs::lsetxattr(path, "security.selinux", label, rustix::fs::XattrFlags::empty())
            .unwrap();
        rustix::fs::lsetxattr(path, "user.other", b"x", rustix::fs::XattrFlags::empty()).unwrap();
    }

    let all = ["probe", "format", "fsck", "resize", "ownership", "relabel"];
    for kind in all {
        let event = await_step(&mut daemon, kind, &published);
        assert!(
            event["pod"]["name"] == "db-0" && event["step"]["device"] == disk.device,
            "{event}"
        );
        assert_eq!(
            event["step"]["files"],
            if all[4..].contains(&kind) { json!(300) } else { json!(null) }
        );
    }
    assert_eq!(daemon.events_of("volume.step").len(), all.len());
    let expected = ["probe", "format", "fsck", "mount", "resize", "mount", "ownership", "relabel"];
    assert_eq!(kinds(&why_alone(&sandbox, &[&published])["timeline"]), expected);

    let saved = sandbox.own("saved.jsonl");
    fs::write(&saved, String::from_iter(daemon.events().iter().map(|event| format!("{event}\n"))))
        .unwrap();
    let page = sandbox.own("page.html");
    let profile = answer(
        &sandbox,
        &[
            "profile",
            "--by=pod",
            "--from",
            saved.to_str().unwrap(),
            "--html",
            page.to_str().unwrap(),
        ],
    );
    let steps: u64 =
        list(&profile["volume_steps"]).iter().map(|row| row["total_ns"].as_u64().unwrap()).sum();
    assert_eq!(list(&profile["volume_steps"]).len(), all.len());
    // The staging mount is the pod's too, so nothing is left for another row.
    assert_eq!(
        Vec::from_iter(list(&profile["groups"]).iter().map(|row| &row["name"])),
        ["shop/db-0"]
    );
    assert_eq!(
        profile["groups"][0]["total_ns"],
        steps + profile["total"]["total_ns"].as_u64().unwrap()
    );
    assert_eq!(kinds(&profile["slowest_starts"][0]["steps"]), expected);
    assert!(fs::read_to_string(page).unwrap().contains("The steps of a start"));
    [published, staged].iter().for_each(mounts::unmount);
}

#[test]
fn walks_are_told_apart_by_their_volumes_and_from_work_that_is_no_walk() {
    let sandbox = Sandbox::enter();
    let disk = Disk::ext4(64);
    disk.mount(sandbox.path("pods"));
    let [first, second, stray, unpacked] =
        ["a", "b", "stray", "unpacked"].map(|name| of_pod(&sandbox, name));
    let plain = sandbox.path("plain");
    mounts::tmpfs(&plain);
    let files = [(&first, 400), (&second, 700), (&stray, 3), (&plain, 50)]
        .map(|(root, count)| populate(root, count));
    let mut daemon = Daemon::start(&sandbox, &[]);
    give_to_group(&files[2]);
    for number in 0..100 {
        let path = format!("{unpacked}/{number}");
        fs::write(&path, "data").unwrap();
        give_to_group(&[path]);
    }
    // One process walks two volumes of one filesystem at once.
    thread::scope(|scope| {
        files[..2].iter().for_each(|paths| drop(scope.spawn(|| give_to_group(paths))))
    });
    run(&["chown", "-R", "1000", &plain]);
    run(&["chmod", "-R", "g+w", &plain]);
    for (target, count) in [(&first, 400), (&second, 700), (&plain, 51)] {
        assert_eq!(await_step(&mut daemon, "ownership", target)["step"]["files"], count);
    }
    assert!(daemon.stop().success());
    assert_eq!(daemon.events_of("volume.step").len(), 3);
    let profile = sandbox.stdout(&["profile", "--json", "--", "chown", "-R", "1001", &plain]);
    let profile: Value = serde_json::from_str(&profile).unwrap();
    assert_eq!(kinds(&profile["volume_steps"]), ["ownership"]);
}

#[test]
fn a_pending_pod_is_told_what_it_waits_for_and_its_timeline_ends_with_its_container() {
    alone(|| {
        let sandbox = Sandbox::enter();
        let disk = Disk::ext4(16);
        let _daemon = Daemon::start(&sandbox, &["--pod-logs", &name_the_pod(&sandbox)]);
        let [staged, published] = [staging(&sandbox), of_pod(&sandbox, "data")];
        let slow_fsck = sandbox.own("fsck.ext4");
        fs::write(&slow_fsck, "#!/bin/sh\nread -r go\ne2fsck -fp \"$1\"\n").unwrap();
        fs::set_permissions(&slow_fsck, fs::Permissions::from_mode(0o755)).unwrap();
        let mut fsck = eventually("the script to start", || {
            Command::new(&slow_fsck)
                .arg(&disk.device)
                .stdin(Stdio::piped())
                .stdout(Stdio::null())
                .spawn()
                .ok()
                .map(Running)
        });
        let of_the_pod = || why_alone(&sandbox, &["--pod", "db-0"]);
        let pending = eventually("the running step", || {
            Some(of_the_pod()).filter(|why| why["waits_for"].is_string())
        });
        assert!(
            pending["waits_for"]
                .as_str()
                .unwrap()
                .starts_with(&format!("fsck of {}, for ", disk.device)),
            "{pending}"
        );
        assert!(
            pending["timeline"][0]["running"] == true && pending["timeline"][0]["certain"] == false,
            "{pending}"
        );
        assert_eq!(why_alone(&sandbox, &[&disk.device])["timeline"][0]["running"], true);

        fsck.0.stdin.take().unwrap().write_all(b"\n").unwrap();
        assert!(fsck.succeeds());
        disk.mount(&staged);
        mounts::bind(&staged, &published);
        give_to_group(&populate(&published, 100));
        let container = Container::unshared("private", "true");
        let cgroup = Cgroup::of_pod_in_events(POD);
        cgroup.add(container.pid);
        let started = eventually("the walk to be over", || {
            Some(of_the_pod()).filter(|why| why["waits_for"].is_null())
        });
        assert_eq!(
            kinds(&started["timeline"]),
            ["fsck", "mount", "mount", "ownership", "container"]
        );
        assert!(list(&started["timeline"]).iter().all(|step| step["certain"] == true), "{started}");
        assert!(sandbox.stdout(&["why", "--pod", "db-0"]).contains("100 files"));
    });
}
