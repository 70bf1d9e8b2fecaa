//! How long the daemon takes to go. That depends on its probes, so run this in a guest too.

use std::time::Instant;

use mountscope_tests::{Daemon, Sandbox};

use crate::report::{Samples, at_most, heading};

pub fn run(sandbox: &Sandbox, rounds: usize) {
    let mut seconds = Samples::default();
    let mut sources = String::new();
    for _ in 0..rounds {
        let mut daemon = Daemon::start(sandbox, &[]);
        let status = daemon.status();
        sources = format!("with {} and {}", status["table_source"], status["call_source"]);
        let signalled = Instant::now();
        assert!(daemon.stop().success());
        seconds.push(signalled.elapsed().as_secs_f64());
    }
    heading("From SIGTERM until the process has gone: by the clock");
    at_most("seconds", seconds.show(&sources, "s"), 2.0);
}
