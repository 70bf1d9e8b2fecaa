//! The stream's format, and subscriptions to it.

use std::{
    collections::BTreeMap,
    fs,
    sync::atomic::{AtomicBool, Ordering},
    thread,
};

use mountscope_tests::{Daemon, Sandbox, churn::Churn, host, mounts, schema};
use rustix::mount::{MountFlags, UnmountFlags, mount_remount, unmount};
use serde_json::{Value, json};

use super::support::{SetOnDrop, assert_has, mount_and_unmount, namespace, with_each_source};

/// Real output of format 1. Add to it, but change no line: readers have such lines stored.
const VERSION_1: &str = include_str!("../../fixtures/v1.jsonl");

#[test]
fn a_stored_stream_of_version_1_fits_the_schema() {
    assert!(VERSION_1.lines().count() > 10);
    for line in VERSION_1.lines() {
        let mut event: Value = serde_json::from_str(line).unwrap();
        assert_eq!(event["v"], 1);
        schema::assert_valid(&event);
        // The schema must be able to refuse, too.
        let payload = event["type"].as_str().unwrap().split('.').next().unwrap().to_owned();
        event[payload] = json!({});
        assert!(!schema::validator().is_valid(&event), "{event}");
    }
}

#[test]
fn the_stream_begins_with_ready_and_every_line_fits_the_schema() {
    let sandbox = Sandbox::enter();
    let mut daemon = Daemon::start(&sandbox, &["--node", "n1"]);
    let mounts = mounts::mountinfo().iter().filter(|byte| **byte == b'\n').count();
    let target = sandbox.path("a");
    mounts::tmpfs(&target);
    mount_remount(&target, MountFlags::RDONLY, "").unwrap();
    daemon.wait_for("mount.changed", |_| true);
    mounts::unmount(&target);
    unmount(&target, UnmountFlags::empty()).unwrap_err();
    assert!(daemon.stop().success());

    let events = daemon.events();
    let boot_id = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap();
    assert_has(
        &events[0]["ready"],
        json!({"boot_id": boot_id.trim(), "table_source": host::event_source(), "mounts": mounts,
            "mnt_ns": namespace()}),
    );
    for (event, seq) in events.iter().zip(1..) {
        schema::assert_valid(event);
        assert_has(
            event,
            json!({"v": 1, "seq": seq, "node": "n1", "instance": events[0]["instance"]}),
        );
        assert_eq!(event["message"].is_string(), event["level"] != "info", "{event}");
    }
}

#[test]
fn a_subscriber_gets_only_the_types_that_it_names_and_only_from_now_on() {
    let sandbox = Sandbox::enter();
    let mut daemon = Daemon::start(&sandbox, &[]);
    mount_and_unmount(&sandbox.path("before"), 1);
    let streams = ["mount", "mount.removed", "call,mount.added"]
        .map(|types| daemon.api().subscribe(&format!("/v1/events?type={types}")));
    mount_and_unmount(&sandbox.path("after"), 1);
    assert!(daemon.stop().success());
    let types = streams.map(|stream| {
        let mut types: Vec<String> =
            stream.map(|event| event["type"].as_str().unwrap().to_owned()).collect();
        types.sort();
        types.join(" ")
    });
    assert_eq!(types, ["mount.added mount.removed", "mount.removed", "call call mount.added"]);
}

/// A copy of the table by uid, from the events up to `last_seq`, each of which must fit.
fn replay(events: impl Iterator<Item = Value>, last_seq: u64) -> BTreeMap<String, Value> {
    let mut table = BTreeMap::new();
    let mut synced = false;
    let mut seq = 0;
    for event in events {
        let before = std::mem::replace(&mut seq, event["seq"].as_u64().unwrap());
        assert!(seq > before, "{event}");
        if seq > last_seq {
            break;
        }
        let uid = event["mount"]["uid"].to_string();
        let mount = comparable(&event["mount"]);
        let fits = match event["type"].as_str().unwrap() {
            "mount.present" => !synced && table.insert(uid, mount).is_none(),
            "synced" => {
                !std::mem::replace(&mut synced, true) && event["synced"]["mounts"] == table.len()
            }
            "mount.added" => synced && table.insert(uid, mount).is_none(),
            "mount.changed" => {
                synced && table.insert(uid, mount) == Some(comparable(&event["previous"]))
            }
            "mount.removed" => synced && table.remove(&uid).is_some(),
            _ => false,
        };
        assert!(fits, "{event}");
    }
    table
}

/// Without what a source may leave null until it is asked for.
fn comparable(mount: &Value) -> Value {
    let mut mount = mount.clone();
    mount["super_options"] = Value::Null;
    if mount["fstype"] != "tmpfs" {
        (mount["root"], mount["source"]) = (Value::Null, Value::Null);
    }
    mount
}

#[test]
fn a_snapshot_and_the_events_after_it_reproduce_the_table() {
    with_each_source(|sandbox, daemon| {
        let rounds = host::rounds(200, 20);
        let done = AtomicBool::new(false);
        let mut churn = Churn::new(sandbox.root(), 7);
        churn.renames = false;
        // Each subscription begins while mounts are changing.
        let streams: Vec<_> = (0..5)
            .map(|_| {
                done.store(false, Ordering::Relaxed);
                thread::scope(|scope| {
                    let _stop = SetOnDrop(&done);
                    let (started, wait) = std::sync::mpsc::channel();
                    let churn = &mut churn;
                    let done = &done;
                    scope.spawn(move || {
                        (0..rounds).for_each(|_| drop(churn.step()));
                        started.send(()).unwrap();
                        for _ in (0..rounds).take_while(|_| !done.load(Ordering::Relaxed)) {
                            churn.step();
                        }
                    });
                    wait.recv().unwrap();
                    daemon.api().subscribe("/v1/events?snapshot=true&type=mount")
                })
            })
            .collect();
        daemon.assert_table_is_exact();
        let table = daemon.get("/v1/mounts");
        // An event after the last that counts, so that the replays know when to stop.
        mounts::tmpfs(sandbox.own("end"));

        let mounts = table["mounts"].as_array().unwrap().iter();
        let expected: BTreeMap<_, _> =
            mounts.map(|mount| (mount["uid"].to_string(), comparable(mount))).collect();
        for stream in streams {
            assert_eq!(replay(stream, table["seq"].as_u64().unwrap()), expected);
        }
    });
}
