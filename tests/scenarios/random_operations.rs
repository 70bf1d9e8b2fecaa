//! The table against the kernel's own, under random mount operations.

use std::{sync::Barrier, thread};

use mountscope_tests::{
    Daemon, Sandbox,
    churn::Churn,
    host::{self, seed},
    processes, wait_until,
};

const THREADS: u64 = 4;

/// A table that is only right because it was read afresh would hide a broken source. `excuses` is how many resyncs
/// for lost records are allowed.
fn assert_no_needless_resync(mut daemon: Daemon, excuses: usize) {
    assert!(daemon.stop().success());
    let resyncs = daemon.events_of("resync");
    let (for_losses, others): (Vec<_>, Vec<_>) = resyncs
        .iter()
        .partition(|event| event["resync"]["reason"] == "the probes' records were lost");
    assert!(others.is_empty(), "{others:?}");
    let lost = daemon.events_of("lost");
    assert!(for_losses.len() <= excuses, "{for_losses:?} with {excuses} excuses, after {lost:?}");
}

fn compare_after_each(source: &str, set_up: impl FnOnce(&mut Churn)) {
    let sandbox = Sandbox::enter();
    let daemon = Daemon::start(&sandbox, &["--table-source", source]);
    let mut churn = Churn::new(sandbox.root(), seed());
    set_up(&mut churn);
    for round in 0..host::rounds(3000, 300) {
        let operation = churn.step();
        if let Some(difference) = daemon.table_difference() {
            panic!("after operation {round}, {operation}, {difference}");
        }
    }
    assert_no_needless_resync(daemon, 0);
}

/// A call must end even if the kernel has skipped the probe on its exit, or it would be reported as stuck.
fn await_no_call_in_flight(daemon: &Daemon) {
    wait_until("our calls to be no longer in flight", || {
        let status = daemon.status();
        let calls = status["in_flight"].as_array().unwrap();
        calls.iter().all(|call| call["process"]["pid"] != std::process::id())
    });
}

/// Threads work on the same mounts at once, and stop now and then for a comparison.
fn compare_between_bursts(source: &str) {
    let sandbox = Sandbox::enter();
    let daemon = Daemon::start(&sandbox, &["--table-source", source]);
    let bursts = host::rounds(3000, 300) / 20;
    let pause = Barrier::new(THREADS as usize + 1);
    let differences: Vec<String> = thread::scope(|scope| {
        for index in 0..THREADS {
            let mut churn = Churn::new(sandbox.root(), seed() * 100 + index);
            churn.tangles = index % 2 == 1;
            let pause = &pause;
            scope.spawn(move || {
                for _ in 0..bursts {
                    (0..5).for_each(|_| drop(churn.step()));
                    pause.wait();
                    pause.wait();
                }
            });
        }
        let compare = |_| {
            pause.wait();
            let difference = std::panic::catch_unwind(|| {
                let difference = daemon.table_difference();
                await_no_call_in_flight(&daemon);
                difference
            });
            let difference = difference.unwrap_or_else(|_| Some("is the panic above".to_owned()));
            pause.wait();
            difference
        };
        (0..bursts).filter_map(compare).collect()
    });
    assert!(
        differences.is_empty(),
        "{} mismatches, the first {}",
        differences.len(),
        differences[0]
    );
    // If a thread is preempted inside a probe, the kernel skips that probe for the others, and counts each time.
    let skipped_probes = processes::probe_count(daemon.pid(), "recursion_misses");
    assert_no_needless_resync(daemon, skipped_probes);
}

#[scenario(Ci(Linux6_1), Matrix)]
fn the_event_source_is_exact_after_each_operation() {
    let source = host::event_source();
    compare_after_each(source, |churn| churn.renames = source != "fanotify");
}

#[scenario(Ci(Linux6_12))]
fn the_event_source_is_exact_in_tangles_of_peers_and_slaves() {
    compare_after_each(host::event_source(), |churn| churn.tangles = true);
}

#[test]
fn rescan_is_exact_after_each_operation() {
    compare_after_each("rescan", |churn| churn.renames = true);
}

#[scenario(Ci(Linux6_12TwoCpus), Matrix)]
fn the_event_source_is_exact_with_several_threads() {
    compare_between_bursts(host::event_source());
}

#[test]
fn rescan_is_exact_with_several_threads() {
    compare_between_bursts("rescan");
}
