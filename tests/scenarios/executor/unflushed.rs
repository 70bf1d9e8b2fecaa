//! Unmounts of an NFS filesystem that has dirty pages and no open file.

use std::fs;

use mountscope_tests::{nfs::NfsServer, sys, wait_until};
use serde_json::json;

use super::rig::{Rig, count_at, refusal};

#[scenario(GuestOnly, Needs(Executor), Ci(Linux6_12))]
fn a_plain_unmount_flushes_a_mapping_and_a_lazy_one_says_that_it_has_not() {
    let server = NfsServer::start();
    let mut rig = Rig::traced();
    let target = rig.path("nfs");
    let file = rig.path("nfs/file");
    let on_server = || fs::read(server.directory().join("file")).unwrap();
    server.mount(&target, "");
    sys::write_through_mapping(&file, b"first", || ());
    assert_eq!(on_server(), b"-----");
    assert!(rig.unmount(&json!({"target": target})).expect(200)["warning"].is_null());
    assert_eq!(on_server(), b"first");

    // Version 3 keeps no file open on the server, so one that is deleted there goes stale.
    server.mount(&target, "vers=3");
    let delete = || fs::remove_file(server.directory().join("file")).unwrap();
    sys::write_through_mapping(&file, b"refused", delete);
    let done = rig.unmount(&json!({"target": target})).expect(200);
    assert!(done["warning"].to_string().contains("may be lost"), "{done}");

    server.mount(&target, "");
    let outage = sys::write_through_mapping(&file, b"second", || server.never_reply());
    let done = rig.unmount(&json!({"target": target, "lazy": true})).expect(200);
    assert!(
        done["warning"].to_string().contains("unflushed writes") && count_at(&target) == 0,
        "{done}"
    );
    let alert = rig.daemon.wait_for("alert", |event| event["alert"]["kind"] == "writes_unflushed");
    assert_eq!(alert["alert"]["target"], target);
    assert_eq!(alert["alert"]["server"], server.address().to_string());
    let repeated = refusal(rig.unmount(&json!({"target": target})), 504, "deadline");
    assert!(repeated.contains("has not taken its unflushed writes"), "{repeated}");
    let repeated = rig.unmount(&json!({"target": target, "lazy": true})).expect(200);
    assert!(repeated["warning"].to_string().contains("unflushed writes"), "{repeated}");
    outage.heal();
    wait_until("the kernel's writeback", || on_server() == b"second");
    rig.daemon.wait_for("alert.cleared", |event| event["alert"]["id"] == alert["alert"]["id"]);
}
