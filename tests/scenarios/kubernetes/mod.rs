//! The names of volumes and claims, and `--kubernetes`, against a stand-in for the API server.

mod credentials;
mod doctor;
mod events;
mod fixing;
mod names;
mod outages;
mod usage;

use mountscope_tests::{
    Daemon, Sandbox,
    cluster::{ApiServer, pod_uid},
    encoded, run, wait_until,
};
use serde_json::Value;

/// Starts a daemon with `--kubernetes`, and waits until it has listed the pods.
#[track_caller]
fn start(sandbox: &Sandbox, api: &ApiServer, arguments: &[&str]) -> Daemon {
    let daemon =
        Daemon::start_with(sandbox, api.configure(sandbox.command(&["run"]).args(arguments)));
    wait_until("the pods to be watched", || daemon.feature("kubernetes")["on"] == true);
    daemon
}

/// Makes the directory on which kubelet has this claim's volume mounted for a pod.
fn published(sandbox: &Sandbox, pod: usize, claim: &str) -> String {
    sandbox
        .dir(&format!("kubelet/pods/{}/volumes/kubernetes.io~csi/pv-{claim}/mount", pod_uid(pod)))
}

/// Makes the directory on which kubelet has this claim's volume staged.
fn staged(sandbox: &Sandbox, claim: &str) -> String {
    let digest = run(&["sh", "-c", &format!("printf handle-{claim} | sha256sum | head -c 64")]);
    sandbox.dir(&format!("kubelet/plugins/kubernetes.io/csi/disk.example/{digest}/globalmount"))
}

/// Waits until `why` gives this `volume` for a path.
#[track_caller]
fn await_volume(daemon: &Daemon, path: &str, volume: &Value) {
    let route = format!("/v1/why?path={}", encoded(path));
    wait_until(&format!("{volume} on {path}"), || daemon.get(&route)["volume"] == *volume);
}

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

/// Waits until the metrics have this line.
#[track_caller]
fn await_metric(daemon: &Daemon, line: &str) {
    wait_until(line, || metrics(daemon).lines().any(|printed| printed == line));
}

fn metrics(daemon: &Daemon) -> String {
    String::from_utf8(daemon.api().get("/metrics").body).unwrap()
}
