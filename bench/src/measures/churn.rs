//! Binds and unmounts as fast as the kernel allows.

use std::{thread, time::Instant};

use mountscope_tests::{Api, Sandbox, mounts, wait_until};
use serde_json::Value;

use crate::{
    cpu,
    load::Toggle,
    measures::abuse::slowest_answer_during,
    observer::Observer,
    report::{Samples, at_most, heading},
};

const CALLS: usize = 192_000;
const THREADS: usize = 16;

/// What a stream says about the mounts on paths with one prefix.
#[derive(Default)]
struct Tally {
    calls: usize,
    changes: usize,
    lost_calls: usize,
    lost_by_sink: usize,
}

impl Tally {
    /// Checks the table first.
    fn of(daemon: Observer, sandbox: &Sandbox, prefix: &str) -> Self {
        let mut api = Api::connect(&sandbox.socket());
        wait_until("a current table", || api.get("/v1/status").expect(200)["stale"] == false);
        assert!(api.get("/v1/mounts?format=mountinfo").body == mounts::mountinfo(), "wrong table");
        let mut tally = Self::default();
        for line in daemon.into_lines() {
            if line.contains(r#""type":"lost""#) {
                let lost = &serde_json::from_str::<Value>(&line).unwrap()["lost"];
                match lost["calls"].as_u64() {
                    Some(calls) => tally.lost_calls += calls as usize,
                    None => tally.lost_by_sink += lost["count"].as_u64().unwrap() as usize,
                }
            } else if line.contains(prefix) {
                tally.calls += usize::from(line.contains(r#""type":"call""#));
                tally.changes += usize::from(line.contains(r#""type":"mount."#));
            }
        }
        let unexplained = CALLS.checked_sub(tally.calls + tally.lost_calls);
        assert!(
            unexplained.is_some_and(|calls| calls <= tally.lost_by_sink),
            "of {CALLS} calls, {} were reported and {} counted as lost",
            tally.calls,
            tally.lost_calls
        );
        tally
    }
}

pub fn one_thread(sandbox: &Sandbox, rounds: usize) {
    let toggle = Toggle::new(sandbox, "toggled");
    let run = || cpu::spent_on(|| toggle.flat_out(CALLS)) / CALLS as f64;
    let [mut alone, mut under_us, mut under_peer, mut ours, mut peers, mut peer_lost, mut rate] =
        <[Samples; 7]>::default();
    let mut missing = 0;
    for _ in 0..rounds {
        alone.push(run());

        let daemon = Observer::mountscope(sandbox, &[]);
        let spent = daemon.spent_on(|| {
            let started = Instant::now();
            under_us.push(run());
            rate.push(CALLS as f64 / started.elapsed().as_secs_f64());
        });
        let tally = Tally::of(daemon, sandbox, toggle.target());
        ours.push(spent / tally.calls as f64);
        missing += CALLS.abs_diff(tally.calls) + CALLS.abs_diff(tally.changes);

        let peer = Observer::mountsnoop(sandbox);
        let spent = peer.spent_on(|| under_peer.push(run()));
        let reported = peer.into_lines().filter(|line| line.contains(toggle.target())).count();
        peers.push(spent / reported as f64);
        peer_lost.push(100.0 * (CALLS - reported) as f64 / CALLS as f64);
    }

    heading(&format!("One thread makes {CALLS} calls, binding and unmounting flat out"));
    rate.show("pace under mountscope", "calls a second");
    peer_lost.show("calls that mountsnoop misses", "%");
    at_most("calls and changes that mountscope misses, in all", missing as f64, 0.0);
    let ours = ours.show("mountscope, for a call and its change", "µs");
    at_most("ratio", ours / peers.show("mountsnoop, for a call that it reports", "µs"), 1.0);
    alone.show("the loop, for a call, alone", "µs");
    let under_us = under_us.show("under mountscope", "µs");
    at_most("ratio", under_us / under_peer.show("under mountsnoop", "µs"), 1.0);
}

pub fn many_threads(sandbox: &Sandbox, rounds: usize) {
    let toggles: Vec<Toggle> =
        (0..THREADS).map(|index| Toggle::new(sandbox, &format!("toggled-{index}"))).collect();
    let [mut lost, mut slowest] = <[Samples; 2]>::default();
    for _ in 0..rounds {
        let daemon = Observer::mountscope(sandbox, &[]);
        slowest.push(slowest_answer_during(sandbox, &daemon, || {
            thread::scope(|scope| {
                for toggle in &toggles {
                    scope.spawn(|| toggle.flat_out(CALLS / THREADS));
                }
            })
        }));
        let tally = Tally::of(daemon, sandbox, &sandbox.path("toggled"));
        lost.push(100.0 * (CALLS - tally.calls) as f64 / CALLS as f64);
    }
    heading(&format!("{THREADS} threads do; each loss is counted, and the table ends exact"));
    lost.show("calls lost", "%");
    slowest.show("slowest `check` meanwhile, by the clock", "ms");
}
