//! How soon `--auto-fix rebind` has a container working again.

use std::time::Instant;

use mountscope_tests::{Sandbox, container::Container, fuse::Fuse, wait_until};

use crate::{
    observer::Observer,
    report::{Samples, at_most, heading},
};

pub fn run(sandbox: &Sandbox, rounds: usize) {
    heading("From the host's fresh FUSE mount until ten containers work again, by the clock");
    let volume = sandbox.path("volume");
    let _daemon = Observer::mountscope(sandbox, &["--auto-fix", "rebind", "--scope", "namespace"]);
    let mut server = Fuse::mount(&volume);
    let mut times = Samples::default();
    let mut slowest: f64 = 0.0;
    for _ in 0..rounds {
        let containers = [(); 10].map(|()| Container::runc(sandbox, &[(&volume, "/data")]));
        drop(server);
        server = Fuse::mount(&volume);
        let mounted = Instant::now();
        let works = |container: &Container| {
            rustix::fs::statfs(format!("/proc/{}/root/data", container.pid)).is_ok()
        };
        assert!(!containers.iter().any(works));
        wait_until("the repair", || containers.iter().all(works));
        times.push(mounted.elapsed().as_secs_f64());
        slowest = slowest.max(mounted.elapsed().as_secs_f64());
    }
    times.show("a driver that is back at once", "s");
    at_most("seconds, at the slowest", slowest, 5.0);
}
