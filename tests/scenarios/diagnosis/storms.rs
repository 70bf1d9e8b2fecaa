//! `retry_storm`. The sleeps here are the callers' own pauses.

use std::{process, thread, time::Duration};

use mountscope_tests::{Daemon, Sandbox, mounts};
use rustix::mount::{MountFlags, mount};

use super::support::{all_alerts, assert_says, cleared, nanoseconds, raised};

/// Fails to mount once before each pause, which is in milliseconds.
fn retry(target: &str, pauses: impl IntoIterator<Item = u64>) {
    for pause in pauses {
        mount("scratch", target, "tmpfs", MountFlags::empty(), c"size=wrong").unwrap_err();
        thread::sleep(Duration::from_millis(pause));
    }
}

#[test]
fn a_storm_is_one_alert_and_backing_off_or_a_burst_is_none() {
    let sandbox = Sandbox::enter();
    let mut daemon = Daemon::start(&sandbox, &[]);
    let [fixed, abandoned, polite, burst] =
        ["fixed", "abandoned", "polite", "burst"].map(|name| sandbox.dir(name));
    retry(&burst, [0; 10]);
    thread::scope(|scope| {
        scope.spawn(|| retry(&abandoned, [100; 40]));
        scope.spawn(|| retry(&polite, (1..=11).map(|round| 1 << round).chain([0])));
        retry(&fixed, [100; 40]);
        mounts::tmpfs(&fixed);
    });

    for (target, ending) in [(fixed, "has succeeded"), (abandoned, "have stopped")] {
        let alert = raised(&mut daemon, "retry_storm", |alert| alert["target"] == target);
        let facts = &alert["alert"];
        assert_eq!([&facts["syscall"], &facts["error"]], ["mount", "EINVAL"]);
        assert!((100..1000).contains(&nanoseconds(&facts["interval_ns"]).as_millis()), "{alert}");
        assert_eq!(alert["process"]["pid"], process::id());
        assert_says(&alert, "check the options");
        let end = cleared(&mut daemon, &alert);
        assert_eq!(end["alert"]["count"], 40);
        assert_says(&end, ending);
    }
    let alerts = all_alerts(&mut daemon);
    let count = |kind: &str| alerts.iter().filter(|alert| alert["kind"] == kind).count();
    assert_eq!([count("retry_storm"), count("mount_failing"), alerts.len()], [2, 4, 6]);
}
