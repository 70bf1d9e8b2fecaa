//! `volume.name`, `volume.driver` and `volume.claim`, and whose a driver's mounts are.

use std::{fs, process::Command};

use mountscope_tests::{
    Daemon, Sandbox,
    cluster::{ApiServer, pod, pod_uid},
    container::Cgroup,
    fuse::Fuse,
    mounts, run,
};
use serde_json::{Value, json};

use super::{await_volume, published, staged, start};
use crate::diagnosis::support::{Running, raised};

/// Writes the file that kubelet keeps beside a CSI volume's mount.
fn describe(target: &str, content: &Value) {
    fs::write(format!("{target}/../vol_data.json"), content.to_string()).unwrap();
}

#[test]
fn what_a_driver_mounts_is_never_its_own_pods() {
    let sandbox = Sandbox::enter();
    let mut daemon = Daemon::start(&sandbox, &[]);
    let uid = pod_uid(1);
    let drivers_pod = Cgroup::of_pod_in_events(&pod_uid(2));
    let under = |path: &str| sandbox.dir(&format!("kubelet/plugins/kubernetes.io/{path}"));
    let raw = json!({"name": "raw", "plugin": "csi"});
    let own = sandbox.dir("scratch");
    for (target, pod, volume) in [
        (
            staged(&sandbox, "data"),
            json!(null),
            json!({"name": null, "plugin": "csi", "driver": "disk.example"}),
        ),
        (under("csi/pv/old/globalmount"), json!(null), json!({"name": "old", "plugin": "csi"})),
        (under("csi/volumeDevices/staging/raw"), json!(null), raw.clone()),
        (under(&format!("csi/volumeDevices/publish/raw/{uid}")), json!(uid), raw.clone()),
        (under(&format!("csi/volumeDevices/raw/dev/{uid}")), json!(uid), raw),
        (own, json!(pod_uid(2)), json!(null)),
    ] {
        let mut command = Command::new("sh");
        command.args(["-c", "read -r go; exec mount -t tmpfs a \"$0\"", &target]);
        let mut driver = Running::start(command.stdin(std::process::Stdio::piped()));
        drivers_pod.add(driver.pid());
        drop(driver.0.stdin.take());
        assert!(driver.succeeds());
        let added = daemon.wait_for("mount.added", |event| event["mount"]["target"] == *target);
        assert_eq!((&added["pod"]["uid"], &added["volume"]), (&pod, &volume), "{target}");
    }
}

#[test]
fn kubelets_files_give_the_driver_and_the_name_of_a_staged_volume() {
    let sandbox = Sandbox::enter();
    let staging = staged(&sandbox, "data");
    let old = published(&sandbox, 1, "old");
    describe(&old, &json!({"driverName": "old.example", "specVolID": "pv-old"}));
    describe(&staging, &json!({"driverName": "disk.example", "volumeHandle": "handle-data"}));
    [&old, &staging].into_iter().for_each(mounts::tmpfs);
    let mut daemon = Daemon::start(&sandbox, &[]);
    await_volume(
        &daemon,
        &old,
        &json!({"name": "pv-old", "plugin": "csi", "driver": "old.example"}),
    );

    // None of these may hold up the file that comes after them.
    let [pipe, junk, endless] =
        ["pipe", "junk", "endless"].map(|claim| published(&sandbox, 1, claim));
    run(&["mkfifo", &format!("{pipe}/../vol_data.json")]);
    describe(&junk, &json!({"driverName": 7}));
    run(&["mknod", &format!("{endless}/../vol_data.json"), "c", "1", "5"]);
    [&pipe, &junk, &endless].into_iter().for_each(mounts::tmpfs);

    let target = published(&sandbox, 1, "data");
    let subpath =
        sandbox.dir(&format!("kubelet/pods/{}/volume-subpaths/pv-data/app/0", pod_uid(1)));
    describe(
        &target,
        &json!({"driverName": "disk.example", "specVolID": "pv-data", "volumeHandle": "handle-data"}),
    );
    [&target, &subpath].into_iter().for_each(|to| mounts::bind(&staging, to));
    let volume = json!({"name": "pv-data", "plugin": "csi", "driver": "disk.example"});
    await_volume(&daemon, &staging, &volume);
    await_volume(
        &daemon,
        &subpath,
        &json!({"name": "pv-data", "plugin": null, "driver": "disk.example"}),
    );
    await_volume(&daemon, &junk, &json!({"name": "pv-junk", "plugin": "csi"}));

    [&subpath, &target, &staging].into_iter().for_each(mounts::unmount);
    let removed = daemon.wait_for("mount.removed", |event| event["mount"]["target"] == *staging);
    assert_eq!(removed["volume"], volume);
}

#[test]
fn the_api_server_gives_the_claim_of_each_kind_of_volume() {
    let sandbox = Sandbox::enter();
    let api = ApiServer::start(&sandbox);
    let mut web = pod(1, &["data", "late", "../../x", &"x".repeat(65_470)]);
    web["spec"]["volumes"].as_array_mut().unwrap().extend([
        json!({"name": "scratch", "ephemeral": {"volumeClaimTemplate": {}}}),
        json!({"name": "pv-inline", "csi": {"driver": "secrets.example"}}),
        json!({"name": "pv-data", "emptyDir": {}}),
    ]);
    ["data", "web-1-scratch"].into_iter().for_each(|claim| api.bind(claim));
    let mut daemon = start(&sandbox, &api, &[]);
    api.put_pod(web);
    let of_claim = |claim: &str| {
        let name = format!("pv-{claim}");
        json!({"name": name, "plugin": "csi", "driver": "disk.example", "claim": claim})
    };
    let in_pod = |path: &str| sandbox.dir(&format!("kubelet/pods/{}/{path}", pod_uid(1)));
    let raw =
        format!("kubelet/plugins/kubernetes.io/csi/volumeDevices/publish/pv-data/{}", pod_uid(1));
    for (target, volume) in [
        (published(&sandbox, 1, "data"), of_claim("data")),
        (staged(&sandbox, "data"), of_claim("data")),
        (sandbox.dir(&raw), of_claim("data")),
        (published(&sandbox, 1, "web-1-scratch"), of_claim("web-1-scratch")),
        (
            published(&sandbox, 1, "inline"),
            json!({"name": "pv-inline", "plugin": "csi", "driver": "secrets.example"}),
        ),
        (
            in_pod("volumes/kubernetes.io~empty-dir/pv-data"),
            json!({"name": "pv-data", "plugin": "empty-dir"}),
        ),
    ] {
        mounts::tmpfs(&target);
        await_volume(&daemon, &target, &volume);
    }
    let late = published(&sandbox, 1, "late");
    mounts::tmpfs(&late);
    api.bind("late");
    await_volume(&daemon, &late, &of_claim("late"));

    // A pod that is deleted by force has gone from the API server before its volumes are unmounted.
    api.delete_pod(1);
    api.put_pod(pod(2, &["data"]));
    let next = published(&sandbox, 2, "data");
    mounts::tmpfs(&next);
    await_volume(&daemon, &next, &of_claim("data"));
    mounts::unmount(&late);
    let removed = daemon.wait_for("mount.removed", |event| event["mount"]["target"] == *late);
    assert_eq!((&removed["pod"]["name"], &removed["volume"]), (&json!("web-1"), &of_claim("late")));

    for request in api.requests() {
        assert!(request.method == "GET" && !request.path.contains(".."), "{request:?}");
        let is_narrow = request.path.contains("fieldSelector=spec.nodeName%3Dnode-1");
        assert_eq!(is_narrow, request.path.starts_with("/api/v1/pods"), "{request:?}");
    }
}

#[test]
fn a_pod_is_named_while_its_first_mount_is_stuck() {
    let sandbox = Sandbox::enter();
    let api = ApiServer::start(&sandbox);
    api.bind("data");
    api.put_pod(pod(1, &["data"]));
    let mut daemon = start(&sandbox, &api, &["--stuck-after", "300ms"]);
    let known = staged(&sandbox, "data");
    let hung = sandbox.path("hung");
    mounts::tmpfs(&known);
    await_volume(
        &daemon,
        &known,
        &json!({"name": "pv-data", "plugin": "csi", "driver": "disk.example", "claim": "data"}),
    );
    mounts::unmount(&known);
    let server = Fuse::mount(&hung);
    server.stop_reading();
    let web = json!({"uid": pod_uid(1), "name": "web-1", "namespace": "shop"});
    for target in [published(&sandbox, 1, "data"), known] {
        let source = format!("{hung}/dir");
        let to = target.clone();
        std::thread::spawn(move || rustix::mount::mount_bind(source, to));
        let alert = raised(&mut daemon, "call_stuck", |alert| alert["target"] == *target);
        assert_eq!(
            (&alert["alert"]["pods"], &alert["volume"]["claim"]),
            (&json!([web]), &json!("data"))
        );
    }
    server.resume();
}
