//! Measures how long the daemon takes to answer while it is busy, in elapsed time.

use std::{
    sync::Mutex,
    thread,
    time::{Duration, Instant},
};

use mountscope_tests::{Sandbox, while_repeating};

use crate::{
    client::{Client, request},
    observer::Observer,
    report::{Samples, at_most},
};

/// The target: no answer may take longer than this.
const PROMPT_MS: f64 = 1000.0;

#[derive(Default)]
pub struct Answers {
    checks: Samples,
    stale: Samples,
    health: Samples,
}

impl Answers {
    /// Queries the daemon again and again while `work` runs, and until the daemon has caught up.
    pub fn during(&mut self, sandbox: &Sandbox, daemon: &Observer, work: impl FnOnce()) {
        let routes = ["/v1/check?path=/", "/healthz"];
        let [checks, others] = routes.map(|route| QueryTimer::new(sandbox, route));
        while_repeating(&[&|| checks.ask(), &|| others.ask()], || {
            work();
            daemon.settle();
        });
        let (slowest, stale) = checks.into_worst();
        let (held_up, _) = others.into_worst();
        self.checks.push(slowest);
        self.stale.push(stale);
        self.health.push(held_up);
    }

    pub fn show(&self, when: &str) {
        at_most("ms", self.checks.show(&format!("slowest `check` {when}"), "ms"), PROMPT_MS);
        self.stale.show("answers that said `stale`", "");
        self.health.show("slowest /healthz", "ms");
    }
}

struct QueryTimer {
    request: Vec<u8>,
    /// The connection, the longest wait for an answer, and how many answers were stale.
    state: Mutex<(Client, Duration, u32)>,
}

impl QueryTimer {
    fn new(sandbox: &Sandbox, route: &str) -> Self {
        let state = Mutex::new((Client::of_daemon(sandbox), Duration::ZERO, 0));
        Self { request: request("GET", route, ""), state }
    }

    fn ask(&self) {
        let (client, slowest, stale) = &mut *self.state.lock().unwrap();
        let asked = Instant::now();
        *stale += u32::from(client.ask(&self.request).contains(r#""stale":true"#));
        *slowest = asked.elapsed().max(*slowest);
        thread::sleep(Duration::from_millis(40));
    }

    fn into_worst(self) -> (f64, f64) {
        let (_, slowest, stale) = self.state.into_inner().unwrap();
        (slowest.as_secs_f64() * 1000.0, stale.into())
    }
}
