//! The commands that are about one pod or claim.

use mountscope_testing::cluster::{SimulatedCluster, exits, finding, pod, prints};
use serde_json::{Value, json};

use crate::{execs, run};

fn object(name: &str, node: Option<&str>, claim: &str) -> Value {
    json!({
        "metadata": {"name": name, "namespace": "shop", "uid": format!("uid-{name}")},
        "spec": {"nodeName": node, "volumes": [{"name": "v", "persistentVolumeClaim": {"claimName": claim}}]},
    })
}

/// The claim `data` is used on the nodes a and b, and has been on c.
fn cluster(a: &str, b: &str) -> SimulatedCluster {
    let mut cluster = SimulatedCluster::default();
    for (node, script) in [("a", a), ("b", b), ("c", a)] {
        cluster.add_node(node, script);
    }
    cluster.publish();
    let mut pods = [
        object("db", Some("a"), "data"),
        object("web", Some("b"), "data"),
        object("job", Some("c"), "data"),
        object("other", Some("c"), "logs"),
    ];
    pods[2]["status"] = json!({"phase": "Succeeded"});
    cluster.on_get("pods -o json -n shop", &prints(&json!({"items": pods})));
    cluster.on_get("pod db -o json -n shop", &prints(&pods[0]));
    let claim = json!({"metadata": {"name": "data", "namespace": "shop"}, "spec": {"volumeName": "pv-data"}});
    cluster.on_get("pvc data -o json -n shop", &prints(&claim));
    cluster
}

fn explains(volumes: &[Value], findings: &[Value]) -> String {
    let pod = pod("shop", "web");
    prints(
        &json!({"pod": pod, "volumes": volumes, "findings": findings, "unchecked": [], "complete": true}),
    )
}

fn fixes(result: &str) -> String {
    let action = json!({
        "action": "rebind", "finding": "stale", "targets": [], "containers": [], "pods": [], "claims": [],
        "needs_force": false, "result": result, "message": "", "holders": [],
    });
    prints(&json!({"actions": [action], "left": [], "unchecked": []}))
}

#[test]
fn a_claim_is_asked_about_where_its_pods_run_and_the_sick_node_comes_first() {
    let cluster = cluster(&explains(&[], &[]), &explains(&[], &[finding("stale", &[])]));
    assert!(run(&cluster, "why pvc data -n shop").stdout.starts_with("Node b\n"));
    let asked = ["a", "b"].map(|node| {
        format!(
            "exec -n mountscope agent-{node} -c mountscope -- mountscope why --json --pvc shop/data"
        )
    });
    assert_eq!(execs(&cluster), asked);
}

#[test]
fn an_agent_of_the_first_release_explains_a_claim_through_its_pod() {
    let volume = |name: &str| {
        json!({
            "path": format!("/mnt/{name}"), "health": "ok", "holders": [], "elsewhere": [], "complete": true,
            "seq": 1, "stale": false, "volume": {"name": format!("pv-{name}")},
        })
    };
    let mut of_logs = finding("full", &[]);
    of_logs["targets"] = json!(["/mnt/logs"]);
    let answer = explains(&[volume("logs"), volume("data")], &[of_logs, finding("stale", &[])]);
    let old =
        format!("if [ $3 = --pvc ]; then\n{}fi\n{answer}", exits(2, "error: unexpected argument"));
    let answer = run(&cluster(&old, &old), "why pvc/shop/data --node b --json").json();
    let report = &answer["nodes"][0]["report"];
    let only = |list: &str, member: &str| {
        Vec::from_iter(report[list].as_array().unwrap().iter().map(|item| item[member].clone()))
    };
    assert_eq!(only("volumes", "path"), ["/mnt/data"]);
    assert_eq!(only("findings", "kind"), ["stale"]);
}

#[test]
fn a_pod_whose_name_the_agent_has_not_learnt_is_asked_about_by_its_uid() {
    let unknown = exits(1, "mountscope: no pod shop/db is known here");
    let script = format!("if [ $4 != uid-db ]; then\n{unknown}fi\n{}", explains(&[], &[]));
    run(&cluster(&script, ""), "why pod/db -n shop").assert_prints(0, "Node a\n");
    run(&cluster(&unknown, ""), "fix pod/db -n shop").assert_refuses("its agent says that no pod");
    run(&cluster(&script, ""), "why pod/db -n shop")
        .assert_prints(0, "Only the nodes that have its pods now");
    run(&cluster(&unknown, ""), "why pod/db -n shop")
        .assert_refuses("no pod shop/db is known here");
}

#[test]
fn a_name_that_leads_to_no_node_says_why() {
    let cluster = cluster("", "");
    let mut pending = object("new", None, "data");
    pending["status"] =
        json!({"conditions": [{"type": "PodScheduled", "status": "False", "message": "no disk"}]});
    cluster.on_get("pod new -o json -n shop", &prints(&pending));
    run(&cluster, "why pod/new -n shop").assert_refuses("has no node yet (no disk)");
    cluster.on_get(
        "pvc idle -o json -n shop",
        &prints(&json!({"metadata": {"name": "idle", "namespace": "shop"}})),
    );
    run(&cluster, "why pvc/idle -n shop").assert_refuses("no pod uses the claim shop/idle");
    let twice = ["blog", "shop"]
        .map(|namespace| json!({"metadata": {"name": "db", "namespace": namespace}}));
    cluster.on_get(
        "pod --field-selector metadata.name=db -o json -A",
        &prints(&json!({"items": twice})),
    );
    run(&cluster, "fix pod/db -A --yes").assert_refuses("one of blog, shop");
    run(&cluster, "fix pod/shop/db -n blog --yes").assert_refuses("give only one");
    assert_eq!(execs(&cluster), [""; 0]);
}

#[test]
fn a_pod_that_has_gone_is_fixed_only_with_its_namespace_and_its_node() {
    let cluster = cluster(&fixes("done"), "");
    run(&cluster, "fix pod/gone --node c --yes").assert_refuses("give both -n and --node");
    run(&cluster, "fix pod/gone -n shop --yes").assert_refuses("give both -n and --node");
    run(&cluster, "fix pod/gone -n shop --node c --yes").assert_prints(0, "rebind done");
    let expected =
        "exec -n mountscope agent-c -c mountscope -- mountscope fix --json --yes --pod shop/gone";
    assert_eq!(execs(&cluster), [expected]);
}

#[test]
fn fix_succeeds_only_if_every_node_has_said_done() {
    let planned = cluster(&fixes("planned"), "");
    let outcome = run(&planned, "fix pod/db -n shop --json");
    assert_eq!((outcome.code, &outcome.json()["actions"][0]["node"]), (32, &json!("a")));
    assert!(!execs(&planned)[0].contains("--yes") && !execs(&planned)[0].contains("--force"));
    let broken = cluster(&fixes("done"), "echo 'error: connection reset' >&2; exit 1");
    run(&broken, "fix pvc/data -n shop --yes")
        .assert_prints(32, "- b: connection reset. The repair may have been made");
    run(&cluster(&fixes("done"), &fixes("done")), "fix pvc/data -n shop --yes")
        .assert_prints(0, "Node b\nrebind done");
}
