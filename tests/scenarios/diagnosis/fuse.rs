//! `fuse_unresponsive`, and `why` on a mount whose server hangs or has died.

use std::{fs, time::Instant};

use mountscope_tests::{Api, Daemon, Sandbox, fuse::Fuse, mounts, wait_until, while_repeating};
use serde_json::json;

use super::support::{
    Running, STUCK_AFTER, all_alerts, assert_health, assert_says, cleared, list, nanoseconds,
    raised, show, why, why_route, with_slack,
};

#[test]
fn a_hung_server_is_one_alert_and_a_busy_or_unasked_one_is_none() {
    let sandbox = Sandbox::enter();
    let mut daemon = Daemon::start(&sandbox, &[]);
    let [hung, dying, busy, unasked] =
        ["hung", "dying", "busy", "unasked"].map(|name| sandbox.path(name));
    let [hung_server, mut dying_server, _busy_server, unasked_server] =
        [&hung, &dying, &busy, &unasked].map(Fuse::mount);
    for server in [&hung_server, &dying_server, &unasked_server] {
        server.stop_reading();
    }
    let read = || _ = fs::read(format!("{busy}/file")).unwrap();
    let (alerts, mut waiters) = while_repeating(&[&read, &read], || {
        let asked = Instant::now();
        let waiters = [&hung, &hung, &dying].map(|path| Running::statfs(path));
        let alerts = [&hung, &dying].map(|target| {
            raised(&mut daemon, "fuse_unresponsive", |alert| alert["targets"] == json!([target]))
        });
        show("fuse_unresponsive, after the first request", asked.elapsed());
        (alerts, waiters)
    });
    assert_eq!(alerts.each_ref().map(|alert| &alert["alert"]["waiting"]), [2, 1]);
    assert!((STUCK_AFTER..with_slack(5)).contains(&nanoseconds(&alerts[0]["alert"]["age_ns"])));
    assert_says(&alerts[0], "restart that server");
    assert_eq!(list(&daemon.status()["alerts"]).len(), 2);
    assert_eq!(daemon.get(&(why_route(&hung) + "&probe=false"))["health"], "unresponsive");

    hung_server.resume();
    dying_server.die();
    assert_eq!(waiters.each_mut().map(Running::succeeds), [true, true, false]);
    for alert in &alerts {
        cleared(&mut daemon, alert);
    }
    assert_health(&daemon, &hung, "ok");
    assert_health(&daemon, &dying, "disconnected");
    assert!(sandbox.stdout(&["why", &dying]).contains("disconnected: its server has exited"));
    assert!(!unasked_server.has_unread(), "the daemon touched an idle mount");

    // The kernel answers root's statfs of this one by itself, which says nothing of the server.
    let forbidden = sandbox.path("forbidden");
    let forbidden_server = Fuse::mount_forbidden(&forbidden);
    forbidden_server.stop_reading();
    assert_health(&daemon, &forbidden, "unknown");
    raised(&mut daemon, "fuse_disconnected", |alert| alert["targets"] == json!([dying]));
    assert_eq!(all_alerts(&mut daemon).len(), 3);
}

#[test]
fn a_thousand_questions_about_a_hung_mount_leave_one_health_check_and_do_not_hold_it() {
    let sandbox = Sandbox::enter();
    let daemon = Daemon::start(&sandbox, &[]);
    let target = sandbox.path("hung");
    let server = Fuse::mount(&target);
    server.withhold_answers();
    assert_eq!(daemon.get(&(why_route(&target) + "&probe=false"))["health"], "unknown");
    assert_eq!(server.withheld(), 0);

    let asked = Instant::now();
    assert_eq!(daemon.get(&why_route(&target))["health"], "unresponsive");
    show("why, on a hung mount", asked.elapsed());
    assert!(asked.elapsed() < with_slack(2));
    wait_until("the health check", || server.withheld() == 1);

    let count =
        |what: &str| fs::read_dir(format!("/proc/{}/{what}", daemon.pid())).unwrap().count();
    let threads = count("task");
    let descriptors = count("fd");
    let mut clients: Vec<Api> = (0..50).map(|_| daemon.api()).collect();
    for _ in 0..20 {
        clients.iter_mut().for_each(|client| client.send("GET", &why_route(&target), b""));
        for client in &mut clients {
            assert_eq!(client.receive().unwrap().expect(200)["health"], "unresponsive");
        }
    }
    drop(clients);
    assert_eq!(server.withheld(), 1);
    // Up to four idle workers are kept, each with a socket and a pidfd.
    wait_until("descriptors to be closed", || count("fd") <= descriptors + 8);
    assert!(count("task") <= threads);

    assert_eq!(why(&daemon, &target)["holders"], json!([]));
    mounts::unmount(&target);
}
