//! The API server is optional at every moment.

use std::fs;

use mountscope_tests::{
    Daemon, Sandbox,
    cluster::{ApiServer, Behaviour, Request, pod, pod_uid},
    encoded, mounts, wait_until,
};
use serde_json::json;

use super::{await_off, await_volume, published, start};

#[test]
fn a_server_that_is_silent_down_or_refusing_costs_only_its_names() {
    let sandbox = Sandbox::enter();
    let api = ApiServer::start(&sandbox);
    let logs = sandbox.own("pods");
    fs::create_dir_all(logs.join(format!("shop_logged_{}", pod_uid(2)))).unwrap();
    api.put_pod(pod(1, &[]));
    api.set_behaviour(Behaviour::Silent);
    let mut command =
        sandbox.command(&["run", "--log=debug", "--pod-logs", logs.to_str().unwrap()]);
    let mut daemon = Daemon::start_with(&sandbox, api.configure(&mut command));
    let targets = [1, 2].map(|pod| published(&sandbox, pod, "data"));
    targets.iter().for_each(mounts::tmpfs);
    let name_at = |index: usize| {
        daemon.get(&format!("/v1/why?path={}", encoded(&targets[index])))["pod"]["name"].take()
    };

    await_off(&daemon, "kubernetes", "has not answered");
    wait_until("the name from the logs", || name_at(1) == "logged");
    assert_eq!(name_at(0), json!(null));
    api.set_behaviour(Behaviour::Refusing(403, "pods"));
    await_off(&daemon, "kubernetes", "list and watch pods");
    assert!(
        sandbox
            .stdout(&["status"])
            .contains("kubernetes: the API server has answered with status 403")
    );
    api.set_behaviour(Behaviour::Well);
    wait_until("the name from the server", || name_at(0) == "web-1");
    wait_until("the watch", || daemon.feature("kubernetes")["on"] == true);
    api.set_behaviour(Behaviour::Down);
    await_off(&daemon, "kubernetes", "cannot talk to the API server");
    assert_eq!(name_at(0), "web-1");

    api.set_behaviour(Behaviour::Silent);
    assert!(daemon.stop().success() && !daemon.log().contains("CANARY"));
    assert!(daemon.events().iter().all(|event| event["level"] == "info"));
}

#[test]
fn a_claim_is_known_although_its_volume_may_not_be_read() {
    let sandbox = Sandbox::enter();
    let api = ApiServer::start(&sandbox);
    api.bind("data");
    api.put_pod(pod(1, &["data"]));
    api.set_behaviour(Behaviour::Refusing(403, "/persistentvolumes/"));
    let daemon = start(&sandbox, &api, &[]);
    let target = published(&sandbox, 1, "data");
    mounts::tmpfs(&target);
    await_volume(&daemon, &target, &json!({"name": "pv-data", "plugin": "csi", "claim": "data"}));
    await_off(&daemon, "kubernetes_volumes", "get persistentvolumes");
}

/// The lists of pods that the server was asked for, and the watches.
fn lists_and_watches(api: &ApiServer) -> (Vec<Request>, Vec<Request>) {
    let of_pods = api.requests().into_iter().filter(|request| request.path.contains("/pods?"));
    of_pods.partition(|request| !request.path.contains("watch=true"))
}

#[test]
fn a_throttled_watch_waits_and_goes_on_from_where_it_was() {
    let sandbox = Sandbox::enter();
    let api = ApiServer::start(&sandbox);
    api.bind("data");
    api.set_behaviour(Behaviour::Throttling(2));
    let daemon = Daemon::start_with(&sandbox, api.configure(&mut sandbox.command(&["run"])));
    await_off(&daemon, "kubernetes", "status 429");
    api.put_pod(pod(1, &["data"]));
    api.set_behaviour(Behaviour::Well);
    let target = published(&sandbox, 1, "data");
    mounts::tmpfs(&target);
    let volume =
        json!({"name": "pv-data", "plugin": "csi", "driver": "disk.example", "claim": "data"});
    await_volume(&daemon, &target, &volume);

    let (lists, watches) = lists_and_watches(&api);
    assert_eq!(lists.len(), 1);
    assert!((watches[1].at - watches[0].at).as_secs() >= 2);
}

#[test]
fn a_server_that_keeps_forgetting_is_reported_and_asked_ever_less_often() {
    let sandbox = Sandbox::enter();
    let api = ApiServer::start(&sandbox);
    api.set_behaviour(Behaviour::Forgetful);
    let daemon = Daemon::start_with(&sandbox, api.configure(&mut sandbox.command(&["run"])));
    wait_until("five lists", || lists_and_watches(&api).0.len() >= 5);
    let (lists, _) = lists_and_watches(&api);
    assert!((lists[4].at - lists[3].at).as_secs() >= 2);
    await_off(&daemon, "kubernetes", "status 410");
}

#[test]
fn no_answer_is_read_beyond_its_limit() {
    let sandbox = Sandbox::enter();
    let api = ApiServer::start(&sandbox);
    api.bind("data");
    api.put_pod(pod(1, &["data"]));
    api.set_behaviour(Behaviour::Flooding(200, "persistentvolumeclaims"));
    let daemon = start(&sandbox, &api, &[]);
    let peak_kibibytes = || -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", daemon.pid())).unwrap();
        status.split_once("VmHWM:").unwrap().1.split_whitespace().next().unwrap().parse().unwrap()
    };
    await_off(&daemon, "kubernetes_claims", "limit of 8 MiB");
    for (behaviour, words) in [
        (Behaviour::Flooding(200, "watch=true"), "limit of 8 MiB"),
        (Behaviour::Flooding(200, "pods"), "limit of 64 MiB"),
        (Behaviour::Flooding(500, "pods"), "status 500"),
    ] {
        api.set_behaviour(behaviour);
        await_off(&daemon, "kubernetes", words);
    }
    assert!(peak_kibibytes() < 256 << 10, "{} KiB", peak_kibibytes());
}
