//! `profile` over a period or a command.

use std::{
    fs, thread,
    time::{Duration, Instant},
};

use mountscope_tests::{Background, Daemon, Sandbox, faults, fuse::Fuse, host, mounts, wait_until};
use rustix::mount::{MountFlags, mount};
use serde_json::{Value, json};

/// The row of a report's table whose `key` is `value`.
#[track_caller]
fn row<'a>(rows: &'a Value, key: &str, value: &str) -> &'a Value {
    let found = rows.as_array().unwrap().iter().find(|row| row[key] == value);
    found.unwrap_or_else(|| panic!("no {key} is {value} in {rows}"))
}

fn parsed(report: &str) -> Value {
    serde_json::from_str(report).unwrap_or_else(|error| panic!("{error}: {report}"))
}

/// A request at the server would not tell: it may be the daemon's own, for a sign of life.
fn wait_for_call_on(daemon: &Daemon, target: &str) {
    wait_until("the call to be in flight", || {
        daemon.status()["in_flight"].as_array().unwrap().iter().any(|call| call["target"] == target)
    });
}

/// Frees the caller also if the test fails.
struct Resume<'a>(&'a Fuse);

impl Drop for Resume<'_> {
    fn drop(&mut self) {
        self.0.resume();
    }
}

/// Holds `call` up in its path walk. Gives the least and the most that it can have taken.
fn slowed(
    fuse: &Fuse,
    has_begun: impl Fn(),
    delay: Duration,
    call: impl FnOnce() + Send,
) -> [u64; 2] {
    fuse.withhold_answers();
    thread::scope(|scope| {
        let _resume = Resume(fuse);
        let caller = scope.spawn(|| {
            let started = Instant::now();
            call();
            started.elapsed()
        });
        has_begun();
        // This is the workload, and no wait for a condition.
        thread::sleep(delay);
        fuse.resume();
        [delay, caller.join().unwrap()].map(|time| time.as_nanos() as u64)
    })
}

#[test]
fn percentiles_agree_with_the_workloads_clock_and_the_slowest_is_the_right_one() {
    let sandbox = Sandbox::enter();
    let fuse = Fuse::mount(sandbox.path("fuse"));
    let target = sandbox.path("fuse/dir");
    let daemon = Daemon::start(&sandbox, &[]);
    let profile = Background::watching(&sandbox, &["profile", "--json"]);
    let has_begun = || wait_for_call_on(&daemon, &target);
    let mut mounted = Vec::new();
    let mut unmounted = Vec::new();
    for round in [3, 9, 1, 10, 5, 7, 2, 8, 4, 6] {
        let source = format!("round-{round}");
        let attach = || mount(&*source, &*target, "tmpfs", MountFlags::empty(), None).unwrap();
        mounted.push((slowed(&fuse, has_begun, Duration::from_millis(40 * round), attach), source));
        let detach = || mounts::unmount(&target);
        unmounted.push((
            slowed(&fuse, has_begun, Duration::from_millis(15 * round), detach),
            String::new(),
        ));
    }
    let report = parsed(&profile.interrupt());

    for (operation, times) in [("mount", &mounted), ("unmount", &unmounted)] {
        let row = row(&report["operations"], "operation", operation);
        assert_eq!((&row["count"], &row["errors"]), (&json!(10), &json!(0)), "{report}");
        for (key, rank) in [("p50_ns", 5), ("p90_ns", 9), ("p99_ns", 10), ("max_ns", 10)] {
            let [least, most] = [0, 1].map(|side| {
                let mut times: Vec<u64> = times.iter().map(|(bounds, _)| bounds[side]).collect();
                times.sort_unstable();
                times[rank - 1]
            });
            let reported = row[key].as_u64().unwrap();
            println!("{operation} {key}: reported {reported}, the caller's clock {most}");
            assert!((least..=most + most / 50).contains(&reported), "{operation} {key}");
        }
    }
    // On a loaded machine another round may overtake the one that was held longest.
    let slowest = &report["slowest"][0];
    let took = slowest["duration_ns"].as_u64().unwrap();
    let source = slowest["source"].as_str();
    let is_it = |([_, most], name): &([u64; 2], String)| {
        *name == source.unwrap_or_default() && took <= most + most / 50
    };
    assert!(took >= 400_000_000 && mounted.iter().chain(&unmounted).any(is_it), "{slowest}");
    assert_eq!(slowest["process"]["pid"], std::process::id());
}

#[test]
fn ctrl_c_reports_every_call_that_returned_and_the_one_that_did_not() {
    let sandbox = Sandbox::enter();
    let fuse = Fuse::mount(sandbox.path("fuse"));
    let stuck = sandbox.path("fuse/dir");
    let daemon = Daemon::start(&sandbox, &[]);
    let profile = Background::watching(&sandbox, &["profile", "--json", "--for", "1h"]);
    let rounds = host::rounds(500, 50);
    fuse.withhold_answers();
    let report = thread::scope(|scope| {
        let _resume = Resume(&fuse);
        scope.spawn(|| mount("x", &*stuck, "tmpfs", MountFlags::empty(), None));
        wait_for_call_on(&daemon, &stuck);
        (0..rounds).for_each(|round| mounts::tmpfs(sandbox.path(&round.to_string())));
        parsed(&profile.interrupt())
    });
    assert_eq!(
        (&row(&report["operations"], "fstype", "tmpfs")["count"], &report["lost"]),
        (&json!(rounds), &json!(0))
    );
    assert_eq!(row(&report["in_flight"], "target", &stuck)["syscall"], "mount");
}

#[test]
fn a_command_gets_helpers_failures_readers_and_a_page() {
    let sandbox = Sandbox::enter();
    let target = sandbox.dir("<img src=x>");
    let page = sandbox.path("report.html");
    let script = r#"echo noise
        for _ in 1 2 3; do
            mount -t tmpfs x "$0"; cat /proc/self/mountinfo >/dev/null; umount "$0"
            mount -t tmpfs -o size=nonsense x "$0"
        done; exit 5"#;
    let arguments = ["profile", "--json", "--by", "process", "--html", &page];
    let output = sandbox.command(&arguments).args(["--", "sh", "-c", script, &target]).output();
    let output = output.unwrap();
    assert_eq!(output.status.code(), Some(5), "{}", String::from_utf8_lossy(&output.stderr));
    let report = parsed(&String::from_utf8(output.stdout).unwrap());

    assert_eq!(row(&report["groups"], "name", "umount")["count"], 3);
    let failures = report["failures"].as_array().unwrap();
    let is_ours = |row: &&Value| row["error"] == "EINVAL" && row["fstype"] == "tmpfs";
    assert_eq!(failures.iter().find(is_ours).unwrap()["count"], 3);
    let helper = row(&report["helpers"], "name", "mount");
    assert_eq!((&helper["count"], &helper["errors"]), (&json!(6), &json!(3)));
    let [in_calls, total] = ["syscall_ns", "total_ns"].map(|key| helper[key].as_u64().unwrap());
    assert!(0 < in_calls && in_calls < total, "{helper}");
    assert_eq!(row(&report["readers"], "name", "cat")["processes"], 3);
    let page = fs::read_to_string(page).unwrap();
    assert!(page.contains("&lt;img src=x&gt;") && !page.contains("<img"));
}

#[test]
fn a_period_ends_by_itself_and_a_daemon_that_stops_still_leaves_a_report() {
    let sandbox = Sandbox::enter();
    let mut daemon = Daemon::start(&sandbox, &[]);
    assert!(sandbox.stdout(&["profile", "--for", "100ms"]).contains("No mount call returned."));
    let mut profile = Background::watching(&sandbox, &["profile"]);
    mounts::tmpfs(sandbox.path("a"));
    daemon.wait_for("call", |_| true);
    daemon.stop();
    assert_eq!(profile.exit_code(), Some(1));
    let text = profile.stdout();
    assert!(text.contains("for 1 action") && text.contains("The daemon stopped"), "{text}");
}

#[test]
fn a_finding_that_is_open_before_the_period_is_in_the_report() {
    let sandbox = Sandbox::enter();
    let mut daemon = Daemon::start(&sandbox, &[]);
    let volume = sandbox.path("volume");
    let _disk = faults::mounted("ext4", &volume, "rw");
    faults::shut_down(&volume);
    daemon.wait_for("alert", |event| event["alert"]["targets"][0] == volume);
    let report: Value =
        serde_json::from_str(&sandbox.stdout(&["profile", "--for=1ms", "--json"])).unwrap();
    let finding =
        report["findings"].as_array().unwrap().iter().find(|row| row["targets"][0] == volume);
    assert!(
        finding.is_some_and(|row| row["kind"] == "failed" && row["until"].is_null()),
        "{report}"
    );
    mounts::unmount(&volume);
}
