//! What the rest of the host pays for being traced.

use std::hint::black_box;

use mountscope_tests::{Api, Sandbox};

use crate::{
    cpu,
    observer::Observer,
    report::{Samples, at_most, heading},
};

const CALLS: usize = 5_000_000;

pub fn run(sandbox: &Sandbox, rounds: usize) {
    let nanoseconds = || {
        let work = || (0..CALLS).for_each(|_| _ = black_box(rustix::process::getppid()));
        cpu::spent_on(work) * 1000.0 / CALLS as f64
    };
    let [mut alone, mut ours, mut peers] = <[Samples; 3]>::default();
    let mut source = String::new();
    for _ in 0..rounds {
        alone.push(nanoseconds());
        let daemon = Observer::mountscope(sandbox, &[]);
        source =
            Api::connect(&sandbox.socket()).get("/v1/status").json()["call_source"].to_string();
        ours.push(nanoseconds());
        drop(daemon);
        let _peer = Observer::mountsnoop(sandbox);
        peers.push(nanoseconds());
    }
    heading("An unrelated syscall: getppid");
    alone.show("alone", "ns");
    let ours = ours.show(&format!("under mountscope, with {source}"), "ns");
    at_most("ratio", ours / peers.show("under mountsnoop", "ns"), 1.1);
}
