//! What the API server's word allows `fix` to do, and the Events that it writes.

use mountscope_tests::{
    Sandbox,
    cluster::{ApiServer, pod},
    container::{Container, alone, impersonate},
    eventually,
    fuse::Fuse,
    mounts,
};
use serde_json::Value;

use super::{published, start};
use crate::{
    diagnosis::support::Running,
    fixing::{assert_fix, detach},
};

#[test]
fn a_claim_is_repaired_by_its_name_and_only_a_pod_that_has_gone_is_unmounted_without_force() {
    alone(|| {
        let sandbox = Sandbox::enter();
        let api = ApiServer::start(&sandbox);
        let mut finished = pod(3, &[]);
        finished["status"]["phase"] = "Succeeded".into();
        ["data", "other"].into_iter().for_each(|claim| api.bind(claim));
        [pod(1, &["data"]), pod(2, &["other"]), finished]
            .into_iter()
            .for_each(|pod| api.put_pod(pod));
        let [data, other, ended, gone] = [(1, "data"), (2, "other"), (3, "a"), (4, "b")]
            .map(|(pod, claim)| published(&sandbox, pod, claim));
        [&ended, &gone].into_iter().for_each(mounts::tmpfs);
        let mut server = Fuse::mount(&data);
        mounts::bind(&data, &other);
        let containers =
            [&data, &other].map(|volume| Container::runc(&sandbox, &[(volume, "/data")]));
        let _kubelet =
            Running(impersonate(&sandbox, "kubelet", &["--root-dir", &sandbox.path("kubelet")]));
        let _daemon = start(&sandbox, &api, &[]);
        let event = |reason: &str, name: &str| -> Value {
            eventually(&format!("{reason} on {name}"), || {
                api.events()
                    .into_iter()
                    .find(|event| event["reason"] == reason && event["regarding"]["name"] == name)
            })
        };
        server.die();
        let note = event("FuseDisconnected", "web-1")["note"].to_string();
        assert!(note.contains("`mountscope fix --pod shop/web-1`"), "{note}");

        [&data, &other].iter().for_each(|target| detach(target));
        let _server = Fuse::mount(&data);
        mounts::bind(&data, &other);
        let report = assert_fix(&sandbox, &["--pvc", "data", "--yes"], 0, &["rebind done"]);
        assert_eq!(report["actions"][0]["pods"][0]["name"], "web-1");
        assert_eq!(
            containers.each_ref().map(|container| container.can("stat -f /data")),
            [true, false]
        );
        for name in ["web-1", "data"] {
            assert_eq!(event("RebindDone", name)["type"], "Normal");
        }
        assert_fix(&sandbox, &["--yes"], 32, &["rebind done", "unmount done", "unmount refused"]);
        assert_eq!([&ended, &gone].map(|target| mounts::lines_at(target).len()), [1, 0]);
    });
}
