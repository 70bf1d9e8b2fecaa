//! `rebind` of FUSE mounts, and what it refuses.

use std::{fs, os::unix::fs::symlink, process::Command};

use mountscope_tests::{
    Daemon, Running, Sandbox,
    bundle::Bundle,
    container::{Container, alone},
    fuse::Fuse,
    mounts,
    sshfs::Sshfs,
    wait_until,
};
use serde_json::json;

use super::{
    Reader, action_on, as_on_an_old_kernel, assert_fix, data, detach, mounts_in, rclone,
    volume_of_pod,
};
use crate::diagnosis::support::{POD, assert_says, doctor, list, name_the_pod};

const SLEEP: &[&str] = &["/bin/sleep", "600"];

#[scenario(Needs(Executor), Matrix)]
fn a_pods_volume_its_sub_path_and_a_single_file_work_again_with_the_same_flags() {
    alone(|| {
        let sandbox = Sandbox::enter();
        let mut daemon = Daemon::start(&sandbox, &["--pod-logs", &name_the_pod(&sandbox)]);
        let [source, volume] = [data(&sandbox), volume_of_pod(&sandbox)];
        let server = rclone(&source, &volume);
        let sub_path = sandbox.dir(&format!("kubelet/pods/{POD}/volume-subpaths/pv/app/0"));
        mounts::bind(format!("{volume}/sub"), &sub_path);
        let file = format!("{volume}/file");
        let program = ["/bin/sh", "-c", "exec /bin/sleep 600 </data/file"];
        let mut bundle = Bundle::new(
            &sandbox,
            &[(&volume, "/data"), (&sub_path, "/sub"), (&file, "/one")],
            &program,
        );
        bundle.add_options("/sub", &["ro", "noexec", "nosuid", "nodev"]);
        let container = Container::of_bundle(bundle, &[]);
        let flags = || ["/data", "/sub", "/one"].map(|target| mounts_in(&container, target));
        let before = flags();
        drop(server);

        let refused = assert_fix(&sandbox, &["--yes"], 32, &["rebind refused"; 3]);
        assert_says(&refused["actions"][0], "is disconnected too");
        detach(&volume);
        let _server = rclone(&source, &volume);
        let (_, report) = doctor(&sandbox, &[]);
        assert!(
            report["findings"][0]["remedy"]
                .as_str()
                .unwrap()
                .contains("`mountscope fix --pod shop/db-0`"),
            "{report}"
        );
        assert_fix(&sandbox, &["--pod", "shop/db-0"], 32, &["rebind planned"; 3]);
        assert!(!container.can("cat /data/file"));

        let done = assert_fix(&sandbox, &["--pod", "shop/db-0", "--yes"], 0, &["rebind done"; 3]);
        assert!(container.can(
            "test \"$(cat /data/file /sub/file /one)\" = filesub/filefile; echo new >/data/new; ! \
            touch /sub/new"
        ));
        assert_eq!(flags(), before);
        assert_eq!(fs::read_to_string(format!("{sub_path}/file")).unwrap(), "sub/file");
        assert_eq!(
            action_on(&done, "/data")["holders"],
            json!([{"pid": container.pid, "name": "sleep", "path": "/data/file"}])
        );
        let event = daemon.wait_for("fix", |event| event["fix"]["result"] == "done");
        assert!(
            event["requested_by"]["comm"] == "mountscope" && event["pod"]["name"] == "db-0",
            "{event}"
        );
        assert_fix(&sandbox, &["--yes"], 0, &[]);
        wait_until("the finding to end", || daemon.get("/v1/findings")["findings"] == json!([]));
    });
}

#[scenario(Needs(Executor), Matrix)]
fn a_busy_reader_of_sshfs_never_sees_the_bare_directory_however_the_mount_is_swapped() {
    alone(|| {
        let sandbox = Sandbox::enter();
        let [source, volume] = [data(&sandbox), sandbox.dir("volume")];
        let mut server = Sshfs::mount(&source, &volume);
        let reader = Reader::start(&sandbox, &volume);
        // This one is in the namespace, and outside the container's cgroup.
        let script = "while :; do true </data/file; done 2>&1 | grep --line-buffered 'No such' >>/log/missing";
        let target = reader.container.pid.to_string();
        let visitor = Running::start(
            Command::new("nsenter")
                .args(["--target", &target, "--mount", "--root", "/bin/sh", "-c", script]),
        );
        for is_old in [false, true, true] {
            drop(server);
            detach(&volume);
            server = Sshfs::mount(&source, &volume);
            let repair = || assert_fix(&sandbox, &[&volume, "--yes"], 0, &["rebind done"]);
            if is_old {
                as_on_an_old_kernel(repair)
            } else {
                repair()
            };
            assert!(reader.container.can("cat /data/file"));
            assert_eq!(mounts_in(&reader.container, "/data").len(), 1);
            assert!(
                !fs::read_to_string(format!("/proc/{}/status", visitor.pid()))
                    .unwrap()
                    .contains("stopped")
            );
        }
        reader.assert_missed_nothing();
    });
}

#[scenario(Needs(Executor), Matrix)]
fn the_root_of_a_user_namespace_cannot_make_its_new_mount_writable() {
    alone(|| {
        let sandbox = Sandbox::enter();
        let [source, volume] = [data(&sandbox), sandbox.dir("volume")];
        let server = rclone(&source, &volume);
        let file = format!("{volume}/file");
        let mut bundle = Bundle::new(&sandbox, &[(&volume, "/data"), (&file, "/one")], SLEEP);
        bundle.map_users();
        ["/data", "/one"]
            .iter()
            .for_each(|target| bundle.add_options(target, &["ro", "nosuid", "nodev"]));
        // Its runtime exits, so its bundle has to be found by its root.
        let container = Container::of_bundle(bundle, &["--detach"]);
        drop(server);
        detach(&volume);
        let _server = rclone(&source, &volume);
        assert_fix(&sandbox, &["--yes"], 0, &["rebind done"; 2]);
        let as_its_root = |script: &str| {
            let words = [
                "--target",
                &container.pid.to_string(),
                "--user",
                "--mount",
                "--pid",
                "--root",
                "/bin/sh",
                "-ec",
                script,
            ];
            Command::new("nsenter").args(words).output().unwrap().status.success()
        };
        assert!(as_its_root("cat /data/file /one; mount -o remount,bind,ro,nosuid,nodev /data"));
        for target in ["/data", "/one"] {
            assert!(!as_its_root(&format!("mount -o remount,bind,rw,nosuid,nodev {target}")));
        }
    });
}

#[test]
fn what_is_not_provably_the_same_volume_is_refused_and_stays_as_it_is() {
    alone(|| {
        let sandbox = Sandbox::enter();
        let [source, volume, other, scratch] =
            [data(&sandbox), sandbox.dir("volume"), sandbox.dir("other"), sandbox.dir("scratch")];
        let mut servers = (rclone(&source, &volume), Fuse::mount_named("first", &other));
        let sub = format!("{volume}/sub");
        let container = Container::runc(
            &sandbox,
            &[
                (&sub, "/swapped"),
                (&other, "/other"),
                (&volume, "/nested"),
                (&scratch, "/nested/sub"),
            ],
        );
        let inside = sandbox.dir("inside");
        let script = format!("mount --bind {volume} {inside}; umount {volume} {other}");
        let by_hand = Container::unshared("private", &script);
        servers.1.die();
        drop(servers.0);
        [&volume, &other].iter().for_each(|target| detach(target));
        fs::rename(format!("{source}/sub"), format!("{source}/moved")).unwrap();
        symlink(".", format!("{source}/sub")).unwrap();
        let _servers = (rclone(&source, &volume), Fuse::mount_named("second", &other));

        // A lookup of the mount inside the dead one makes the kernel detach it, and only the bundle still tells of it.
        wait_until("the mount inside to go", || {
            !container.can("ls /nested/sub") && mounts_in(&container, "/nested/sub").is_empty()
        });
        let tables = || {
            [&container, &by_hand].map(|container| {
                fs::read_to_string(format!("/proc/{}/mountinfo", container.pid))
                    .unwrap()
                    .replace("//deleted", "")
            })
        };
        let before = tables();
        let report = assert_fix(&sandbox, &["--yes", "--force"], 32, &["rebind refused"; 4]);
        for (target, words) in [
            ("/swapped", "its subPath sub"),
            ("/other", "which is not"),
            ("/nested", "mounted inside it"),
            (&inside, "prove"),
        ] {
            assert_says(action_on(&report, target), words);
        }
        assert_eq!(tables(), before);
    });
}

#[test]
fn only_the_containers_of_the_named_path_are_repaired() {
    alone(|| {
        let sandbox = Sandbox::enter();
        let [first, second] = ["first", "second"].map(|name| sandbox.path(name));
        let mut server = Fuse::mount(&first);
        mounts::bind(&first, sandbox.dir("second"));
        let containers =
            [&first, &second].map(|volume| Container::runc(&sandbox, &[(volume, "/data")]));
        server.die();
        [&first, &second].iter().for_each(|target| detach(target));
        let _server = Fuse::mount(&first);
        mounts::bind(&first, &second);
        let report = assert_fix(&sandbox, &[&second, "--yes"], 0, &["rebind done"]);
        assert_eq!(list(&report["actions"][0]["containers"])[0]["pid"], containers[1].pid);
        assert_eq!(
            containers.each_ref().map(|container| container.can("stat -f /data")),
            [false, true]
        );
        let text = String::from_utf8(sandbox.run(&["fix"]).stdout).unwrap();
        assert!(text.contains("rebind planned: ") && text.contains("add --yes"), "{text}");
    });
}
