//! The log and the CPU for what a real node does all day: runc starts containers, and runs probes in them.

use std::process::Command;

use mountscope_tests::{Sandbox, bundle::Bundle, container::Container};

use crate::{
    observer::Observer,
    report::{Samples, at_most, heading},
};

const TIMES: usize = 100;

#[derive(Default)]
struct Costs {
    process: Samples,
    probes: Samples,
    log: Samples,
}

pub fn run(sandbox: &Sandbox, rounds: usize) {
    let volumes = ["token", "config", "data"].map(|name| (sandbox.dir(name), format!("/{name}")));
    let volumes = Vec::from_iter(volumes.iter().map(|(source, target)| (&**source, &**target)));
    let short_lived = Bundle::new(sandbox, &volumes, &["/bin/true"]);
    let (ratio, log) =
        compare(sandbox, rounds, "A container's start", || assert!(short_lived.run()));
    at_most("ratio of the processes' CPU", ratio, 1.0);
    at_most("bytes of log", log, 1500.0);

    let running = Bundle::new(sandbox, &volumes, &["/bin/sleep", "3600"]);
    let state = format!("--root={}", running.directory.join("state").display());
    let arguments = [state, "exec".to_owned(), running.name.clone(), "/bin/true".to_owned()];
    let _container = Container::of_bundle(running, &[]);
    let exec = || assert!(Command::new("runc").args(&arguments).status().unwrap().success());
    let (_, log) = compare(sandbox, rounds, "An exec", exec);
    at_most("bytes of log", log, 0.0);
}

/// Gives the ratio of our CPU to mountsnoop's, and the bytes of our log.
fn compare(sandbox: &Sandbox, rounds: usize, what: &str, work: impl Fn()) -> (f64, f64) {
    let [mut ours, mut peers] = <[Costs; 2]>::default();
    let watch = |observer: Observer, costs: &mut Costs| {
        observer.await_ticks();
        let log_before = observer.printed_bytes();
        let mut in_probes = 0.0;
        let spent = observer.spent_on(|| {
            in_probes = observer.probes_spent_on(|| (0..TIMES).for_each(|_| work()));
            observer.await_ticks();
        });
        costs.process.push(spent / TIMES as f64);
        costs.probes.push(in_probes / TIMES as f64);
        costs.log.push((observer.printed_bytes() - log_before) as f64 / TIMES as f64);
    };
    for _ in 0..rounds {
        watch(Observer::mountscope(sandbox, &[]), &mut ours);
        watch(Observer::mountsnoop(sandbox), &mut peers);
    }
    heading(&format!("{what} with runc, {TIMES} times in a row"));
    let show = |name: &str, costs: &Costs| {
        let process = costs.process.show(name, "µs");
        costs.probes.show("  its probes, in other processes", "µs");
        (process, costs.log.show("  its log", "bytes"))
    };
    let (process, log) = show("mountscope", &ours);
    (process / show("mountsnoop", &peers).0, log)
}
