//! Whether a change costs more in a large table, as it does for those who re-read mountinfo.

use mountscope_tests::{Sandbox, mounts};

use crate::{
    cpu,
    load::{Standing, Toggle},
    observer::Observer,
    report::{Samples, at_most, heading},
};

const CHANGES: usize = 4000;
const PER_SECOND: u32 = 1000;
const READS: usize = 20;

pub fn run(sandbox: &Sandbox, rounds: usize) {
    let toggle = Toggle::of_pod(sandbox);
    let watch = |observer: Observer, mark: &str| {
        let spent = observer.spent_on(|| toggle.paced(CHANGES, PER_SECOND));
        let lines = observer.into_lines();
        let seen =
            lines.filter(|line| line.contains(toggle.target()) && line.contains(mark)).count();
        (spent / CHANGES as f64, seen)
    };
    let ours = || {
        let (spent, seen) = watch(Observer::mountscope(sandbox, &[]), r#""type":"mount."#);
        assert_eq!(seen, CHANGES);
        spent
    };
    let [mut few, mut many, mut reads, mut polling, mut missed] = <[Samples; 5]>::default();
    for _ in 0..rounds {
        let mut standing = Standing::new(sandbox, 100);
        few.push(ours());
        // findmnt gets only 1,000 mounts. With 10,000, it takes many seconds to compare two
        // readings of the table.
        standing.grow_to(1000);
        let (spent, seen) = watch(Observer::findmnt(sandbox), "");
        polling.push(spent);
        missed.push(100.0 * CHANGES.saturating_sub(seen) as f64 / CHANGES as f64);
        standing.grow_to(10_000);
        many.push(ours());
        reads.push(
            cpu::spent_on(|| (0..READS).for_each(|_| drop(mounts::mountinfo()))) / READS as f64,
        );
    }
    heading(&format!("{PER_SECOND} changes a second: CPU for each"));
    let few = few.show("mountscope, with 100 mounts", "µs");
    let many = many.show("mountscope, with 10,000", "µs");
    at_most("ratio", many / few, 1.5);
    at_most("ratio", many / reads.show("one read of mountinfo, with 10,000", "µs"), 0.001);
    polling.show("findmnt --poll, with 1,000", "µs");
    missed.show("changes that it misses", "%");
}
