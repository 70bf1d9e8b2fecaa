//! A large table slows the start of every container. This measures how much of that `profile` explains.

use std::time::Instant;

use mountscope_tests::{Background, Sandbox, bundle::Bundle};
use serde_json::Value;

use crate::{
    load::Standing,
    observer::Observer,
    report::{Samples, at_most, heading},
};

const MOUNTS: usize = 10_000;
const STARTS: u32 = 10;
const PARTS: [&str; 3] = ["mount calls", "reading mountinfo", "copying and tearing down"];

pub fn run(sandbox: &Sandbox, rounds: usize) {
    heading("`runc run` of a container that exits at once, by the clock and as `profile` sees it");
    let bundle = Bundle::new(sandbox, &[], &["/bin/true"]);
    let mut standing = Standing::new(sandbox, 0);
    let _daemon = Observer::mountscope(sandbox, &[]);
    let [(quick, explained_quick), (slow, explained_slow)] = [0, MOUNTS].map(|mounts| {
        standing.grow_to(mounts);
        let mut whole = Samples::default();
        let mut parts = PARTS.map(|_| Samples::default());
        for _ in 0..rounds {
            let profile = Background::watching(sandbox, &["profile", "--json"]);
            let began = Instant::now();
            assert!((0..STARTS).all(|_| bundle.run()));
            whole.push((began.elapsed() / STARTS).as_secs_f64() * 1e3);
            let report: Value = serde_json::from_str(&profile.interrupt()).unwrap();
            let cost = &report["table_cost"];
            let times = [&report["total"]["total_ns"], &cost["read_ns"], &cost["copy_ns"]];
            for (samples, time) in parts.iter_mut().zip(times) {
                samples.push(time.as_f64().unwrap() / 1e6 / f64::from(STARTS));
            }
        }
        let whole = whole.show(&format!("a start beside {mounts} more mounts"), "ms");
        (
            whole,
            parts
                .iter()
                .zip(PARTS)
                .map(|(figure, name)| figure.show(&format!("  {name}"), "ms"))
                .sum::<f64>(),
        )
    });
    let explained = 100.0 * (explained_slow - explained_quick) / (slow - quick);
    at_most("per cent of the slowdown that is not explained", (100.0 - explained).abs(), 20.0);
}
