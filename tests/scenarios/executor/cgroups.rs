//! What becomes of workers and of helpers' servers when the daemon's cgroup is killed.

use std::fs;

use mountscope_tests::{
    Sandbox, cgroups::NodeCgroups, container::alone, eventually, fuse::Fuse, host, processes,
    wait_until,
};
use serde_json::{Value, json};

use super::rig::{Rig, drains, end, of_type, tmpfs, workers};

const POD: &str = "kubepods/daemon";
const WORKERS: &str = "mountscope-workers";

fn sandbox_with_cgroups() -> Option<(Sandbox, NodeCgroups)> {
    let sandbox = Sandbox::enter();
    let node = NodeCgroups::enter();
    if !host::can_run(node.is_some(), "a mounted cgroup filesystem") {
        return None;
    }
    node.map(|node| (sandbox, node))
}

/// Starts the daemon with its default settings in `cgroup`. `wrapper` runs it once it is in there.
fn start_in(sandbox: Sandbox, node: &NodeCgroups, cgroup: &str, wrapper: &str) -> Rig {
    node.make(cgroup);
    let join = node.script_to_join(cgroup);
    let script = format!("{join}unset MOUNTSCOPE_SHARE_CGROUP\nexec {wrapper} \"$@\"");
    Rig::start_in(sandbox, &["sh", "-ec", &script, "sh"])
}

fn feature(rig: &Rig) -> Option<Value> {
    let status = rig.daemon.status();
    let features = status["features"].as_array().unwrap();
    features.iter().find(|feature| feature["name"] == "worker_cgroup").cloned()
}

#[track_caller]
fn assert_works_on_but_reports(rig: &Rig, cause: &str) {
    rig.assert_others_go_on();
    let feature = eventually("status to have the feature", || feature(rig));
    assert_eq!(feature["on"], false);
    assert!(feature["reason"].as_str().unwrap().contains(cause), "{feature}");
}

#[test]
fn the_daemons_cgroup_can_be_removed_while_a_server_runs_and_a_worker_is_stuck() {
    let Some((sandbox, node)) = sandbox_with_cgroups() else { return };
    let rig = start_in(sandbox, &node, POD, "");
    let source = rig.sandbox.dir("source");
    let remote = rig.path("served");
    assert!(rig.changes(&json!({"source": source, "target": remote, "fstype": "fuse.bindfs"})));
    let hung = Fuse::mount(rig.path("hung"));
    hung.withhold_answers();
    let _pending = rig.begin("mount", &tmpfs(&rig.path("hung/dir/target")));
    wait_until("a worker to be stuck", || hung.withheld() > 0);
    rig.assert_others_go_on();
    let before = workers(&rig.daemon);
    let alive = || before.iter().filter(|worker| processes::is_alive(**worker)).count();
    let reported = feature(&rig);

    node.destroy(POD);
    fs::write(format!("{remote}/file"), "data").unwrap();
    assert_eq!(fs::read(format!("{source}/file")).unwrap(), b"data");
    wait_until("the idle workers to die with the daemon", || alive() < before.len());
    assert!(before.iter().any(|worker| node.has(WORKERS, *worker)));
    hung.resume();
    wait_until("the stuck worker to die", || alive() == 0);
    assert_eq!(reported.unwrap()["on"], true);
    assert!(!rig.daemon.log().contains("worker_cgroup is off"), "{}", rig.daemon.log());
}

#[test]
fn what_a_helper_leaves_keeps_none_of_a_containers_cgroups_or_namespaces() {
    alone(|| {
        let Some((sandbox, node)) = sandbox_with_cgroups() else { return };
        let host = format!("/proc/{}/ns/mnt", nix::unistd::gettid());
        let wrapper = format!("env MOUNTSCOPE_MOUNT_NS={host} unshare --cgroup --mount");
        let rig = start_in(sandbox, &node, POD, &wrapper);
        rig.helper("served", "land; hold never & echo $! >$OWN/server");
        rig.mount(&of_type("served", &rig.path("target"))).expect(200);
        assert!(node.has(POD, rig.daemon.pid()));
        let server = rig.helper_output("server").parse().unwrap();
        let drain = eventually("the drain", || drains(&rig.daemon).pop());
        let link = |path: &str| fs::read_link(path).unwrap();
        for pid in [server, drain] {
            assert!(node.has(WORKERS, pid));
            assert_eq!(link(&format!("/proc/{pid}/ns/cgroup")), link("/proc/1/ns/cgroup"));
            wait_until("it to be in the host's mount namespace", || {
                link(&format!("/proc/{pid}/ns/mnt")) == link(&host)
            });
        }
    });
}

#[test]
fn the_workers_cgroup_is_made_again_and_status_follows_a_failure() {
    let Some((sandbox, node)) = sandbox_with_cgroups() else { return };
    let rig = start_in(sandbox, &node, POD, "");
    let is_on = || feature(&rig).is_some_and(|feature| feature["on"] == true);
    let end_workers = || {
        node.destroy(WORKERS);
        wait_until("the workers to be reaped", || workers(&rig.daemon).is_empty());
    };
    wait_until("the feature to be on before any request", is_on);
    end_workers();
    node.make_read_only();
    rig.assert_others_go_on();
    wait_until("the feature to be off", || !is_on());
    assert_works_on_but_reports(&rig, "Read-only file system");

    node.make_writable();
    workers(&rig.daemon).into_iter().for_each(end);
    end_workers();
    rig.assert_others_go_on();
    wait_until("the feature to be on again", is_on);
    assert!(workers(&rig.daemon).iter().all(|worker| node.has(WORKERS, *worker)));
}

#[test]
fn a_daemon_that_sees_only_its_own_cgroup_says_so() {
    let Some((sandbox, node)) = sandbox_with_cgroups() else { return };
    let rig = start_in(sandbox, &node, "", "");
    assert_works_on_but_reports(&rig, "shows nothing outside that cgroup");
    assert!(node.directories(WORKERS).iter().all(|cgroup| !cgroup.exists()));
}

#[test]
fn workers_stay_if_the_daemon_is_pid_1_or_is_told_to_share_its_cgroup() {
    for wrapper in
        ["unshare --pid --fork --kill-child --mount-proc", "env MOUNTSCOPE_SHARE_CGROUP=1"]
    {
        let Some((sandbox, node)) = sandbox_with_cgroups() else { return };
        let rig = start_in(sandbox, &node, POD, wrapper);
        rig.mount(&tmpfs(&rig.path("target"))).expect(200);
        assert_eq!(feature(&rig), None);
        assert!(node.directories(WORKERS).iter().all(|cgroup| !cgroup.exists()));
    }
}
