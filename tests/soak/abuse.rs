//! One lap: everything at once.

use std::{
    io::Write,
    os::unix::net::UnixStream,
    process::Command,
    sync::{
        Mutex,
        atomic::{AtomicU64, Ordering},
    },
    thread,
    time::Duration,
};

use mountscope_tests::{
    Api, Sandbox, churn::Churn, every_feature::EveryFeature, floods::fail_as_nobody, fuse::Fuse,
    mounts, wait_until, while_repeating,
};
use nix::sys::signal::Signal;
use rustix::mount::{UnmountFlags, unmount};
use serde_json::json;

use crate::{Victim, pods};

/// More than the kernel's ring holds.
const BINDS_WHILE_STOPPED: usize = 8000;

/// Leaves its random mounts standing, and takes away those of the lap before.
pub fn lap(
    sandbox: &Sandbox,
    features: &EveryFeature,
    daemon: &Victim,
    length: Duration,
    seed: u64,
) {
    let _ = unmount(sandbox.path("churn"), UnmountFlags::DETACH);
    mounts::tmpfs(sandbox.path("churn"));
    let churn = Mutex::new(Churn::new(sandbox.path("churn"), seed));
    let source = sandbox.dir("executor/source");
    let container = sandbox.dir("container");
    let names = AtomicU64::new(seed << 32);
    // Never the same twice, as whatever is kept by path would otherwise not grow.
    let fresh = || sandbox.path(&format!("executor/{}", names.fetch_add(1, Ordering::Relaxed)));
    let connect = || Api::connect(&sandbox.socket());

    let random_operation = || drop(churn.lock().unwrap().step());
    let containers = || {
        mounts::brief_container(&container);
        thread::sleep(Duration::from_millis(20));
    };
    let helpers = || {
        let target = sandbox.dir("helped");
        assert!(
            Command::new("mount").args(["--bind", &source, &target]).status().unwrap().success()
        );
        assert!(Command::new("umount").arg(&target).status().unwrap().success());
        thread::sleep(Duration::from_millis(20));
    };
    let executor = || executor_work(&mut connect(), &source, &fresh());
    let hung = || hung_mount(&mut connect(), &fresh());
    let targets: Vec<String> = (0..5000).map(|_| fresh()).collect();
    let flood = || {
        fail_as_nobody(&targets, |calls| calls < 20_000);
        thread::sleep(Duration::from_millis(200));
    };
    let clients = || rude_clients(sandbox, &source);
    let pods = || pods::live_and_suffer(sandbox, features);

    let _stalled = connect().subscribe("/v1/events?snapshot=true&calls=all");
    let dropped_before = dropped_for_subscribers(&mut connect());
    while_repeating(
        &[&random_operation, &containers, &helpers, &executor, &hung, &flood, &clients, &pods],
        || {
            thread::sleep(length / 2);
            daemon.signal(Signal::SIGSTOP);
            burst(sandbox, BINDS_WHILE_STOPPED);
            daemon.signal(Signal::SIGCONT);
            thread::sleep(length / 2);
            wait_until("the stalled subscriber's queue to overflow", || {
                dropped_for_subscribers(&mut connect()) > dropped_before
            });
        },
    );
}

pub fn burst(sandbox: &Sandbox, binds: usize) {
    let target = sandbox.dir("burst");
    for _ in 0..binds {
        mounts::bind(&target, &target);
        mounts::unmount(&target);
    }
}

fn dropped_for_subscribers(api: &mut Api) -> u64 {
    let metrics = String::from_utf8(api.get("/metrics").body).unwrap();
    let series = r#"mountscope_lost_events_total{where="subscriber"} "#;
    metrics.lines().find_map(|line| line.strip_prefix(series)).unwrap().parse().unwrap()
}

fn executor_work(api: &mut Api, source: &str, target: &str) {
    let bind = |source: &str| json!({"source": source, "target": target, "options": ["bind"]});
    api.post("/v1/mount", &bind(&format!("{source}/missing"))).expect(422);
    assert_eq!(api.post("/v1/mount", &bind(source)).expect(200)["changed"], true);
    api.post("/v1/unmount", &json!({"target": target, "remove": true})).expect(200);
}

/// Work beneath it meets its deadline in a worker that cannot be killed until the server dies.
fn hung_mount(api: &mut Api, target: &str) {
    let server = Fuse::mount(target);
    server.withhold_answers();
    let beneath = json!({"source": "x", "target": format!("{target}/a"), "fstype": "tmpfs", "timeout_ms": 1500});
    api.post("/v1/mount", &beneath).expect(504);
    api.get(&format!("/v1/why?path={target}")).expect(200);
}

fn rude_clients(sandbox: &Sandbox, source: &str) {
    let half = |text: &str| {
        let mut stream = UnixStream::connect(sandbox.socket()).unwrap();
        stream.write_all(text.as_bytes()).unwrap();
        stream
    };
    let _stalled = [
        half("GET /v1/sta"),
        half("POST /v1/mount HTTP/1.1\r\ncontent-length: 100\r\n\r\n{"),
        half("\0\u{1}\r\n\r\n"),
    ];
    // These hang up without reading.
    for route in ["/v1/mounts", "/v1/events?snapshot=true", "/v1/events?readers=true", "/metrics"] {
        Api::connect(&sandbox.socket()).send("GET", route, b"");
    }
    Api::connect(&sandbox.socket()).send("GET", &format!("/v1/why?path={source}"), b"");
    // One that waits keeps this loop from outrunning the daemon.
    Api::connect(&sandbox.socket()).get("/v1/status").expect(200);
    thread::sleep(Duration::from_millis(100));
}
