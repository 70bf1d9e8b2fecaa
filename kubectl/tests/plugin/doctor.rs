//! The commands that ask every node.

use std::{fs, os::unix::fs::PermissionsExt, process::Command};

use mountscope_testing::cluster::{
    SimulatedCluster, exits, finding, pod, prints, reports, with_cause,
};
use serde_json::{Value, json};

use crate::{execs, run};

#[test]
fn one_server_is_one_row_while_disks_and_loopback_servers_stay_apart() {
    let mut cluster = SimulatedCluster::default();
    for (node, hour) in [("a", 12), ("b", 10), ("c", 11)] {
        let since = format!("2026-03-01T{hour}:00:00Z");
        let of = |kind, name: &str| finding(kind, &[pod("shop", &format!("{name}-{node}"))]);
        let mut findings = vec![
            with_cause(of("unresponsive", "web"), "nfs_server", "10.0.0.5", &since),
            with_cause(of("unresponsive", "api"), "nfs_server", "10.0.0.5", &since),
        ];
        if node != "c" {
            findings.push(with_cause(of("failed", "db"), "scsi", "/dev/sdb", &since));
            findings.push(with_cause(of("stale", "efs"), "nfs_server", "127.0.0.1", &since));
        }
        cluster.add_node(node, &reports(&findings));
    }
    cluster.add_node("first-release", &reports(&[finding("full", &[])]));
    cluster.add_node("well", &reports(&[]));
    cluster.publish();
    let outcome = run(&cluster, "doctor");
    let expected = [
        "a|shop/db-a|-|failed: SCSI disk /dev/sdb|2026-03-01 12:00:00 UTC",
        "b|shop/db-b|-|failed: SCSI disk /dev/sdb|2026-03-01 10:00:00 UTC",
        "a +2|shop/api-a +5|-|unresponsive: NFS server 10.0.0.5: 6 pods on 3 nodes|2026-03-01 10:00:00 UTC",
        "a|shop/efs-a|-|stale: NFS server 127.0.0.1|2026-03-01 12:00:00 UTC",
        "b|shop/efs-b|-|stale: NFS server 127.0.0.1|2026-03-01 10:00:00 UTC",
        "first-release|-|-|full: /mnt/data|-",
    ];
    assert_eq!(outcome.rows(), expected);
    outcome.assert_prints(32, "6 problems. Looked at 50 mounts on 5 nodes.");
    run(&cluster, "doctor --node well")
        .assert_prints(0, "Nothing is wrong. Looked at 10 mounts on 1 node.");
    run(&cluster, "doctor --node wel").assert_refuses("no node wel");
}

#[test]
fn nodes_that_do_not_answer_are_named_and_never_pass_for_well() {
    let mut cluster = SimulatedCluster::default();
    cluster.add_node("crashing", &reports(&[]));
    cluster.agents[0]["status"]["containerStatuses"] =
        json!([{"name": "mountscope", "state": {"waiting": {"reason": "CrashLoopBackOff"}}}]);
    cluster.add_node("cut-off", "echo '{\"complete\": tr'; exit 0");
    cluster.add_node("endless", "exec yes");
    cluster.add_node("unreachable", "echo 'Error from server: error dialing backend' >&2; exit 1");
    cluster.add_node("well", &reports(&[]));
    cluster.nodes.push(json!({"metadata": {"name": "bare"}}));
    cluster
        .nodes
        .push(json!({"metadata": {"name": "windows", "labels": {"kubernetes.io/os": "windows"}}}));
    cluster.publish();
    let outcome = run(&cluster, "doctor --json");
    assert_eq!(outcome.code, 33);
    let answer = outcome.json();
    assert_eq!(answer["nodes"].as_array().unwrap().len(), 1);
    assert_eq!(answer["nodes"][0]["report"]["checked"]["mounts"], 10);
    let expected = [
        ("bare", "it has no agent"),
        ("crashing", "CrashLoopBackOff"),
        ("cut-off", "cannot be understood"),
        ("endless", "limit of 64 MiB"),
        ("unreachable", "error dialing backend"),
    ];
    assert_eq!(answer["silent"].as_array().unwrap().len(), expected.len(), "{answer}");
    for (silent, (node, words)) in answer["silent"].as_array().unwrap().iter().zip(expected) {
        assert!(
            silent["node"] == node && silent["reason"].as_str().unwrap().contains(words),
            "{silent}"
        );
    }
    run(&cluster, "doctor").assert_prints(33, "- bare: it has no agent");
}

#[test]
fn a_kubectl_that_hangs_is_killed() {
    let mut cluster = SimulatedCluster::default();
    cluster.add_node("hung", "echo $$ >pid; exec sleep 600");
    cluster.nodes[0]["status"] = json!({"conditions": [{"type": "Ready", "status": "Unknown"}]});
    cluster.publish();
    run(&cluster, "doctor --timeout 2s")
        .assert_prints(33, "- hung: it is NotReady, and no answer came in 2.00s");
    let pid = fs::read_to_string(cluster.path().join("pid")).unwrap();
    assert!(!fs::exists(format!("/proc/{}", pid.trim())).unwrap());
}

#[test]
fn nodes_are_asked_at_the_same_time() {
    let mut cluster = SimulatedCluster::default();
    // Opening a pipe waits until its other end is opened.
    assert!(Command::new("mkfifo").arg(cluster.path().join("pipe")).status().unwrap().success());
    cluster.add_node("reader", &format!(": <pipe\n{}", reports(&[])));
    cluster.add_node("writer", &format!(": >pipe\n{}", reports(&[])));
    cluster.publish();
    run(&cluster, "doctor").assert_prints(0, "on 2 nodes");
}

#[test]
fn a_namespace_keeps_its_own_pods_even_those_known_only_by_uid() {
    let mut cluster = SimulatedCluster::default();
    let findings = [
        finding("stale", &[pod("blog", "web"), pod("shop", "db")]),
        finding("full", &[json!({"uid": "nameless"})]),
        finding("failed", &[pod("blog", "web")]),
        finding("pileup", &[]),
    ];
    cluster.add_node("a", &reports(&findings));
    cluster.publish();
    cluster.on_get(
        "pods -o json -n shop",
        &prints(&json!({"items": [{"metadata": {"uid": "nameless"}, "spec": {"nodeName": "a"}}]})),
    );
    assert_eq!(
        run(&cluster, "doctor -n shop").rows(),
        ["a|shop/db|-|stale|-", "a|nameless|-|full|-"]
    );
    assert!(
        run(&cluster, "doctor -n shop")
            .stderr
            .contains("on a: the node itself has a finding (pileup)")
    );
    cluster.on_get("pods -o json -n shpo", &prints(&json!({"items": []})));
    run(&cluster, "doctor -n shpo").assert_refuses("there is no namespace shpo");
    assert_eq!(run(&cluster, "-n shop doctor -A").rows().len(), 4);
}

#[test]
fn the_context_reaches_every_call_and_every_printed_command_and_text_stays_text() {
    let mut cluster = SimulatedCluster::default();
    let mut hostile = finding("stale", &[pod("shop", "db")]);
    hostile["message"] = "\u{1b}[2J".into();
    cluster.add_node("a", &reports(&[hostile]));
    cluster.add_node("b", &exits(1, "\u{1b}[2J"));
    cluster.publish();
    let outcome = run(&cluster, "doctor --context a;b --kubeconfig file");
    outcome.assert_prints(
        32,
        "kubectl mountscope why pod/db -n shop --node a --context 'a;b' --kubeconfig file\n",
    );
    assert!(!outcome.stdout.contains('\u{1b}'));
    assert!(
        cluster.calls().iter().all(|call| call.starts_with("--context a;b --kubeconfig file "))
    );
}

#[test]
fn agents_are_found_under_any_release_name_and_an_impostor_is_passed_over() {
    let mut cluster = SimulatedCluster::default();
    cluster.add_node("a", &reports(&[]));
    let real = cluster.agents[0].clone();
    cluster.agents[0]["metadata"]["namespace"] = "tenant".into();
    cluster.agents[0]["spec"]["hostPID"] = false.into();
    cluster.publish();
    let labels = json!({"app.kubernetes.io/name": "a-mountscope"});
    let set = json!({"spec": {"template": {"metadata": {"labels": labels}, "spec": real["spec"]}}});
    cluster.on_get("daemonsets -o json -A", &prints(&json!({"items": [set]})));
    cluster.on_get(
        "pods -l app.kubernetes.io/name=a-mountscope -o json -A",
        &prints(&json!({"items": [real]})),
    );
    assert_eq!(run(&cluster, "doctor").code, 0);
    assert_eq!(
        execs(&cluster),
        ["exec -n mountscope agent-a -c mountscope -- mountscope doctor --json"]
    );
}

#[test]
fn the_bundle_of_a_large_cluster_is_private_and_has_the_sick_nodes() {
    let mut cluster = SimulatedCluster::default();
    for number in 0..21 {
        cluster.add_node(&format!("well-{number}"), &reports(&[]));
    }
    cluster.add_node(
        "sick",
        &format!("[ $1 = doctor ] || exec echo $1\n{}", reports(&[finding("full", &[])])),
    );
    cluster.publish();
    run(&cluster, "doctor --bundle nowhere/b.tar.gz").assert_refuses("is no directory");
    assert_eq!(run(&cluster, "doctor --bundle b.tar.gz").code, 32);
    let file = cluster.path().join("b.tar.gz");
    assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    let tar = |arguments: &[&str]| {
        String::from_utf8(
            Command::new("tar").arg("-f").arg(&file).args(arguments).output().unwrap().stdout,
        )
        .unwrap()
    };
    assert_eq!(tar(&["-t"]).lines().count(), 6);
    assert_eq!(tar(&["-xO", "mountscope-bundle/nodes/sick/events.jsonl"]), "trace\n");
}

#[test]
fn volumes_and_blocked_put_the_worst_first_and_name_agents_that_are_too_old() {
    let answers = |health: &str, seconds: u64| {
        let volume = json!({
            "targets": ["/data"], "dev": "8:0", "fstype": "ext4", "pods": [], "claims": [], "shared": false,
            "health": health, "sampled": false,
        });
        let task = json!({
            "process": {"pid": 1}, "during": "syscall", "dev": "8:0", "fstype": "ext4",
            "age_ns": seconds * 1_000_000_000, "killable": false, "dying": false, "certain": true,
        });
        prints(&json!({
            "period_ns": 1, "volumes": [volume], "complete": true, "unchecked": [], "whole_node": true, "tasks": [task],
        }))
    };
    let mut cluster = SimulatedCluster::default();
    cluster.add_node("a", &answers("ok", 5));
    cluster.add_node("b", &answers("failed", 2));
    cluster.add_node("c", &answers("slow", 9));
    cluster.add_node("old", &exits(2, "error: unrecognized subcommand"));
    cluster.publish();
    let nodes = |rows: &Value| {
        String::from_iter(rows.as_array().unwrap().iter().map(|row| row["node"].as_str().unwrap()))
    };
    assert_eq!(nodes(&run(&cluster, "volumes --json").json()["volumes"]), "bca");
    let blocked = run(&cluster, "blocked --json").json();
    assert_eq!((&*nodes(&blocked["tasks"]), &blocked["complete"]), ("cab", &json!(false)));
    let text = run(&cluster, "volumes");
    assert!(text.rows()[0].starts_with("b|/data|-|ext4|failed"), "{}", text.stdout);
    text.assert_prints(0, "- old: its agent is of an earlier release");
    run(&cluster, "blocked --node old").assert_refuses("upgrade it");
}

#[test]
fn a_namespace_keeps_the_threads_of_the_host_that_wait_for_its_volumes() {
    let [ours, other] = ["1", "2"].map(|digit| digit.repeat(32));
    let task = |pid: u32, target: String, claim: &str| {
        json!({
            "process": {"pid": pid}, "during": "syscall", "dev": "8:0", "fstype": "ext4", "target": target,
            "volume": {"claim": claim}, "age_ns": 1, "killable": false, "dying": false, "certain": true,
        })
    };
    let tasks = [
        task(1, format!("/pods/{ours}/mount"), "data"),
        task(2, format!("/pods/{other}/mount"), "data"),
        task(3, "/globalmount".to_owned(), "data"),
        task(4, "/globalmount".to_owned(), "logs"),
    ];
    let mut cluster = SimulatedCluster::default();
    cluster.add_node(
        "a",
        &prints(&json!({"complete": true, "unchecked": [], "whole_node": true, "tasks": tasks})),
    );
    cluster.publish();
    let volume = json!({"persistentVolumeClaim": {"claimName": "data"}});
    let pod = json!({"metadata": {"uid": ours}, "spec": {"volumes": [volume]}});
    cluster.on_get("pods -o json -n shop", &prints(&json!({"items": [pod]})));
    let answer = run(&cluster, "blocked -n shop -o json").json();
    assert_eq!(
        Vec::from_iter(
            answer["tasks"].as_array().unwrap().iter().map(|task| &task["process"]["pid"])
        ),
        [1, 3]
    );
}

#[test]
fn an_agent_that_works_without_its_daemon_is_named() {
    let mut cluster = SimulatedCluster::default();
    let report =
        reports(&[with_cause(finding("failed", &[]), "scsi", "/dev/sdb", "2026-03-01T19:00:00Z")]);
    let report = report.replace(r#""mounts""#, r#""watched_ns": 1, "mounts""#);
    cluster.add_node(
        "a",
        &format!("echo 'mountscope: no daemon listens; working without it' >&2\n{report}"),
    );
    cluster.publish();
    let outcome = run(&cluster, "doctor");
    assert_eq!(outcome.stderr, "mountscope: on a: no daemon listens; working without it\n");
    outcome.assert_prints(32, "before 2026-03-01 19:00:00 UTC");
}
