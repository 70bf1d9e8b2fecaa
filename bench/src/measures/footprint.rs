//! What the daemon takes from a node on which nothing happens.

use std::time::Duration;

use mountscope_tests::{
    Api, Sandbox, cluster::pod, every_feature::EveryFeature, processes, wait_until,
};

use crate::{
    load::Standing,
    observer::Observer,
    report::{at_most, figure, heading},
};

/// The sizes of table to measure with, and for how long. Each time is enough for the daemon to check
/// every mount against the kernel once, which it does in the background.
const IDLE: [(usize, Duration); 2] =
    [(100, Duration::from_secs(30)), (10_000, Duration::from_secs(180))];
const PODS: usize = 110;

pub fn memory(sandbox: &Sandbox, _: usize) {
    heading("Resident memory, the kernel's ring included");
    let mut standing = Standing::new(sandbox, 0);
    let daemon = Observer::mountscope(sandbox, &[]);
    let mebibytes = |daemon: &Observer| {
        daemon.settle();
        daemon.await_ticks();
        processes::resident_bytes(daemon.pid()) as f64 / f64::from(1 << 20)
    };
    let [few, some, _, most] = [100, 10_000, 50_000, 90_000].map(|count| {
        standing.grow_to(count);
        let resident = mebibytes(&daemon);
        let status = Api::connect(&sandbox.socket()).get("/v1/status").expect(200);
        assert!(status["mounts"].as_u64() > Some(count as u64));
        figure(&format!("{count} mounts, made while it watches"), resident, "MiB");
        resident
    });
    at_most("MiB at 10,000", some, 40.0);
    // Memory should grow in proportion to the mounts. Hash tables grow in steps, so 1.5 is allowed.
    let per_mount = |resident: f64, count: f64| (resident - few) / count;
    at_most(
        "a mount's share at 90,000 over that at 10,000",
        per_mount(most, 9.0) / per_mount(some, 1.0),
        1.5,
    );
    drop(daemon);
    figure(
        "90000 mounts, found at its start",
        mebibytes(&Observer::mountscope(sandbox, &[])),
        "MiB",
    );
}

pub fn with_every_feature(sandbox: &Sandbox, _: usize) {
    heading(&format!("Resident memory with every feature, {PODS} pods and a full history"));
    let mut standing = Standing::new(sandbox, 0);
    let features = EveryFeature::start(sandbox);
    let server = &features.api_server;
    for number in 0..PODS {
        server.bind(&format!("claim-{number}"));
        server.put_pod(pod(number, &[&format!("claim-{number}")]));
    }
    let mut command = sandbox.command(&["run", "--allow-under", &sandbox.dir("allowed")]);
    let daemon = Observer::of_daemon(sandbox, features.configure(&mut command));
    wait_until("the claims to be read", || server.requests().len() > 2 * PODS);
    standing.grow_to(10_000);
    for index in 0..PODS {
        features.connect_to_plugin().stats(&standing.target(index)).ok();
    }
    let mut api = Api::connect(&sandbox.socket());
    assert_eq!(api.get("/metrics").status, 200);
    daemon.settle();
    let mebibytes = |bytes: f64| bytes / f64::from(1 << 20);
    figure(
        "just after the burst of mounts",
        mebibytes(processes::resident_bytes(daemon.pid()) as f64),
        "MiB",
    );
    daemon.await_ticks();
    let status = api.get("/v1/status").expect(200);
    assert!(status["mounts"].as_u64() > Some(10_000) && features.exports() > 0);
    assert_ne!(status["history"]["complete_since"], status["history"]["since"]);
    let resident = processes::resident_bytes(daemon.pid());
    at_most("MiB at 10,000 mounts, made while it watches", mebibytes(resident as f64), 40.0);
    figure("the kernel's memory for its maps", mebibytes(daemon.bytes_in_maps() as f64), "MiB");
    figure("events in the history", status["history"]["events"].as_f64().unwrap(), "");
    figure("idle workers beside it", processes::children(daemon.pid()).len() as f64, "");
}

pub fn idle(sandbox: &Sandbox, _: usize) {
    heading("Idle");
    let mut standing = Standing::new(sandbox, 0);
    for (count, time) in IDLE {
        standing.grow_to(count);
        let percentage = Observer::mountscope(sandbox, &[]).idle_percentage(time);
        at_most(&format!("% of a core, with {count} mounts, over {time:?}"), percentage, 0.15);
    }
}
