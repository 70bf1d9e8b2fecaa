//! A bind and its unmount: by the executor, and by spawning mount(8) and umount(8).

use std::process::Command;

use mountscope_tests::Sandbox;
use serde_json::json;

use crate::{
    client::{Client, request},
    cpu,
    load::Standing,
    observer::Observer,
    report::{Samples, at_most, heading},
};

const ASKED: usize = 3000;
/// The sizes of table to measure with, and how often the programs are spawned beside each.
const SPAWNED: [(usize, usize); 2] = [(100, 200), (10_000, 40)];

pub fn run(sandbox: &Sandbox, rounds: usize) {
    let mut standing = Standing::new(sandbox, 0);
    for (mounts, spawned) in SPAWNED {
        standing.grow_to(mounts);
        compare(sandbox, rounds, mounts, spawned);
    }
}

fn compare(sandbox: &Sandbox, rounds: usize, mounts: usize, spawned: usize) {
    let source = sandbox.dir("source");
    let target = sandbox.dir("target");
    let mount = json!({"source": source, "target": target, "options": ["bind"]});
    let requests = [("/v1/mount", mount), ("/v1/unmount", json!({"target": target}))]
        .map(|(route, body)| request("POST", route, &body.to_string()));
    let spawn = |program: &str, arguments: &[&str]| {
        assert!(Command::new(program).args(arguments).status().unwrap().success());
    };
    let [mut ours, mut peers] = <[Samples; 2]>::default();
    for _ in 0..rounds {
        let daemon = Observer::mountscope(sandbox, &["--allow-under", &sandbox.path("")]);
        let mut client = Client::of_daemon(sandbox);
        let spent = daemon.spent_on(|| {
            for request in requests.iter().cycle().take(2 * ASKED) {
                assert!(client.ask(request).contains(r#""changed":true"#));
            }
        });
        ours.push(spent / ASKED as f64);
        drop(daemon);

        let before = cpu::of_reaped();
        // Only the children's CPU time counts. What this process spends on spawning them is left
        // out, just as its requests to the executor were.
        for _ in 0..spawned {
            spawn("mount", &["--bind", &source, &target]);
            spawn("umount", &[&target]);
        }
        peers.push((cpu::of_reaped() - before) / spawned as f64);
    }
    heading(&format!("A bind and its unmount, with {mounts} mounts"));
    let ours = ours.show("the daemon and its workers, tracing and events included", "µs");
    at_most("ratio", ours / peers.show("spawning mount and umount", "µs"), 1.0 / 15.0);
}
