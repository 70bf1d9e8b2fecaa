//! Faults that give no error to a health check, and those of kubelet's volumes.

use std::{fs, process::Command};

use mountscope_tests::{
    Sandbox,
    container::{Cgroup, Container, alone, impersonate},
    disk::Disk,
    faults,
    fuse::Fuse,
    mounts, run,
};
use serde_json::json;

use super::{all_alerts, assert_all_agree, await_findings, start};
use crate::diagnosis::support::{
    POD, Running, assert_health, doctor, name_the_pod, raised, why_alone,
};

#[scenario(Needs(ModuleTypes), Matrix)]
fn an_ext4_that_carries_on_with_an_unreadable_directory_has_io_errors_until_it_is_repaired() {
    alone(|| {
        let sandbox = Sandbox::enter();
        let daemon = start(&sandbox);
        let target = sandbox.path("disk");
        let disk = faults::mounted("ext4", &target, "errors=continue");
        fs::create_dir(format!("{target}/damaged")).unwrap();
        mounts::unmount(&target);
        run(&["debugfs", "-w", "-R", "zap_block -f damaged -p 255 0", &disk.device]);
        disk.mount(&target);
        assert_all_agree(&sandbox, &daemon, &json!([]));
        assert!(
            fs::metadata(format!("{target}/damaged/file"))
                .is_err_and(|error| error.raw_os_error() != Some(libc::ENOENT))
        );
        assert_all_agree(&sandbox, &daemon, &json!([["io_errors", [target], []]]));
        mounts::unmount(&target);
        Command::new("e2fsck").args(["-fy", &disk.device]).output().unwrap();
        disk.mount(&target);
        assert_all_agree(&sandbox, &daemon, &json!([]));
    });
}

#[scenario(GuestOnly, Needs(ModuleTypes), Matrix)]
fn only_the_volume_that_has_reached_its_project_quota_is_full() {
    alone(|| {
        let sandbox = Sandbox::enter();
        let pool = sandbox.path("pool");
        let _disk = faults::mounted("xfs", &pool, "prjquota");
        let [small, large] =
            [("small", 1, "1m"), ("large", 2, "50m")].map(|(name, project, limit)| {
                let directory = sandbox.dir(&format!("pool/{name}"));
                for command in [
                    format!("project -s -p {directory} {project}"),
                    format!("limit -p bhard={limit} {project}"),
                ] {
                    run(&["xfs_quota", "-x", "-c", &command, &pool]);
                }
                mounts::bind(&directory, sandbox.dir(name));
                sandbox.path(name)
            });
        let daemon = start(&sandbox);
        faults::fill(&small);
        fs::write(format!("{large}/file"), [1; 8192]).unwrap();
        assert_all_agree(&sandbox, &daemon, &json!([["full", [small], []]]));
        assert_health(&daemon, &large, "ok");
        run(&["xfs_quota", "-x", "-c", "limit -p bhard=20m 1", &pool]);
        assert_all_agree(&sandbox, &daemon, &json!([]));
    });
}

#[scenario(Needs(ModuleTypes), Matrix)]
fn an_overlay_whose_lower_upper_or_work_directory_is_deleted_says_so() {
    alone(|| {
        let sandbox = Sandbox::enter();
        let daemon = start(&sandbox);
        let names = ["a", "b", "c", "whole"];
        let [first, second, third, _] = names.map(|name| {
            let merged = sandbox.path(&format!("{name}/merged"));
            mounts::overlay(&sandbox.dir(&format!("{name}/lower")), &sandbox.path(name), &merged);
            merged
        });
        ["a/lower", "b/upper", "c/work"]
            .into_iter()
            .for_each(|layer| fs::remove_dir_all(sandbox.path(layer)).unwrap());
        assert_all_agree(
            &sandbox,
            &daemon,
            &json!([
                ["source_deleted", [first], []],
                ["source_deleted", [second], []],
                ["source_deleted", [third], []]
            ]),
        );
        assert_health(&daemon, &first, "source_deleted");
    });
}

#[test]
fn an_overlay_is_not_called_ok_while_the_server_of_a_layer_is_silent_or_cannot_be_asked() {
    alone(|| {
        let sandbox = Sandbox::enter();
        let [lower, merged] = ["lower", "merged"].map(|name| sandbox.path(name));
        let server = Fuse::mount(&lower);
        mounts::overlay(&lower, &sandbox.path(""), &merged);
        let health = || why_alone(&sandbox, &["--timeout=60s", &merged])["health"].clone();
        assert_eq!(health(), "ok");
        server.stop_reading();
        assert_eq!(health(), "unresponsive");
        server.resume();
        mounts::unmount(&lower);
        assert_eq!(health(), "unknown");
        let (code, report) = doctor(&sandbox, &[]);
        assert_eq!((code, &report["unchecked"][0]["targets"]), (33, &json!([merged])), "{report}");
    });
}

#[test]
fn a_bind_of_an_empty_staging_directory_is_unbacked_and_its_alert_names_the_pod() {
    alone(|| {
        let sandbox = Sandbox::enter();
        name_the_pod(&sandbox);
        let node_disk = Disk::ext4(16);
        node_disk.mount(sandbox.path("kubelet"));
        let mut daemon = start(&sandbox);
        let [bare, _backed] = ["bare", "backed"].map(|name| {
            let digest = format!("{:064x}", name.len());
            let staging = sandbox.dir(&format!(
                "kubelet/plugins/kubernetes.io/csi/disk.example/{digest}/globalmount"
            ));
            let volume =
                sandbox.dir(&format!("kubelet/pods/{POD}/volumes/kubernetes.io~csi/{name}/mount"));
            if name == "backed" {
                mounts::tmpfs(&staging);
            }
            mounts::bind(&staging, &volume);
            volume
        });
        let _container = Container::runc(&sandbox, &[(&bare, "/data")]);
        assert_all_agree(&sandbox, &daemon, &json!([["unbacked", [bare], ["/data"]]]));
        let alert = raised(&mut daemon, "unbacked", |_| true);
        assert_eq!(
            (&alert["pod"]["name"], &alert["volume"]["name"]),
            (&json!("db-0"), &json!("bare"))
        );
        assert_health(&daemon, &bare, "unbacked");
    });
}

#[test]
fn pods_are_judged_under_a_kubelet_that_hides_its_flags_or_runs_in_a_container() {
    alone(|| {
        let sandbox = Sandbox::enter();
        let root = sandbox.path("snap/kubelet");
        mounts::tmpfs(&root);
        run(&["mount", "--make-shared", &root]);
        let volume = |name: &str| {
            sandbox.dir(&format!("snap/kubelet/pods/{POD}/volumes/kubernetes.io~csi/{name}/mount"))
        };
        let [lost, kept] = ["lost", "kept"].map(volume);
        [&lost, &kept].into_iter().for_each(mounts::tmpfs);
        let pod = Running::start(Command::new("sleep").arg("600"));
        let cgroup = Cgroup::of_pod(POD);
        cgroup.add(pod.pid());
        let check = || {
            let mut daemon = start(&sandbox);
            assert_all_agree(&sandbox, &daemon, &json!([]));
            mounts::unmount(&lost);
            assert_all_agree(&sandbox, &daemon, &json!([["unbacked", [lost], []]]));
            mounts::tmpfs(&lost);
            await_findings(&daemon, &json!([]));
            assert_eq!(all_alerts(&mut daemon).len(), 1);
        };
        let k3s = Running(impersonate(&sandbox, "k3s-server", &[]));
        check();
        drop(k3s);
        let program = sandbox.own("kubelet");
        fs::copy("/bin/sleep", &program).unwrap();
        let _in_container = Running::start(
            Command::new("unshare")
                .args(["--mount", "--propagation=unchanged"])
                .arg(program)
                .arg("600"),
        );
        check();
    });
}
