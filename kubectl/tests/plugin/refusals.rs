//! Whatever keeps the plugin from asking gets one sentence that says what to do.

use mountscope_testing::cluster::{AGENTS, SimulatedCluster, prints, reports};
use serde_json::json;

use crate::{execs, run};

const FORBIDDEN: &str = "echo 'Error from server (Forbidden): it is forbidden' >&2; exit 1";

#[test]
fn a_missing_kubectl() {
    let cluster = SimulatedCluster::default();
    for command in ["doctor", "why pod/db", "volumes", "fix pvc/data"] {
        run(&cluster, &format!("{command} --kubectl no-such-program"))
            .assert_refuses("install kubectl");
    }
}

#[test]
fn a_cluster_that_is_out_of_reach_or_has_no_agent() {
    let mut cluster = SimulatedCluster::default();
    cluster.add_node("a", "");
    cluster.agents.clear();
    cluster.publish();
    run(&cluster, "doctor").assert_refuses("helm install");
    let template = json!({"spec": {"containers": [{"name": "mountscope"}]}});
    let set = json!({"metadata": {"namespace": "a", "name": "b"}, "spec": {"template": template}});
    cluster.on_get("daemonsets -o json -A", &prints(&json!({"items": [set]})));
    run(&cluster, "doctor").assert_refuses("`kubectl -n a describe daemonset b`");
    cluster.on_get(AGENTS, FORBIDDEN);
    run(&cluster, "doctor").assert_refuses("--agent-namespace");
    cluster.on_get(
        "nodes -o json",
        "echo 'E0101 retrying' >&2; echo 'The connection was refused' >&2; exit 1",
    );
    run(&cluster, "doctor")
        .assert_refuses("check its context and its login (The connection was refused)");
}

#[test]
fn a_refused_exec_is_not_tried_on_every_node() {
    let mut cluster = SimulatedCluster::default();
    for number in 0..200 {
        cluster.add_node(&format!("node-{number}"), FORBIDDEN);
    }
    cluster.publish();
    run(&cluster, "doctor --parallel 2")
        .assert_refuses("`create` on pods/exec in the namespace mountscope");
    assert!(execs(&cluster).len() < 200);
}

#[test]
fn a_refusal_of_some_nodes_leaves_the_others() {
    let mut cluster = SimulatedCluster::default();
    cluster.add_node("closed", FORBIDDEN);
    cluster.add_node("open", &reports(&[]));
    cluster.publish();
    run(&cluster, "doctor").assert_prints(33, "- closed: you may not exec");
}

#[test]
fn a_name_cannot_become_a_flag_of_kubectl() {
    let cluster = SimulatedCluster::default();
    run(&cluster, "fix pod/--all").assert_refuses("is no name");
    run(&cluster, "why db").assert_refuses("write pod/NAME or pvc/NAME");
}
