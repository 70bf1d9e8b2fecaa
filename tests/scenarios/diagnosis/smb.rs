//! `smb_unresponsive`, against the kernel's own SMB server.

use std::{fs, time::Instant};

use mountscope_tests::{Daemon, Sandbox, mounts, run, wait_until, while_repeating};
use rustix::mount::{MountFlags, mount};
use serde_json::json;

use super::support::{
    Running, STUCK_AFTER, Undo, all_alerts, assert_health, cleared, raised, show, why_route,
    with_slack,
};

#[scenario(GuestOnly, Needs(SmbServer), Matrix)]
fn a_busy_server_is_no_alert_and_a_silent_one_is_until_it_answers() {
    let sandbox = Sandbox::enter();
    let target = sandbox.dir("share");
    run(&["smb-server", "start"]);
    let options = c"ip=127.0.0.1,username=tester,password=CANARY,vers=3.0";
    mount("//127.0.0.1/share", &target, "cifs", MountFlags::empty(), options).unwrap();
    let mut daemon = Daemon::start(&sandbox, &[]);
    let list = || assert_eq!(fs::read_dir(&target).unwrap().count(), 0);
    let began = Instant::now();
    while_repeating(&[&list], || {
        wait_until("the detector's time", || began.elapsed() > STUCK_AFTER + with_slack(0) / 5)
    });
    assert_health(&daemon, &target, "ok");
    assert_eq!(daemon.status()["alerts"], json!([]));

    let outage = Undo::with("smb-server", &["heal"]);
    run(&["smb-server", "drop"]);
    let asked = Instant::now();
    let _waiter = Running::statfs(&target);
    let alert =
        raised(&mut daemon, "smb_unresponsive", |alert| alert["targets"] == json!([target]));
    show("smb_unresponsive, after the first request", asked.elapsed());
    assert_eq!(alert["alert"]["server"], "127.0.0.1");
    assert_eq!(daemon.get(&why_route(&target))["health"], "unresponsive");
    assert!(!String::from_utf8_lossy(&sandbox.run(&["doctor"]).stdout).contains("CANARY"));

    drop(outage);
    cleared(&mut daemon, &alert);
    assert_health(&daemon, &target, "ok");
    mounts::unmount(&target);
    assert_eq!(all_alerts(&mut daemon).len(), 1);
}
