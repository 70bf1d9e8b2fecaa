//! The kubectl plugin's `doctor` on a large simulated cluster.

use std::{env, fs, path::PathBuf, time::Instant};

use mountscope_testing::cluster::{SimulatedCluster, finding, pod, reports, with_cause};
use mountscope_tests::Sandbox;
use serde_json::json;

use crate::report::{Samples, at_most, heading};

const NODES: usize = 1000;
const PODS_ON_A_NODE: usize = 30;

pub fn run(sandbox: &Sandbox, rounds: usize) {
    heading(
        "`kubectl mountscope doctor`, with 1,000 nodes that each answer in 0.5 s and have 30 hung pods",
    );
    let plugin =
        PathBuf::from(env::var_os("MOUNTSCOPE_PLUGIN").expect("MOUNTSCOPE_PLUGIN is not set"));
    let mut cluster = SimulatedCluster::default();
    // Most of a real node's object is its list of images, of which kubelet reports 50.
    let images = vec![json!({"names": ["x".repeat(120), "x".repeat(60)], "sizeBytes": 1}); 50];
    for node in 0..NODES {
        let hung = |number| {
            let mut hung = finding("unresponsive", &[pod("shop", &format!("web-{node}-{number}"))]);
            hung["message"] = "x".repeat(200).into();
            hung["targets"] = json!([format!("/{}", "x".repeat(135))]);
            with_cause(hung, "nfs_server", "10.0.0.5", "2026-03-01T19:00:00Z")
        };
        let findings = Vec::from_iter((0..PODS_ON_A_NODE).map(hung));
        cluster.add_node(&format!("node-{node}"), &format!("sleep 0.5\n{}", reports(&findings)));
        cluster.nodes[node]["status"] = json!({"images": images});
    }
    cluster.publish();
    let memory = sandbox.path("memory");
    let mut seconds = Samples::default();
    let mut mebibytes = Samples::default();
    for _ in 0..rounds {
        let mut timed = cluster.plugin("/usr/bin/time".as_ref());
        timed.args(["--quiet", "--format=%M", "--output"]).arg(&memory).arg(&plugin).arg("doctor");
        let began = Instant::now();
        let text = String::from_utf8(timed.output().unwrap().stdout).unwrap();
        seconds.push(began.elapsed().as_secs_f64());
        assert!(text.contains("NFS server 10.0.0.5: 30,000 pods on 1,000 nodes"), "{text}");
        mebibytes
            .push(fs::read_to_string(&memory).unwrap().trim().parse::<f64>().unwrap() / 1024.0);
    }
    at_most("seconds", seconds.show("by the clock", "s"), 30.0);
    at_most("MiB", mebibytes.show("the peak of its resident memory", "MiB"), 100.0);
}
