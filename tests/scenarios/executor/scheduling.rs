//! Order, joining, deadlines, retries and the queue's bound, as a caller sees them.

use std::fs::File;

use mountscope_tests::{host, mounts, wait_until};
use serde_json::{Value, json};

use super::rig::{Rig, bind, count_at, of_type, refusal, tmpfs, with, workers};

/// A daemon whose type `slow` mounts once `go` is released.
fn with_slow_helper() -> Rig {
    let rig = Rig::start();
    rig.helper("slow", "hold go; land");
    rig
}

#[test]
fn nested_targets_run_in_arrival_order_and_ops_shows_who_waits_for_whom() {
    let mut rig = with_slow_helper();
    let [above, below] = ["a", "a/b"].map(|name| rig.path(name));
    let first = rig.begin("mount", &of_type("slow", &above));
    let first_id = rig.operation(&above, "running")["id"].clone();
    let second = rig.begin("mount", &tmpfs(&below));
    let second_id = rig.operation(&below, "waiting")["id"].clone();
    let third = rig.begin("unmount", &json!({"target": above, "lazy": true}));
    assert_eq!(rig.operation(&above, "waiting")["blocked_by"], json!([first_id, second_id]));
    let printed = rig.sandbox.stdout(&["ops"]);
    let [first_number, second_number] = [&first_id, &second_id].map(|id| id.as_str().unwrap());
    let waits = format!("waits for {first_number}, {second_number}");
    assert!(printed.contains(&waits) && printed.contains(&below), "{printed}");
    rig.mount(&tmpfs(&rig.path("ab"))).expect(200);

    rig.release("go");
    for pending in [first, second, third] {
        assert_eq!(pending.answer().expect(200)["changed"], true);
    }
    assert_eq!((count_at(&above), count_at(&below)), (0, 0));
    rig.daemon.stop();
    let events = rig.daemon.events_of("operation");
    let states: Vec<&Value> = events
        .iter()
        .filter(|event| event["operation"]["id"] == second_id)
        .map(|event| &event["operation"]["state"])
        .collect();
    assert_eq!(states, ["waiting", "running", "done"]);
}

#[test]
fn a_mount_runs_alone_on_its_volume() {
    let rig = with_slow_helper();
    let [a, b, c] = ["a", "b", "c"].map(|name| rig.path(name));
    let first = rig.begin("mount", &with(&of_type("slow", &a), json!({"volume": "v"})));
    let running = rig.operation(&a, "running");
    let second = rig.begin("unmount", &json!({"target": b, "volume": "v"}));
    assert_eq!(rig.operation(&b, "waiting")["blocked_by"], json!([running["id"]]));
    rig.mount(&with(&tmpfs(&c), json!({"volume": "w"}))).expect(200);
    rig.release("go");
    first.answer().expect(200);
    second.answer().expect(200);
}

#[test]
fn identical_requests_join_and_hanging_up_cancels_nothing() {
    let rig = with_slow_helper();
    let target = rig.path("target");
    let request = of_type("slow", &target);
    let first = rig.begin("mount", &request);
    let id = rig.operation(&target, "running")["id"].clone();
    drop(first);
    // One caller's deadline is not the others'.
    let hasty = rig.mount(&with(&request, json!({"timeout_ms": 20}))).expect(504);
    assert_eq!(hasty["error"]["operation_id"], id);
    assert_eq!(rig.operations().len(), 1);

    rig.release("go");
    rig.wait_until_idle();
    assert_eq!(
        rig.daemon.get(&format!("/v1/operations/{}", id.as_str().unwrap()))["state"],
        "done"
    );
    assert_eq!((count_at(&target), rig.runs("slow").len()), (1, 1));
}

#[test]
fn the_deadline_includes_waiting_and_what_missed_it_never_runs() {
    let rig = with_slow_helper();
    let [above, below] = ["a", "a/b"].map(|name| rig.path(name));
    let first = rig.begin("mount", &of_type("slow", &above));
    rig.operation(&above, "running");
    refusal(rig.mount(&with(&tmpfs(&below), json!({"timeout_ms": 50}))), 504, "deadline");
    rig.release("go");
    first.answer().expect(200);
    rig.wait_until_idle();
    assert_eq!(count_at(&below), 0);
}

#[test]
fn a_request_is_retried_when_it_asks_for_that() {
    let mut rig = Rig::start();
    let target = rig.path("busy");
    mounts::tmpfs(&target);
    let holder = File::open(&target).unwrap();
    let pending = rig.begin("unmount", &json!({"target": target, "retry_for_ms": 60_000}));
    let event = rig.daemon.wait_for("operation", |event| event["operation"]["state"] == "backoff");
    assert_eq!(event["operation"]["error"]["code"], "EBUSY");
    assert!(event["operation"]["retry_after_ms"].as_u64().is_some_and(|wait| wait <= 500));
    drop(holder);
    assert!(pending.answer().expect(200)["attempts"].as_u64() >= Some(2));
    assert_eq!(count_at(&target), 0);
}

#[test]
fn a_full_queue_is_503_and_the_daemon_still_exits() {
    let mut rig = with_slow_helper();
    let files = nix::sys::resource::Resource::RLIMIT_NOFILE;
    let (_, most) = nix::sys::resource::getrlimit(files).unwrap();
    nix::sys::resource::setrlimit(files, most, most).unwrap();
    let request = |index: usize| {
        with(&of_type("slow", &rig.path(&index.to_string())), json!({"timeout_ms": 600_000}))
    };
    // Filling it takes minutes under emulation, and its bound does not depend on the kernel.
    let queued = if host::is_guest() { 12 } else { 768 };
    let _pending: Vec<_> = (0..queued).map(|index| rig.begin("mount", &request(index))).collect();
    wait_until("the queue to fill", || rig.operations().len() == queued);
    if !host::is_guest() {
        let reply = rig.mount(&request(queued));
        assert!(reply.header("retry-after").is_some());
        refusal(reply, 503, "queue_full");
    }
    rig.assert_others_go_on();
    assert!(rig.runs("slow").len() <= 4);
    assert!(rig.daemon.stop().success());
}

#[test]
fn workers_are_reused() {
    let rig = Rig::start();
    rig.assert_others_go_on();
    let before = workers(&rig.daemon);
    (0..host::rounds(50, 5)).for_each(|_| rig.assert_others_go_on());
    assert_eq!((before.len(), workers(&rig.daemon)), (1, before));
}

#[test]
fn a_bind_and_an_overlay_wait_for_the_mount_of_their_source_even_through_a_symlink() {
    let rig = Rig::start();
    rig.helper("slow", "hold go; land; echo staged >$TARGET/file");
    let stage = rig.path("stage");
    let other = rig.sandbox.dir("other");
    std::os::unix::fs::symlink("stage", rig.path("link")).unwrap();
    let first = rig.begin("mount", &of_type("slow", &stage));
    let running = rig.operation(&stage, "running");
    let layers = json!({"options": [format!("lowerdir={other}:{stage}")]});
    let readers = [
        bind(&stage, &rig.path("direct"), "bind"),
        bind(&rig.path("link"), &rig.path("linked"), "bind"),
        with(&of_type("overlay", &rig.path("merged")), layers),
    ];
    let pending = readers.each_ref().map(|request| {
        let pending = rig.begin("mount", request);
        let waiting = rig.operation(request["target"].as_str().unwrap(), "waiting");
        assert_eq!(waiting["blocked_by"], json!([running["id"]]));
        pending
    });
    rig.release("go");
    first.answer().expect(200);
    for pending in pending {
        let target = pending.answer().expect(200)["target"].as_str().unwrap().to_owned();
        assert_eq!(std::fs::read(format!("{target}/file")).unwrap(), b"staged\n");
    }
}

#[test]
fn a_bind_also_waits_while_the_mount_of_its_source_backs_off() {
    let rig = Rig::start();
    rig.helper("flaky", "[ -e $OWN/fixed ] && land && echo staged >$TARGET/file");
    let stage = rig.sandbox.dir("stage");
    let view = rig.path("view");
    let first =
        rig.begin("mount", &with(&of_type("flaky", &stage), json!({"retry_for_ms": 60_000})));
    rig.operation(&stage, "backoff");
    let second = rig.begin("mount", &bind(&stage, &view, "bind"));
    rig.operation(&view, "backoff");
    rig.release("fixed");
    first.answer().expect(200);
    second.answer().expect(200);
    assert_eq!(std::fs::read(format!("{view}/file")).unwrap(), b"staged\n");
}

#[test]
fn servers_that_hold_every_shared_worker_do_not_hold_up_another() {
    let rig = Rig::start();
    rig.helper("remote", "case $SOURCE in dead*) exec sleep 600; esac; land");
    let from = |server: &str, name: &str| {
        with(&of_type("remote", &rig.path(name)), json!({"source": format!("{server}:/export")}))
    };
    let waiting = (0..48).map(|index| from(&format!("dead-{}", index / 4), &index.to_string()));
    let _pending = Vec::from_iter(waiting.map(|request| rig.begin("mount", &request)));
    wait_until("all of them to run", || rig.runs("remote").len() == 48);
    rig.mount(&with(&from("healthy", "healthy"), json!({"timeout_ms": 20_000}))).expect(200);
}
