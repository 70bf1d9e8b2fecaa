//! Binds and unmounts as fast as the kernel allows.

use std::{io::Write, thread, time::Instant};

use mountscope_tests::Sandbox;
use serde_json::Value;

use crate::{
    answers::Answers,
    cpu,
    load::Toggle,
    observer::{Observer, assert_exact},
    report::{Samples, at_most, figure, heading},
};

const CALLS: usize = 192_000;
const THREADS: usize = 16;

/// What a stream says about the mounts on paths with one prefix.
#[derive(Debug, Default)]
struct Tally {
    calls: usize,
    changes: usize,
    lost_calls: usize,
    lost_changes: usize,
    lost_by_sink: usize,
    resyncs: usize,
}

impl Tally {
    /// Checks that the daemon's table is exact, stops the daemon, and counts what it printed.
    fn of(daemon: Observer, sandbox: &Sandbox, prefix: &str) -> Self {
        assert_exact(sandbox);
        let mut tally = Self::default();
        for line in daemon.into_lines() {
            if line.contains(r#""type":"lost""#) {
                let lost = &serde_json::from_str::<Value>(&line).unwrap()["lost"];
                // An overflow of fanotify's queue has no count. It is counted as no loss, because
                // the probes report the same changes.
                let count = lost["count"].as_u64().unwrap_or(0) as usize;
                match lost["calls"].as_u64() {
                    Some(calls) => {
                        tally.lost_calls += calls as usize;
                        tally.lost_changes += count - calls as usize;
                    }
                    None => tally.lost_by_sink += count,
                }
            } else if line.contains(r#""type":"resync""#) {
                tally.resyncs += 1;
            } else if line.contains(prefix) {
                tally.calls += usize::from(line.contains(r#""type":"call""#));
                tally.changes += usize::from(line.contains(r#""type":"mount."#));
            }
        }
        let counted = tally.calls + tally.lost_calls + tally.changes + tally.lost_changes;
        // The sum can be a little off. A resync may report a change that was also counted as lost,
        // or leave out one that was undone before it read the table.
        let tolerance = 2 * THREADS * tally.resyncs;
        assert!((counted + tally.lost_by_sink).abs_diff(2 * CALLS) <= tolerance, "{tally:?}");
        assert!(tally.lost_by_sink > 0 || tally.calls + tally.lost_calls == CALLS, "{tally:?}");
        tally
    }
}

pub fn one_thread(sandbox: &Sandbox, rounds: usize) {
    compare(sandbox, rounds, &Toggle::new(sandbox, "toggled"), "a short path");
    compare(sandbox, rounds, &Toggle::of_pod(sandbox), "a pod's volume");
}

fn compare(sandbox: &Sandbox, rounds: usize, toggle: &Toggle, place: &str) {
    let run = || cpu::spent_on(|| toggle.flat_out(CALLS)) / CALLS as f64;
    let [mut alone, mut under_us, mut under_peer, mut ours, mut peers, mut peer_lost, mut rate] =
        <[Samples; 7]>::default();
    let mut writing = Samples::default();
    let mut missing = 0;
    for _ in 0..rounds {
        alone.push(run());

        let daemon = Observer::mountscope(sandbox, &[]);
        let spent = daemon.spent_on(|| {
            let started = Instant::now();
            under_us.push(run());
            rate.push(CALLS as f64 / started.elapsed().as_secs_f64());
        });
        writing.push(cpu_to_write(daemon.printed_bytes()) / CALLS as f64);
        let tally = Tally::of(daemon, sandbox, toggle.target());
        ours.push(spent / tally.calls as f64);
        missing += CALLS.abs_diff(tally.calls) + CALLS.abs_diff(tally.changes);

        let peer = Observer::mountsnoop(sandbox);
        let spent = peer.spent_on(|| under_peer.push(run()));
        let reported = peer.into_lines().filter(|line| line.contains(toggle.target())).count();
        peers.push(spent / reported as f64);
        peer_lost.push(100.0 * (CALLS - reported) as f64 / CALLS as f64);
    }

    let [our_probes, peers_probes] = in_probes(sandbox, || toggle.flat_out(CALLS));
    heading(&format!("One thread makes {CALLS} calls flat out, binding and unmounting {place}"));
    rate.show("pace under mountscope", "calls a second");
    peer_lost.show("calls that mountsnoop misses", "%");
    at_most("calls and changes that mountscope misses, in all", missing as f64, 0.0);
    let ours = ours.show("mountscope, for a call and its change", "µs");
    at_most("ratio", ours / peers.show("mountsnoop, for a call that it reports", "µs"), 1.2);
    writing.show("only writing as many bytes to a file as mountscope has", "µs");
    figure("mountscope's probes, for a call", our_probes, "µs");
    figure("mountsnoop's", peers_probes, "µs");
    alone.show("the loop, for a call, alone", "µs");
    let under_us = under_us.show("under mountscope", "µs");
    at_most("ratio", under_us / under_peer.show("under mountsnoop", "µs"), 1.1);
}

/// No daemon that writes this many bytes of log can spend less.
fn cpu_to_write(bytes: u64) -> f64 {
    let mut file = tempfile::tempfile().unwrap();
    let batch = vec![b'x'; 64 << 10];
    cpu::spent_on(|| (0..bytes / batch.len() as u64).for_each(|_| file.write_all(&batch).unwrap()))
}

/// The time in our probes and in mountsnoop's for each call, from a round of its own.
fn in_probes(sandbox: &Sandbox, work: impl Fn()) -> [f64; 2] {
    let ours = Observer::mountscope(sandbox, &[]).probes_spent_on(&work);
    let peers = Observer::mountsnoop(sandbox).probes_spent_on(&work);
    [ours, peers].map(|spent| spent / CALLS as f64)
}

pub fn many_threads(sandbox: &Sandbox, rounds: usize) {
    let toggles: Vec<Toggle> =
        (0..THREADS).map(|index| Toggle::new(sandbox, &format!("toggled-{index}"))).collect();
    let work = || {
        thread::scope(|scope| {
            for toggle in &toggles {
                scope.spawn(|| toggle.flat_out(CALLS / THREADS));
            }
        })
    };
    let mut lost = Samples::default();
    let mut answers = Answers::default();
    for _ in 0..rounds {
        let daemon = Observer::mountscope(sandbox, &[]);
        answers.during(sandbox, &daemon, work);
        let tally = Tally::of(daemon, sandbox, &sandbox.path("toggled"));
        lost.push(100.0 * (CALLS - tally.calls) as f64 / CALLS as f64);
    }
    heading(&format!(
        "{THREADS} threads bind and unmount; each loss is counted, and the table ends exact"
    ));
    lost.show("calls lost", "%");
    answers.show("meanwhile");
    let [our_probes, peers_probes] = in_probes(sandbox, work);
    figure("mountscope's probes, for a call", our_probes, "µs");
    figure("mountsnoop's", peers_probes, "µs");
}
