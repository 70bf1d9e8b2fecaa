//! Alerts as Events, and the health of claims as a metric.

use std::time::Instant;

use mountscope_tests::{
    Sandbox,
    cluster::{ApiServer, Behaviour, pod, pod_uid},
    container::{Container, alone, impersonate},
    eventually, faults,
    fuse::Fuse,
    mounts,
    nfs::NfsServer,
    wait_until,
};
use serde_json::{Value, json};

use super::{await_metric, await_off, metrics, published, staged, start};
use crate::diagnosis::support::{Running, cleared, doctor, raised, show, summary};

fn health(claim: &str, health: &str) -> String {
    format!(
        r#"mountscope_volume_health{{health="{health}",namespace="shop",persistentvolumeclaim="{claim}"}} 1"#
    )
}

/// Waits for an Event about the object with this name.
#[track_caller]
fn event_on(api: &ApiServer, name: &str) -> Value {
    eventually(&format!("an Event on {name}"), || {
        api.events().into_iter().find(|event| event["regarding"]["name"] == name)
    })
}

#[test]
fn a_failed_disk_is_a_warning_on_its_pod_and_its_claim_and_on_no_other() {
    let sandbox = Sandbox::enter();
    let api = ApiServer::start(&sandbox);
    for (number, claim) in [(1, "data"), (2, "other")] {
        api.bind(claim);
        api.put_pod(pod(number, &[claim]));
    }
    let staging = staged(&sandbox, "data");
    let target = published(&sandbox, 1, "data");
    let other = published(&sandbox, 2, "other");
    let disk = faults::mounted("ext4", &staging, "errors=remount-ro");
    mounts::bind(&staging, &target);
    let mut daemon = start(&sandbox, &api, &[]);
    mounts::tmpfs(&other);
    ["data", "other"].into_iter().for_each(|claim| await_metric(&daemon, &health(claim, "ok")));
    assert_eq!(api.events(), [] as [Value; 0]);

    faults::ext4_error(&disk);
    raised(&mut daemon, "filesystem_failed", |_| true);
    let alerted = Instant::now();
    assert!(metrics(&daemon).contains(&health("data", "read_only")));
    for (kind, name, uid) in
        [("Pod", "web-1", pod_uid(1)), ("PersistentVolumeClaim", "data", "uid-data".into())]
    {
        let event = event_on(&api, name);
        let object = json!({"apiVersion": "v1", "kind": kind, "namespace": "shop", "name": name, "uid": uid});
        assert_eq!(
            [&event["type"], &event["reason"], &event["regarding"]],
            [&json!("Warning"), &json!("FilesystemFailed"), &object]
        );
        let note = event["note"].as_str().unwrap();
        assert!(
            ["Claim data", &disk.device, "read-only", "fsck", "node-1"]
                .iter()
                .all(|words| note.contains(words)),
            "{note}"
        );
    }
    show("both Events, after the alert", alerted.elapsed());
    await_metric(&daemon, r#"mountscope_kubernetes_events_total{outcome="written"} 2"#);
    assert_eq!(api.events().len(), 2);

    [&target, &staging].into_iter().for_each(mounts::unmount);
    wait_until("the series to go", || {
        !metrics(&daemon).contains(r#"persistentvolumeclaim="data""#)
    });
    assert!(metrics(&daemon).contains(&health("other", "ok")));
}

#[scenario(GuestOnly, Matrix)]
fn a_dead_nfs_server_shows_on_its_claim_as_soon_as_it_has_an_alert() {
    let sandbox = Sandbox::enter();
    let api = ApiServer::start(&sandbox);
    let server = NfsServer::start();
    let target = published(&sandbox, 1, "data");
    api.bind("data");
    api.put_pod(pod(1, &["data"]));
    // Under `hooks`, the table learns the server of a new mount only when an alert needs it.
    let mut daemon = start(&sandbox, &api, &[]);
    server.mount(&target, "vers=4.2");
    await_metric(&daemon, &health("data", "ok"));
    let _outage = server.drop_traffic();
    let _user = Running::statfs(&target);
    raised(&mut daemon, "nfs_unresponsive", |_| true);
    assert!(metrics(&daemon).contains(&health("data", "unresponsive")));
    for name in ["web-1", "data"] {
        assert!(
            event_on(&api, name)["note"].as_str().unwrap().contains(&server.address().to_string())
        );
    }
}

#[test]
fn a_claim_that_nobody_uses_is_checked_too() {
    let sandbox = Sandbox::enter();
    let api = ApiServer::start(&sandbox);
    let claims = ["full", "idle", "private"];
    claims.into_iter().for_each(|claim| api.bind(claim));
    api.put_pod(pod(1, &claims));
    let [full, idle, private] = claims.map(|claim| published(&sandbox, 1, claim));
    mounts::tmpfs_with(&full, "size=4k");
    faults::fill(&full);
    let hung = Fuse::mount(&idle);
    let _private = Fuse::mount_forbidden(&private);
    hung.stop_reading();
    let daemon = start(&sandbox, &api, &[]);
    for (claim, expected) in [("full", "full"), ("idle", "unresponsive"), ("private", "unknown")] {
        await_metric(&daemon, &health(claim, expected));
    }
    hung.resume();
}

#[test]
fn a_claim_stays_unhealthy_while_a_container_has_its_dead_mount_or_nothing_backs_it() {
    alone(|| {
        let sandbox = Sandbox::enter();
        let api = ApiServer::start(&sandbox);
        api.bind("data");
        api.put_pod(pod(1, &["data"]));
        let target = published(&sandbox, 1, "data");
        let mut server = Fuse::mount(&target);
        let container = Container::runc(&sandbox, &[(&target, "/data")]);
        let _kubelet =
            Running(impersonate(&sandbox, "kubelet", &["--root-dir", &sandbox.path("kubelet")]));
        let mut daemon = start(&sandbox, &api, &["--scope=host"]);
        await_metric(&daemon, &health("data", "ok"));
        server.die();
        let alert = raised(&mut daemon, "fuse_disconnected", |_| true);
        assert_eq!(
            [
                &alert["pod"]["name"],
                &alert["volume"]["claim"],
                &alert["alert"]["claims"][0]["name"]
            ],
            ["web-1", "data", "data"]
        );
        mounts::unmount(&target);
        let fresh = Fuse::mount(&target);
        let (_, report) = doctor(&sandbox, &["--pvc", "data"]);
        assert_eq!(summary(&report), json!([["disconnected", [], ["/data"]]]));
        assert!(metrics(&daemon).contains(&health("data", "disconnected")));
        let labels = r#"kind="disconnected",level="error",namespace="shop",persistentvolumeclaim="data",pod="web-1""#;
        await_metric(&daemon, &format!("mountscope_findings{{{labels}}} 1"));
        let why = daemon.get("/v1/why?pvc=shop/data&timeout=60s");
        assert_eq!([&why["pods"][0]["name"], &why["volumes"][0]["path"]], ["web-1", &target]);
        drop(container);
        await_metric(&daemon, &health("data", "ok"));

        drop(fresh);
        await_metric(&daemon, &health("data", "unbacked"));
        wait_until("an Event on the claim", || {
            api.events()
                .iter()
                .any(|event| event["reason"] == "Unbacked" && event["regarding"]["name"] == "data")
        });
    });
}

#[test]
fn a_claim_is_not_blamed_for_an_earlier_mount_a_namesake_or_a_mount_inside_it() {
    let sandbox = Sandbox::enter();
    let api = ApiServer::start(&sandbox);
    let mut web = pod(1, &["data"]);
    web["spec"]["volumes"].as_array_mut().unwrap().push(json!({"name": "pv-data", "emptyDir": {}}));
    ["data", "old"].into_iter().for_each(|claim| api.bind(claim));
    [web, pod(2, &["old"])].into_iter().for_each(|pod| api.put_pod(pod));
    let target = published(&sandbox, 1, "data");
    mounts::tmpfs(&target);
    let subpath =
        sandbox.path(&format!("kubelet/pods/{}/volume-subpaths/pv-data/app/0", pod_uid(1)));
    let mut servers =
        [format!("{target}/inside"), subpath, staged(&sandbox, "old")].map(Fuse::mount);
    let daemon = start(&sandbox, &api, &[]);
    await_metric(&daemon, &health("old", "ok"));
    api.delete_pod(2);
    wait_until("the series to go", || !metrics(&daemon).contains(r#"persistentvolumeclaim="old""#));

    servers.iter_mut().for_each(Fuse::die);
    await_metric(&daemon, r#"mountscope_kubernetes_events_total{outcome="written"} 3"#);
    await_metric(&daemon, r#"mountscope_alerts_open{kind="fuse_disconnected"} 3"#);
    assert!(metrics(&daemon).contains(&health("data", "ok")));
    let mut notes = Vec::from_iter(api.events().iter().map(|event| {
        format!("{} {:.26}", event["regarding"]["name"], event["note"].as_str().unwrap())
    }));
    notes.sort();
    assert_eq!(
        notes,
        [
            r#""old" Claim old: its FUSE server"#,
            r#""web-1" A mount inside the volume "#,
            r#""web-1" Volume pv-data: its FUSE s"#
        ]
    );
}

#[test]
fn an_event_outlasts_a_refusal_and_a_repeat_joins_its_series() {
    let sandbox = Sandbox::enter();
    let api = ApiServer::start(&sandbox);
    let target = published(&sandbox, 1, "inline");
    api.put_pod(pod(1, &[]));
    api.set_behaviour(Behaviour::Refusing(429, "events"));
    let mut daemon = start(&sandbox, &api, &[]);
    for id in ["1", "2"] {
        let mut server = Fuse::mount(&target);
        server.die();
        let alert = raised(&mut daemon, "fuse_disconnected", |alert| alert["id"] == id);
        if id == "1" {
            wait_until("the refusal", || daemon.status().to_string().contains("status 429"));
            api.set_behaviour(Behaviour::Well);
            assert_eq!(event_on(&api, "web-1")["series"], json!(null));
        }
        drop(server);
        cleared(&mut daemon, &alert);
    }
    wait_until("the series", || event_on(&api, "web-1")["series"]["count"] == 2);
    assert_eq!((api.events().len(), &daemon.feature("kubernetes_events")["on"]), (1, &json!(true)));
}

#[test]
fn a_dead_server_of_500_pods_keeps_to_the_rate_limit_and_hides_no_other_fault() {
    let sandbox = Sandbox::enter();
    let api = ApiServer::start(&sandbox);
    let shared = staged(&sandbox, "shared");
    let mut server = Fuse::mount(&shared);
    api.bind("shared");
    for number in 1..=500 {
        api.put_pod(pod(number, &["shared"]));
        mounts::bind(&shared, published(&sandbox, number, "shared"));
    }
    api.put_pod(pod(501, &[]));
    let mut other = Fuse::mount(published(&sandbox, 501, "inline"));
    let daemon = start(&sandbox, &api, &[]);
    await_metric(&daemon, &health("shared", "ok"));

    let began = Instant::now();
    server.die();
    wait_until("the burst", || api.events().len() >= 40);
    event_on(&api, "shared");
    other.die();
    event_on(&api, "web-501");
    let number_of = |metrics: &str, name: &str| -> u64 {
        metrics.lines().find_map(|line| line.strip_prefix(name)).unwrap().trim().parse().unwrap()
    };
    let text = metrics(&daemon);
    let written = number_of(&text, r#"mountscope_kubernetes_events_total{outcome="written"}"#);
    assert_eq!(written + number_of(&text, "mountscope_kubernetes_events_waiting"), 502);
    let requests = api.requests();
    let writes = requests.iter().filter(|request| request.method != "GET").count() as u64;
    assert!(writes <= 41 + began.elapsed().as_secs() / 5, "{writes} in {:?}", began.elapsed());
    assert_eq!(
        requests.iter().filter(|request| request.path.contains("persistentvolume")).count(),
        2
    );
}

#[test]
fn a_namespace_that_refuses_events_costs_the_others_nothing() {
    let sandbox = Sandbox::enter();
    let api = ApiServer::start(&sandbox);
    let shared = sandbox.dir("shared");
    let mut server = Fuse::mount(&shared);
    for (number, namespace) in ["strict", "strict", "a", "b", "c", "d"].into_iter().enumerate() {
        let mut pod = pod(number, &[]);
        pod["metadata"]["namespace"] = namespace.into();
        api.put_pod(pod);
        mounts::bind(&shared, published(&sandbox, number, "inline"));
    }
    api.set_behaviour(Behaviour::Refusing(403, "/strict/events"));
    let daemon = start(&sandbox, &api, &[]);
    server.die();
    await_metric(&daemon, r#"mountscope_kubernetes_events_total{outcome="written"} 4"#);
    await_off(&daemon, "kubernetes_events", "in the namespace strict");

    api.set_behaviour(Behaviour::Well);
    wait_until("the refused Events", || api.events().len() == 6);
    wait_until("the feature", || daemon.feature("kubernetes_events")["on"] == true);
}

#[test]
fn a_hundred_dead_servers_do_not_hold_up_the_event_of_a_failed_disk() {
    let sandbox = Sandbox::enter();
    let api = ApiServer::start(&sandbox);
    (0..=100).for_each(|number| api.put_pod(pod(number, &[])));
    let mut servers =
        Vec::from_iter((0..100).map(|number| Fuse::mount(published(&sandbox, number, "inline"))));
    let disk = faults::mounted("ext4", &published(&sandbox, 100, "disk"), "errors=remount-ro");
    let daemon = start(&sandbox, &api, &[]);
    servers.iter_mut().for_each(Fuse::die);
    await_metric(&daemon, r#"mountscope_alerts_open{kind="fuse_disconnected"} 100"#);
    wait_until("the burst", || api.events().len() >= 40);

    faults::ext4_error(&disk);
    let failed = Instant::now();
    assert_eq!(event_on(&api, "web-100")["reason"], "FilesystemFailed");
    show("the disk's Event, after its error", failed.elapsed());
    assert!(api.events().len() < 60, "it has waited for the others");
}
