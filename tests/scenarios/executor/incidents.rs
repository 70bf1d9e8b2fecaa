//! The executor is immune to the incidents that it was designed against. The dead server is in
//! `nfs` and `hung`.

use std::{fs::File, thread, time::Duration};

use mountscope_tests::{fuse::Fuse, host, mounts, wait_until};
use serde_json::json;

use super::rig::{Rig, count_at, of_type, refusal, tmpfs, with};

#[test]
fn no_exit_status_is_lost_with_sigchld_ignored_and_orphans_being_reaped() {
    let rig = Rig::start_under(&["env", "--ignore-signal=CHLD"]);
    rig.helper("exits", "true & true & exit $SOURCE");
    rig.helper("works", "true & land");
    let codes = 1..=host::rounds(100, 6);
    let begin = |code: usize| {
        let request = of_type("exits", &rig.path(&code.to_string()));
        (code, rig.begin("mount", &with(&request, json!({"source": code.to_string()}))))
    };
    for (code, pending) in codes.map(begin).collect::<Vec<_>>() {
        let message = refusal(pending.answer(), 422, "helper_failed");
        assert!(message.ends_with(&format!("exited with code {code}")), "{message}");
    }
    assert_eq!(rig.mount(&of_type("works", &rig.path("target"))).expect(200)["attempts"], 1);
    assert_eq!((count_at(&rig.path("target")), rig.runs("works").len()), (1, 1));
}

#[test]
fn a_table_that_never_stands_still_fails_no_operation() {
    let rig = Rig::traced();
    (0..host::rounds(1000, 10))
        .for_each(|index| mounts::tmpfs(rig.path(&format!("standing/{index}"))));
    let reads = || rig.daemon.status()["mountinfo_reads"].as_u64().unwrap();
    let rounds = host::rounds(100, 3);
    let before = reads();
    thread::scope(|scope| {
        let work = scope.spawn(|| (0..rounds).for_each(|_| rig.assert_others_go_on()));
        while !work.is_finished() {
            mounts::tmpfs(rig.path("churn"));
            mounts::unmount(rig.path("churn"));
            // The incident's pace: about a thousand changes a second.
            thread::sleep(Duration::from_millis(if host::is_guest() { 250 } else { 2 }));
        }
    });
    if rig.daemon.status()["table_source"] != "rescan" {
        assert!(reads() - before < rounds as u64, "it reads mountinfo for its operations");
    }
    rig.daemon.assert_table_is_exact();
}

#[test]
fn overlapping_failures_on_one_volume_leave_nothing_pending() {
    let rig = Rig::start();
    // The way to `slow` leads through a server, which decides how long its unmount takes.
    let server = Fuse::mount(rig.path("fuse"));
    let [slow, busy, next] = ["fuse/dir", "busy", "next"].map(|name| rig.path(name));
    mounts::tmpfs(&slow);
    mounts::tmpfs(&busy);
    let holder = File::open(&busy).unwrap();
    let unmount = |target: &str| json!({"target": target, "volume": "v"});
    let mount = |fstype: &str| with(&of_type(fstype, &next), json!({"volume": "v"}));

    server.stop_reading();
    let slow_unmount = rig.begin("unmount", &unmount(&slow));
    let running = rig.operation(&slow, "running");
    refusal(rig.unmount(&unmount(&busy)), 422, "EBUSY");
    let failing_mount = rig.begin("mount", &mount("nosuchfs"));
    assert_eq!(rig.operation(&next, "waiting")["blocked_by"], json!([running["id"]]));
    let asked_again = rig.begin("unmount", &unmount(&slow));
    rig.operation(&slow, "waiting");
    server.resume();

    assert_eq!(slow_unmount.answer().expect(200)["changed"], true);
    refusal(failing_mount.answer(), 422, "ENODEV");
    assert_eq!(asked_again.answer().expect(200)["changed"], false);
    rig.mount(&mount("tmpfs")).expect(200);
    drop(holder);
    rig.after_backoff("unmount", &unmount(&busy)).expect(200);
    assert!(rig.operations().is_empty());
    assert_eq!([&slow, &busy, &next].map(|target| count_at(target)), [0, 0, 1]);
}

#[test]
fn a_caller_that_retries_flat_out_is_held_back_told_why_and_logged_once() {
    let mut rig = Rig::start();
    let target = rig.path("target");
    let request = of_type("missing", &target);
    let mut failures = 0;
    let mut held_back = 0;
    wait_until("three failures", || {
        let reply = rig.mount(&request);
        if reply.status == 429 {
            assert!(reply.header("retry-after").unwrap().parse::<u32>().unwrap() >= 1);
            assert!(refusal(reply, 429, "backoff").contains("mount.missing"));
            held_back += 1;
            // Other requests run at once, and reset nothing.
            rig.mount(&tmpfs(&target)).expect(200);
            rig.unmount(&json!({"target": target})).expect(200);
        } else {
            refusal(reply, 422, "ENODEV");
            failures += 1;
        }
        failures == 3
    });
    assert!(held_back > 0);
    rig.daemon.stop();
    let events = rig.daemon.events_of("operation");
    let failed = events.iter().filter(|event| event["operation"]["state"] == "failed");
    let waits: Vec<u64> =
        failed.map(|event| event["operation"]["retry_after_ms"].as_u64().unwrap()).collect();
    assert!(matches!(waits[..], [400..=500, 800..=1000, 1600..=2000]), "{waits:?}");
    assert_eq!(rig.daemon.log().matches("mount.missing").count(), 1, "{}", rig.daemon.log());
}
