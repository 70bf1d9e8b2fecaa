//! Whether the daemon goes on answering on the worst day.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::{Duration, Instant},
};

use mountscope_tests::{Api, Sandbox, mounts};
use rustix::mount::{UnmountFlags, unmount};

use crate::{
    client::{Client, request},
    load::{Standing, at_rate},
    observer::Observer,
    report::{Samples, heading},
};

const DOUBLINGS: u32 = 14;
const CONTAINERS: usize = 500;

/// In milliseconds, while `work` runs and until the daemon has caught up.
pub fn slowest_answer_during(sandbox: &Sandbox, daemon: &Observer, work: impl FnOnce()) -> f64 {
    let (done, mut client) = (AtomicBool::new(false), Client::of_daemon(sandbox));
    let check = request("GET", "/v1/check?path=/", "");
    let ask = || {
        let mut slowest = Duration::ZERO;
        while !done.load(Ordering::Relaxed) {
            let asked = Instant::now();
            client.ask(&check);
            slowest = slowest.max(asked.elapsed());
            thread::sleep(Duration::from_millis(20));
        }
        slowest.as_secs_f64() * 1000.0
    };
    thread::scope(|scope| {
        let asker = scope.spawn(ask);
        work();
        daemon.settle();
        done.store(true, Ordering::Relaxed);
        asker.join().unwrap()
    })
}

pub fn run(sandbox: &Sandbox, rounds: usize) {
    let [mut growing, mut standing, mut starting, mut falling, mut containers, mut cost] =
        <[Samples; 6]>::default();
    let (shared, root) = (sandbox.path("shared"), sandbox.dir("container"));
    let assert_exact = || {
        let table = Api::connect(&sandbox.socket()).get("/v1/mounts?format=mountinfo").body;
        assert!(table == mounts::mountinfo(), "wrong table");
    };
    let _others = Standing::new(sandbox, 100);
    for _ in 0..rounds {
        let daemon = Observer::mountscope(sandbox, &[]);
        growing.push(slowest_answer_during(sandbox, &daemon, || {
            drop(mounts::pile(&shared, DOUBLINGS))
        }));
        // Healing comes by within this time.
        standing.push(slowest_answer_during(sandbox, &daemon, || {
            thread::sleep(Duration::from_secs(3))
        }));
        drop(daemon);

        let started = Instant::now();
        let daemon = Observer::mountscope(sandbox, &[]);
        starting.push(started.elapsed().as_secs_f64() * 1000.0);
        let detach = || unmount(&shared, UnmountFlags::DETACH).unwrap();
        falling.push(slowest_answer_during(sandbox, &daemon, detach));
        assert_exact();

        let churn = || at_rate(CONTAINERS, 100, |_| mounts::brief_container(&root));
        let spent =
            daemon.spent_on(|| containers.push(slowest_answer_during(sandbox, &daemon, churn)));
        cost.push(spent / CONTAINERS as f64);
        assert_exact();
    }
    heading(&format!("{} mounts on one path: by the clock", (1 << DOUBLINGS) - 1));
    growing.show("slowest `check` while they pile up", "ms");
    standing.show("while they stand", "ms");
    falling.show("while they are unmounted", "ms");
    starting.show("starting beside them", "ms");
    heading("A container's namespace is made and destroyed 100 times a second");
    containers.show("slowest `check`, by the clock", "ms");
    cost.show("CPU for each container", "µs");
}
