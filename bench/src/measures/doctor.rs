//! How long `doctor` takes on a large node, when all is well and when filesystems hang.

use std::time::Instant;

use mountscope_tests::{Sandbox, container::Container, fuse::Fuse, mounts};
use serde_json::Value;

use crate::{
    load::Standing,
    observer::Observer,
    report::{Samples, at_most, heading},
};

const MOUNTS: usize = 10_000;
const NAMESPACES: usize = 200;
const SERVERS: usize = 20;

pub fn run(sandbox: &Sandbox, rounds: usize) {
    heading("`doctor`, by the clock, with 10,000 mounts, 200 namespaces and 20 FUSE filesystems");
    let servers: Vec<Fuse> =
        (0..SERVERS).map(|number| Fuse::mount(sandbox.path(&format!("fuse/{number}")))).collect();
    // They start before the table has grown, and so have a few dozen mounts each, as containers do.
    let script = format!("mount -t tmpfs own {}", sandbox.dir("own"));
    let _containers: Vec<Container> =
        (0..NAMESPACES).map(|_| Container::unshared("slave", &script)).collect();
    // Half of the mounts are binds, and each of the others is a filesystem of its own.
    let _binds = Standing::new(sandbox, MOUNTS / 2);
    (0..MOUNTS / 2).for_each(|number| {
        mounts::tmpfs_with(sandbox.path(&format!("kubelet/secrets/{number}")), "size=1m")
    });

    for (hung, limit) in [(0, 1.0), (SERVERS, 5.0)] {
        for has_daemon in [false, true] {
            let mut seconds = Samples::default();
            for _ in 0..rounds {
                // Each round starts with no health check that is already waiting.
                let daemon = has_daemon.then(|| Observer::mountscope(sandbox, &[]));
                servers[..hung].iter().for_each(Fuse::stop_reading);
                let began = Instant::now();
                let output = sandbox.run(&["doctor", "--json"]);
                seconds.push(began.elapsed().as_secs_f64());
                let report: Value = serde_json::from_slice(&output.stdout).unwrap();
                assert!(
                    report["complete"] == true
                        && report["findings"].as_array().unwrap().len() == hung,
                    "{report}"
                );
                servers.iter().for_each(Fuse::resume);
                drop(daemon);
            }
            let what =
                format!("{hung} hung, {} a daemon", if has_daemon { "with" } else { "without" });
            at_most("seconds", seconds.show(&what, "s"), limit);
        }
    }
}
