//! A finding lasts for as long as any container has its fault, and names no container that works.

use std::fs;

use mountscope_tests::{
    Sandbox,
    bundle::Bundle,
    container::{Container, alone},
    faults,
    fuse::Fuse,
    mounts, run, wait_until,
};
use serde_json::json;

use super::{all_alerts, assert_all_agree, cleared_alerts, start, summary};
use crate::diagnosis::support::{aged_tmpfs, cleared, doctor, raised};

#[scenario(Matrix)]
fn a_dead_mount_is_one_alert_until_the_last_container_that_has_it_has_gone() {
    alone(|| {
        let sandbox = Sandbox::enter();
        let mut daemon = start(&sandbox);
        let bucket = sandbox.path("bucket");
        let mut server = Fuse::mount(&bucket);
        let [first, second] =
            ["/first", "/second"].map(|path| Container::runc(&sandbox, &[(&bucket, path)]));
        server.die();
        let before = assert_all_agree(
            &sandbox,
            &daemon,
            &json!([["disconnected", [bucket], ["/first", "/second"]]]),
        );
        mounts::unmount(&bucket);
        let _new_server = Fuse::mount(&bucket);
        drop(first);
        let after =
            assert_all_agree(&sandbox, &daemon, &json!([["disconnected", [], ["/second"]]]));
        assert!(!second.can("cat /second/file"));
        assert_eq!((&before[0]["id"], &before[0]["since"]), (&after[0]["id"], &after[0]["since"]));
        assert!(cleared_alerts(&mut daemon).is_empty());
        drop(second);
        let alert = raised(&mut daemon, "fuse_disconnected", |_| true);
        cleared(&mut daemon, &alert);
        assert_eq!(all_alerts(&mut daemon).len(), 1);
    });
}

#[test]
fn a_container_that_its_runtime_is_still_setting_up_has_no_replaced_mount() {
    alone(|| {
        let sandbox = Sandbox::enter();
        // As with /dev/shm, the host has a mount of its own where the container is to get another.
        let [source, destination] = ["source", "destination"].map(|name| sandbox.path(name));
        mounts::tmpfs(&source);
        mounts::tmpfs(&destination);
        let mut bundle = Bundle::new(&sandbox, &[(&source, &destination)], &["/bin/true"]);
        let [waits, go_on] = ["waits", "go-on"].map(|name| bundle.directory.join(name));
        run(&["mkfifo", go_on.to_str().unwrap()]);
        // runc runs this hook before it changes the container's root.
        let hook = json!({"path": "/bin/sh", "args": ["sh", "-c", ": >$0; : <$1", waits, go_on]});
        bundle.config["hooks"] = json!({"createRuntime": [hook]});
        let mut runc = bundle.command().spawn().unwrap();
        wait_until("the hook", || waits.exists());
        let (_, report) = doctor(&sandbox, &[]);
        fs::write(go_on, "").unwrap();
        assert!(runc.wait().unwrap().success());
        assert_eq!(summary(&report), json!([]), "{report}");
    });
}

#[test]
fn a_live_mount_on_top_of_a_dead_one_heals_the_containers_that_get_it() {
    alone(|| {
        let sandbox = Sandbox::enter();
        let shared = sandbox.path("shared");
        mounts::tmpfs(&shared);
        run(&["mount", "--make-shared", &shared]);
        let bucket = sandbox.path("shared/bucket");
        let mut server = Fuse::mount(&bucket);
        let follower = Container::unshared("slave", "");
        let isolated = Container::runc(&sandbox, &[(&bucket, "/data")]);
        let daemon = start(&sandbox);
        server.die();
        assert_all_agree(
            &sandbox,
            &daemon,
            &json!([["disconnected", [bucket], [bucket, "/data"]]]),
        );
        let _on_top = Fuse::mount_over(&bucket);
        assert!(follower.can(&format!("cat {bucket}/file")) && !isolated.can("cat /data/file"));
        let findings =
            assert_all_agree(&sandbox, &daemon, &json!([["disconnected", [], ["/data"]]]));
        let remedy = findings[0]["remedy"].as_str().unwrap();
        assert!(remedy.starts_with("restart these containers"), "{remedy}");
        assert!(remedy.contains(&format!("`mountscope fix {bucket}`")), "{remedy}");
        drop(isolated);
        assert_all_agree(&sandbox, &daemon, &json!([]));
    });
}

#[scenario(Needs(ModuleTypes), Matrix)]
fn a_failed_disk_is_found_in_a_container_that_alone_has_it_and_under_an_overlay() {
    alone(|| {
        let sandbox = Sandbox::enter();
        let daemon = start(&sandbox);
        let [private, layers, merged] =
            ["private", "layers", "merged"].map(|name| sandbox.dir(name));
        let _disks = [&private, &layers].map(|target| faults::mounted("ext4", target, "rw"));
        let container = Container::runc(&sandbox, &[(&private, "/data")]);
        mounts::unmount(&private);
        mounts::overlay(&sandbox.dir("lower"), &layers, &merged);
        assert_all_agree(&sandbox, &daemon, &json!([]));
        faults::shut_down(&format!("/proc/{}/root/data", container.pid));
        faults::shut_down(&layers);
        assert_all_agree(
            &sandbox,
            &daemon,
            &json!([["failed", [], ["/data"]], ["failed", [layers, merged], []]]),
        );
    });
}

#[test]
fn a_container_with_a_tmpfs_of_its_own_has_not_been_replaced() {
    alone(|| {
        let sandbox = Sandbox::enter();
        let daemon = start(&sandbox);
        let [scratch, witness] = ["scratch", "witness"].map(|name| sandbox.dir(name));
        aged_tmpfs(&witness);
        let _container =
            Container::unshared("private", &format!("mount -t tmpfs scratch {scratch}"));
        mounts::tmpfs(&scratch);
        mounts::unmount(&witness);
        mounts::tmpfs(&witness);
        assert_all_agree(&sandbox, &daemon, &json!([["replaced", [witness], [witness]]]));
    });
}
