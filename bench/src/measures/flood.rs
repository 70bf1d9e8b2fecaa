//! What a plain user's failing calls do to the log, to the executor and to the daemon's CPU.

use std::{
    thread,
    time::{Duration, Instant},
};

use mountscope_tests::{Api, Sandbox, floods::fail_as_nobody};
use serde_json::json;

use crate::{
    observer::{Observer, assert_exact},
    report::{at_most, figure, heading},
};

const LENGTH: Duration = Duration::from_secs(6);

pub fn run(sandbox: &Sandbox, _rounds: usize) {
    for count in [1, 5000] {
        heading(&format!("A plain user fails to mount for 6 s, on {count} targets"));
        let targets: Vec<String> =
            (0..count).map(|number| sandbox.dir(&format!("flood/{number}"))).collect();
        let daemon = Observer::mountscope(sandbox, &["--allow-under", &sandbox.dir("volumes")]);
        let mut api = Api::connect(&sandbox.socket());
        let mut slowest = Duration::ZERO;
        let target = sandbox.path("volumes/one");
        let began = Instant::now();
        let calls = thread::scope(|scope| {
            let flood = scope.spawn(|| fail_as_nobody(&targets, |_| began.elapsed() < LENGTH));
            while !flood.is_finished() {
                let asked = Instant::now();
                api.post("/v1/mount", &json!({"fstype": "tmpfs", "target": target})).expect(200);
                slowest = slowest.max(asked.elapsed());
                api.post("/v1/unmount", &json!({"target": target})).expect(200);
                thread::sleep(Duration::from_millis(200));
            }
            flood.join().unwrap()
        });
        assert_exact(sandbox);
        let bytes: usize = daemon.into_lines().map(|line| line.len() + 1).sum();
        figure("failing calls", calls as f64, "");
        at_most("MiB of log", bytes as f64 / f64::from(1 << 20), 5.0);
        at_most("the executor's slowest answer, in seconds", slowest.as_secs_f64(), 1.0);
    }
}
