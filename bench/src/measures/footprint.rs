//! What the daemon takes from a node on which nothing happens.

use std::time::Duration;

use mountscope_tests::{Api, Sandbox, processes};

use crate::{
    load::Standing,
    observer::Observer,
    report::{at_most, figure, heading},
};

/// The sizes of table to measure with, and for how long. Each time is enough for the daemon to check
/// every mount against the kernel once, which it does in the background.
const IDLE: [(usize, Duration); 2] =
    [(100, Duration::from_secs(30)), (10_000, Duration::from_secs(180))];

pub fn memory(sandbox: &Sandbox, _: usize) {
    heading("Resident memory, the kernel's ring included");
    let mut standing = Standing::new(sandbox, 0);
    let daemon = Observer::mountscope(sandbox, &[]);
    let mebibytes = |daemon: &Observer| {
        daemon.settle();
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

pub fn idle(sandbox: &Sandbox, _: usize) {
    heading("Idle");
    let mut standing = Standing::new(sandbox, 0);
    for (count, time) in IDLE {
        standing.grow_to(count);
        let percentage = Observer::mountscope(sandbox, &[]).idle_percentage(time);
        at_most(&format!("% of a core, with {count} mounts, over {time:?}"), percentage, 0.15);
    }
}
