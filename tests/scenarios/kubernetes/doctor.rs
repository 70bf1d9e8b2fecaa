//! What `doctor` makes of the API server's knowledge.

use mountscope_tests::{
    Sandbox,
    cgroups::NodeCgroups,
    cluster::{ApiServer, Behaviour, pod, pod_uid},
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
        let mut starting = pod(2, &[]);
        let mut finished = pod(3, &[]);
        starting["status"]["containerStatuses"][0]["state"] = json!({"waiting": {}});
        finished["status"]["phase"] = json!("Succeeded");
        [pod(1, &["removed", "dead"]), starting, finished]
            .into_iter()
            .for_each(|pod| api.put_pod(pod));
        // The API server does not have the pod 4. Without it, only the pod 2 would look like an orphan.
        let [removed, started, ended, unknown] = [(1, "removed"), (2, "a"), (3, "b"), (4, "c")]
            .map(|(pod, claim)| published(&sandbox, pod, claim));
        [&started, &ended, &unknown].into_iter().for_each(mounts::tmpfs);
        std::fs::create_dir_all(format!("{started}/../../../../containers/app")).unwrap();
        std::fs::remove_dir_all(removed.strip_suffix("/mount").unwrap()).unwrap();
        // kubelet keeps the cgroup of a pod that still has a volume, so the API server's word comes first.
        let node = NodeCgroups::enter();
        for (node, number) in node.iter().flat_map(|node| [(node, 3), (node, 4)]) {
            node.make(&format!("kubepods/pod{}", pod_uid(number)));
        }
        let dead = published(&sandbox, 1, "dead");
        let staging = staged(&sandbox, "dead");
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
            let summarise = |finding: &Value| {
                json!([
                    finding["kind"],
                    finding["targets"],
                    finding["pods"][0]["name"],
                    finding["claims"][0]["name"]
                ])
            };
            list(&doctor(&sandbox, &[]).1["findings"]).iter().map(summarise).collect()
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

        api.set_behaviour(Behaviour::Down);
        wait_until("the outage to be noticed", || daemon.feature("kubernetes")["on"] == false);
        assert_eq!(summary(), json!([disconnected, ["orphaned", [started], "web-2", null]]));
    });
}
