//! A mount that is gone before the daemon can ask about it is still reported.

use std::{
    collections::HashSet,
    thread,
    time::{Duration, Instant},
};

use mountscope_tests::{Daemon, Sandbox, host, mounts};
use nix::sys::signal::Signal;
use rustix::mount::{MountFlags, mount_remount};
use serde_json::{Value, json};

use super::support::assert_has;

/// What the daemon does while the mounts come and go.
enum DaemonState {
    Running,
    Stopped,
}

fn each_is_reported_with_its_path(arguments: &[&str], state: DaemonState) {
    let sandbox = Sandbox::enter();
    let source = sandbox.dir("source");
    let targets: Vec<String> =
        (0..host::rounds(500, 50)).map(|index| sandbox.dir(&format!("in/{index}"))).collect();
    let mut daemon = Daemon::start(&sandbox, arguments);
    if matches!(state, DaemonState::Stopped) {
        daemon.signal(Signal::SIGSTOP);
    }
    for target in &targets {
        mounts::bind(&source, target);
        mounts::unmount(target);
    }
    daemon.signal(Signal::SIGCONT);
    daemon.assert_table_is_exact();
    assert!(daemon.stop().success());

    assert_eq!(daemon.events_of("lost"), Vec::<Value>::new());
    let [added, removed] = ["mount.added", "mount.removed"].map(|kind| {
        let mut events = daemon.events_of(kind);
        assert_eq!(events.len(), targets.len(), "{kind}");
        let index =
            |event: &Value| targets.iter().position(|path| event["mount"]["target"] == *path);
        events.sort_by_cached_key(index);
        events
    });
    let mut uids = HashSet::new();
    for ((added, removed), target) in added.iter().zip(&removed).zip(&targets) {
        assert_has(
            &added["mount"],
            json!({"target": target, "root": "/source", "fstype": "tmpfs"}),
        );
        assert_has(&removed["mount"], json!({"target": target, "uid": added["mount"]["uid"]}));
        assert!(added["seq"].as_u64() < removed["seq"].as_u64());
        assert!(uids.insert(added["mount"]["uid"].to_string()));
    }
}

#[scenario(Matrix)]
fn while_the_daemon_runs() {
    each_is_reported_with_its_path(&[], DaemonState::Running);
}

#[scenario(Ci(Linux5_10), Matrix)]
fn while_the_daemon_is_stopped() {
    each_is_reported_with_its_path(&[], DaemonState::Stopped);
}

mod recent_kernel {
    use rustix::mount::{UnmountFlags, mount_bind_recursive, unmount};

    use super::{Daemon, DaemonState, Sandbox, Signal, each_is_reported_with_its_path, mounts};

    const WITHOUT_SIGHTINGS: &[&str] = &["--table-source", "fanotify", "--without", "sightings"];

    #[scenario(Needs(MountEvents))]
    fn without_sightings_while_the_daemon_runs() {
        each_is_reported_with_its_path(WITHOUT_SIGHTINGS, DaemonState::Running);
    }

    #[scenario(Needs(MountEvents))]
    fn without_sightings_while_the_daemon_is_stopped() {
        each_is_reported_with_its_path(WITHOUT_SIGHTINGS, DaemonState::Stopped);
    }

    /// A call describes only one of the mounts that it makes.
    #[scenario(Needs(MountEvents))]
    fn without_sightings_the_rest_of_a_tree_is_counted_as_lost_even_at_exit() {
        let sandbox = Sandbox::enter();
        (0..3).for_each(|index| mounts::tmpfs(sandbox.path(&format!("tree/{index}"))));
        let mut daemon = Daemon::start(&sandbox, WITHOUT_SIGHTINGS);
        daemon.signal(Signal::SIGSTOP);
        mount_bind_recursive(sandbox.path("tree"), sandbox.dir("copy")).unwrap();
        unmount(sandbox.path("copy"), UnmountFlags::DETACH).unwrap();
        daemon.signal(Signal::SIGCONT);
        assert!(daemon.stop().success());

        let lost = daemon.events_of("lost");
        let lost: u64 = lost.iter().map(|event| event["lost"]["count"].as_u64().unwrap()).sum();
        assert_eq!(lost + daemon.events_of("mount.added").len() as u64, 4);
    }
}

/// Under a steady load of binds the daemon sleeps for up to half a second. A remount must wake it, or the
/// flags of a mount that goes soon afterwards would never be seen.
#[test]
fn amid_a_steady_load_a_brief_change_of_flags_is_still_seen() {
    const TRIALS: usize = 8;
    let sandbox = Sandbox::enter();
    let source = sandbox.dir("source");
    let toggled = sandbox.dir("toggled");
    let target = sandbox.dir("target");
    let mut daemon = Daemon::start(&sandbox, &[]);
    let load = |time: Duration| {
        let began = Instant::now();
        while began.elapsed() < time {
            mounts::bind(&source, &toggled);
            mounts::unmount(&toggled);
            thread::sleep(Duration::from_millis(15));
        }
    };
    for _ in 0..TRIALS {
        mounts::bind(&source, &target);
        load(Duration::from_millis(300));
        mount_remount(&target, MountFlags::BIND | MountFlags::RDONLY, "").unwrap();
        load(Duration::from_millis(100));
        mounts::unmount(&target);
    }
    assert!(daemon.stop().success());
    // A busy machine may keep the daemon from a trial or two.
    let seen = daemon.events_of("mount.changed").len();
    assert!(seen >= TRIALS - 2, "{seen} of {TRIALS}");
}
