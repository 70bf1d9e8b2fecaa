//! The cost of a call at the pace of a real node, where waking up costs more than the work.

use mountscope_tests::Sandbox;

use crate::{
    load::Toggle,
    observer::Observer,
    report::{Samples, at_most, heading},
};

const SECONDS: usize = 4;

pub fn run(sandbox: &Sandbox, rounds: usize) {
    let toggle = Toggle::of_pod(sandbox);
    for per_second in [100, 1000] {
        let calls = SECONDS * per_second as usize;
        let watch = |observer: Observer, mark: &str| {
            let spent = observer.spent_on(|| toggle.paced(calls, per_second));
            let lines = observer.into_lines();
            let seen = lines.filter(|line| line.contains(toggle.target()) && line.contains(mark));
            assert_eq!(seen.count(), calls);
            spent / calls as f64
        };
        let [mut ours, mut peers] = <[Samples; 2]>::default();
        for _ in 0..rounds {
            ours.push(watch(Observer::mountscope(sandbox, &[]), r#""type":"call""#));
            peers.push(watch(Observer::mountsnoop(sandbox), ""));
        }
        heading(&format!("{per_second} calls a second on a pod's volume"));
        let ours = ours.show("mountscope, for a call and its change", "µs");
        at_most("ratio", ours / peers.show("mountsnoop, for a call", "µs"), 1.0);
    }
}
