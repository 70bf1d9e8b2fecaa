//! The API server is optional at every moment.

use std::{fs, process::Command};

use mountscope_tests::{
    Daemon, Sandbox, binary,
    cluster::{ApiServer, Behaviour, pod, pod_uid},
    encoded, mounts, run, wait_until,
};
use serde_json::json;

use super::{await_volume, published, start};

/// Waits until `status` says that a feature is off, in words that include these.
#[track_caller]
fn await_off(daemon: &Daemon, feature: &str, words: &str) {
    wait_until(&format!("{feature} to be off for {words}"), || {
        let features = daemon.status()["features"].take();
        features
            .as_array()
            .unwrap()
            .iter()
            .any(|entry| entry["name"] == feature && entry.to_string().contains(words))
    });
}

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

#[test]
fn credentials_that_are_missing_or_broken_are_named_and_not_quoted() {
    let sandbox = Sandbox::enter();
    let file = sandbox.own("kubeconfig");
    let mut command = sandbox.command(&["run", "--kubernetes"]);
    command.env_remove("KUBECONFIG").env_remove("KUBERNETES_SERVICE_HOST");
    await_off(&Daemon::start_with(&sandbox, &mut command), "kubernetes", "KUBECONFIG is not set");

    fs::write(&file, "users: [{user: {token: CANARY}").unwrap();
    let daemon = Daemon::start_with(&sandbox, command.env("KUBECONFIG", &file));
    await_off(&daemon, "kubernetes", "not a kubeconfig");
    assert!(!daemon.log().contains("CANARY"));
    fs::copy(ApiServer::start(&sandbox).kubeconfig, file).unwrap();
    wait_until("the fixed file to be read", || daemon.feature("kubernetes")["on"] == true);
}

#[test]
fn a_kubeconfig_works_as_people_write_it_and_none_ends_the_daemon() {
    let sandbox = Sandbox::enter();
    let api = ApiServer::start(&sandbox);
    let good = fs::read_to_string(&api.kubeconfig).unwrap();
    let file = sandbox.own("kubeconfig");
    let start = |config: String| {
        fs::write(&file, config).unwrap();
        let mut command = sandbox.command(&["run"]);
        api.configure(&mut command).env("KUBECONFIG", format!("/missing:{}", file.display()));
        Daemon::start_with(&sandbox, &mut command)
    };
    for user in [r#""token":"CANARY-1\n","unused""#, r#""token":"old","tokenFile""#] {
        let daemon = start(good.replace(r#""tokenFile""#, user));
        wait_until(user, || daemon.feature("kubernetes")["on"] == true);
    }
    await_off(
        &start(good.replace(r#""tokenFile""#, r#""token":"a\nb","unused""#)),
        "kubernetes",
        "token",
    );
    await_off(&start(good.replace("http://", "")), "kubernetes", "must be an https://");
}

#[test]
fn in_a_pod_the_new_token_is_read_and_the_first_process_stays_in_the_container() {
    let sandbox = Sandbox::enter();
    let api = ApiServer::start(&sandbox);
    // As in a pod, the token is on a mount that the host's namespace does not have.
    let account = api.kubeconfig.parent().unwrap().to_str().unwrap();
    let script = "cd \"$0\"; mount -t tmpfs account \"$0\"; cp kubeconfig \"$0\"; mv token \"$0\"; exec \"$@\"";
    let host = format!("/proc/{}/ns/mnt", nix::unistd::gettid());
    let mut command = Command::new("unshare");
    command.args(["--mount", "sh", "-ec", script, account]).arg(binary());
    let mut daemon = Daemon::start_with(
        &sandbox,
        api.configure(command.args(["run", "--anchor", "--mount-ns", &host])),
    );
    wait_until("the watch", || daemon.feature("kubernetes")["on"] == true);
    daemon.assert_table_is_exact();

    api.accept_only("CANARY-2");
    await_off(&daemon, "kubernetes", "status 401");
    // This enters the container as `kubectl exec` does.
    let first = daemon.pid().to_string();
    run(&[
        "nsenter",
        "--mount",
        "--target",
        &first,
        "sh",
        "-c",
        "echo CANARY-2 >\"$0/token\"",
        account,
    ]);
    wait_until("the new token to be used", || daemon.feature("kubernetes")["on"] == true);

    let target = sandbox.path("last");
    mounts::tmpfs(&target);
    assert!(daemon.stop().success());
    assert_eq!(daemon.events_of("mount.added").pop().unwrap()["mount"]["target"], target);
}
