//! `pod`, `container` and `volume`.

use std::fs::{self, File};

use mountscope_tests::{Daemon, Sandbox, encoded, fuse::Fuse, mounts, wait_until};
use serde_json::json;

const UID: &str = "0f3a1b2c-1111-2222-3333-444455556666";

#[test]
fn events_carry_the_uid_at_once_and_the_names_from_when_they_are_known() {
    let sandbox = Sandbox::enter();
    let pods = sandbox.own("pods");
    let containers = sandbox.own("containers");
    let id = "ab".repeat(32);
    [&pods, &containers].into_iter().for_each(|directory| fs::create_dir(directory).unwrap());
    let mut daemon =
        Daemon::start(&sandbox, &["--pod-logs", pods.to_str().unwrap(), "--stuck-after", "300ms"]);

    let volume = sandbox.path(&format!("kubelet/pods/{UID}/volumes/kubernetes.io~empty-dir/cache"));
    mounts::tmpfs(&volume);
    let added = daemon.wait_for("mount.added", |event| event["mount"]["target"] == *volume);
    assert_eq!(added["pod"], json!({"uid": UID, "name": null, "namespace": null}));
    assert_eq!(added["volume"], json!({"name": "cache", "plugin": "empty-dir"}));

    let logs = pods.join(format!("shop_web-0_{UID}"));
    fs::create_dir(&logs).unwrap();
    File::create(containers.join(format!("web-0_shop_side-car-{id}.log"))).unwrap();
    let rootfs = sandbox.path(&format!("io.containerd.runtime.v2.task/k8s.io/{id}/rootfs"));
    mounts::tmpfs(&rootfs);
    let pod = json!({"uid": UID, "name": "web-0", "namespace": "shop"});
    wait_until("`why` to name the pod", || {
        daemon.get(&format!("/v1/why?path={}", encoded(&rootfs)))["pod"] == pod
    });

    // kubelet removes the logs before it unmounts.
    fs::remove_dir(logs).unwrap();
    mounts::unmount(&rootfs);
    let call = daemon.wait_for("call", |event| event["call"]["syscall"] == "umount2");
    assert_eq!((&call["pod"], &call["container"]), (&pod, &json!({"id": id, "name": "side-car"})));

    let bucket =
        sandbox.path(&format!("kubelet/pods/{UID}/volumes/kubernetes.io~csi/bucket/mount"));
    let fuse = Fuse::mount(&bucket);
    fuse.stop_reading();
    let reader = std::thread::spawn(move || fs::read(format!("{bucket}/file")));
    assert_eq!(
        daemon.wait_for("alert", |event| event["alert"]["kind"] == "fuse_unresponsive")["alert"]["pods"],
        json!([pod])
    );
    fuse.resume();
    reader.join().unwrap().unwrap();
}
