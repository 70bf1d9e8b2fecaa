//! Whether the daemon goes on answering under extreme load: a stack of mounts on one path, or a
//! stream of short-lived containers.

use std::{os::unix::net::UnixStream, sync::Mutex, time::Instant};

use mountscope_tests::{Sandbox, mounts, while_repeating};
use rustix::mount::{MountFlags, UnmountFlags, mount_remount, unmount};

use crate::{
    answers::Answers,
    client::{Client, request},
    load::{Standing, at_rate},
    observer::{Observer, assert_exact},
    report::{Samples, at_most, heading},
};

const DOUBLINGS: u32 = 14;
const CONTAINERS: usize = 500;

pub fn stack(sandbox: &Sandbox, rounds: usize) {
    let [mut growing, mut remounting, mut falling] = <[Answers; 3]>::default();
    let [mut starting, mut waiting] = <[Samples; 2]>::default();
    let shared = sandbox.path("shared");
    for _ in 0..rounds {
        let daemon = Observer::mountscope(sandbox, &[]);
        let mut stack = String::new();
        growing.during(sandbox, &daemon, || stack = mounts::stack(&shared, DOUBLINGS));
        let read_only = MountFlags::BIND | MountFlags::RDONLY;
        remounting.during(sandbox, &daemon, || mount_remount(&stack, read_only, "").unwrap());
        assert_exact(sandbox);
        drop(daemon);

        let started = Instant::now();
        let slowest = Mutex::new(0.0);
        let ask = |route| {
            let Ok(stream) = UnixStream::connect(sandbox.socket()) else { return };
            let asked = Instant::now();
            Client::new(stream).ask(&request("GET", route, ""));
            let mut slowest = slowest.lock().unwrap();
            *slowest = f64::max(*slowest, asked.elapsed().as_secs_f64() * 1000.0);
        };
        let daemon = while_repeating(&[&|| ask("/healthz"), &|| ask("/v1/status")], || {
            Observer::mountscope(sandbox, &[])
        });
        starting.push(started.elapsed().as_secs_f64() * 1000.0);
        waiting.push(slowest.into_inner().unwrap());
        falling.during(sandbox, &daemon, || unmount(&shared, UnmountFlags::DETACH).unwrap());
        assert_exact(sandbox);
    }
    heading(&format!("{} mounts on one path: by the clock", (1 << DOUBLINGS) - 1));
    growing.show("while they are stacked");
    remounting.show("after a remount there");
    falling.show("while they are unmounted");
    at_most("ms", starting.show("starting beside them", "ms"), 5000.0);
    at_most("ms", waiting.show("slowest /healthz or `status` meanwhile", "ms"), 1000.0);
}

pub fn containers(sandbox: &Sandbox, rounds: usize) {
    let mut answers = Answers::default();
    let mut cost = Samples::default();
    let _standing = Standing::new(sandbox, 100);
    let root = sandbox.dir("container");
    let churn = || at_rate(CONTAINERS, 100, |_| mounts::brief_container(&root));
    for _ in 0..rounds {
        let daemon = Observer::mountscope(sandbox, &[]);
        cost.push(daemon.spent_on(churn) / CONTAINERS as f64);
        answers.during(sandbox, &daemon, churn);
        assert_exact(sandbox);
    }
    heading("A container's namespace is made and destroyed 100 times a second");
    cost.show("CPU for each container", "µs");
    answers.show("meanwhile");
}
