//! Abuses one daemon that has every feature on, for as many minutes as the argument says, in laps, during which its
//! own log hangs. After each lap the table must be exact, and the daemon must hold no more than it did early on.

mod abuse;
mod holdings;
mod pods;
mod stream;

use std::{
    env,
    process::{Child, Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use holdings::Holdings;
use mountscope_tests::{
    Api, Sandbox, binary, eventually,
    every_feature::EveryFeature,
    fuse::{self, Fuse},
    mounts, wait_until,
};
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use serde_json::json;
use stream::Stream;

const MIN_LAP: Duration = Duration::from_secs(10);
const MAX_LAPS: u32 = 20;

/// Killed when dropped.
struct Victim(Child);

impl Victim {
    fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.0.id() as i32), signal).unwrap();
    }
}

impl Drop for Victim {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

fn main() {
    let minutes =
        env::args().nth(1).and_then(|minutes| minutes.parse().ok()).filter(|minutes| *minutes > 0);
    let length = Duration::from_secs(60) * minutes.expect("give a positive number of minutes");
    let lap = MIN_LAP.max(length / MAX_LAPS);

    let sandbox = Sandbox::enter();
    let root = sandbox.dir("executor");
    // A hung mount must become an alert within a lap.
    let script =
        r#"log=$1; shift; exec "$0" run --stuck-after 500ms --blocked-after 1s "$@" 2>>"$log""#;
    let features = EveryFeature::start(&sandbox);
    let disk = Fuse::mount(sandbox.path("logs"));
    let mut command = Command::new("sh");
    command.args(["-c", script]).arg(binary()).args([
        &sandbox.path(&format!("logs/{}", fuse::LOG)),
        "--allow-under",
        &root,
    ]);
    features.configure(&mut command).env("MOUNTSCOPE_SOCKET", sandbox.socket());
    let mut daemon = Victim(command.stdout(Stdio::piped()).spawn().unwrap());
    // If a check fails, the disk must die first, or the daemon could not be reaped.
    let disk = disk;
    let stream = Stream::follow(daemon.0.stdout.take().unwrap());
    let mut api = Api::connect(&sandbox.socket());

    // Even a short soak must have each kind of fault.
    (0..pods::KINDS_OF_FAULT).for_each(|_| pods::live_and_suffer(&sandbox, &features));
    compute_after_an_unmount(&sandbox);

    let started = Instant::now();
    let mut history = Vec::new();
    for seed in 0..length.as_secs() / lap.as_secs() {
        disk.withhold_answers();
        abuse::lap(&sandbox, &features, &daemon, lap, seed);
        disk.resume();
        // After a burst and a pause, the daemon releases its free memory, which could otherwise hide a leak.
        abuse::burst(&sandbox, 1000);
        thread::sleep(Duration::from_secs(1));
        wait_until("the daemon to come to rest", || {
            let status = api.get("/v1/status").expect(200);
            status["stale"] == false
                && status["in_flight"] == json!([])
                && api.get("/v1/operations").expect(200)["operations"] == json!([])
        });
        assert!(api.get("/v1/mounts?format=mountinfo").body == mounts::mountinfo(), "wrong table");
        history.push(Holdings::at_rest(daemon.0.id()));
        println!("{:>5} s  {}", started.elapsed().as_secs(), history[history.len() - 1]);
    }
    assert!(features.exports() > 0 && !features.api_server.events().is_empty());
    holdings::assert_flat(&history);
    holdings::await_end_of_floods(daemon.0.id());

    let table =
        api.get(&format!("/v1/mounts?resolve=false&under={}", sandbox.path("churn"))).expect(200);
    daemon.signal(Signal::SIGTERM);
    assert!(eventually("the daemon to exit", || daemon.0.try_wait().unwrap()).success());
    stream.assert_adds_up_to(&table["mounts"]);
}

/// The daemon loads one probe only when a thread makes no syscall after its unmount. Otherwise it could gain that
/// descriptor in any lap.
fn compute_after_an_unmount(sandbox: &Sandbox) {
    abuse::burst(sandbox, 1);
    let unmounted = Instant::now();
    while unmounted.elapsed() < Duration::from_secs(1) {}
}
