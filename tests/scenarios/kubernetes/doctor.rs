//! What `doctor` makes of the API server's knowledge.

use mountscope_tests::{
    Sandbox,
    cluster::{ApiServer, Mood, pod},
    container::{alone, impersonate},
    fuse::Fuse,
    mounts, wait_until,
};
use serde_json::{Value, json};

use super::{await_volume, published, staged, start};
use crate::diagnosis::support::{Running, doctor, list};

#[test]
fn findings_name_the_claim_and_a_pod_that_is_starting_is_no_orphan() {
    alone(|| {
        let sandbox = Sandbox::enter();
        let api = ApiServer::start(&sandbox);
        ["removed", "dead"].into_iter().for_each(|claim| api.bind(claim));
        let (mut starting, mut finished) = (pod(2, &[]), pod(3, &[]));
        starting["status"]["containerStatuses"][0]["state"] = json!({"waiting": {}});
        finished["status"]["phase"] = json!("Succeeded");
        [pod(1, &["removed", "dead"]), starting, finished]
            .into_iter()
            .for_each(|it| api.put_pod(it));
        // The API server does not have the pod 4. Without it, only the pod 2 would look like an orphan.
        let [removed, started, ended, unknown] = [(1, "removed"), (2, "a"), (3, "b"), (4, "c")]
            .map(|(pod, claim)| published(&sandbox, pod, claim));
        [&started, &ended, &unknown].into_iter().for_each(mounts::tmpfs);
        std::fs::create_dir_all(format!("{started}/../../../../containers/app")).unwrap();
        std::fs::remove_dir_all(removed.strip_suffix("/mount").unwrap()).unwrap();
        let (dead, staging) = (published(&sandbox, 1, "dead"), staged(&sandbox, "dead"));
        mounts::tmpfs(&dead);
        let mut server = Fuse::mount(&staging);
        let _kubelet =
            Running(impersonate(&sandbox, "kubelet", &["--root-dir", &sandbox.path("kubelet")]));
        let daemon = start(&sandbox, &api, &[]);
        let other = staged(&sandbox, "removed");
        mounts::tmpfs(&other);
        for (claim, path) in [("dead", &staging), ("removed", &other)] {
            let name = format!("pv-{claim}");
            let volume =
                json!({"name": name, "plugin": "csi", "driver": "disk.example", "claim": claim});
            await_volume(&daemon, path, &volume);
        }
        server.die();

        let summary = || -> Value {
            let finding = |it: &Value| {
                json!([it["kind"], it["targets"], it["pods"][0]["name"], it["claims"][0]["name"]])
            };
            list(&doctor(&sandbox, &[]).1["findings"]).iter().map(finding).collect()
        };
        let disconnected = json!(["disconnected", [staging], "web-1", "dead"]);
        let expected = json!([
            disconnected,
            ["unbacked", [removed], "web-1", "removed"],
            ["orphaned", [ended], "web-3", null],
            ["orphaned", [unknown], null, null],
        ]);
        assert_eq!(summary(), expected);
        let text = String::from_utf8(sandbox.run(&["doctor"]).stdout).unwrap();
        assert!(text.contains("Pods       shop/web-1\n  Claims     shop/dead\n"), "{text}");

        api.turn(Mood::Down);
        wait_until("the outage to be noticed", || daemon.feature("kubernetes")["on"] == false);
        assert_eq!(summary(), json!([disconnected, ["orphaned", [started], "web-2", null]]));
    });
}
