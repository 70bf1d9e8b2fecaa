//! An unmount is done only when its data has been flushed.

use std::{fs, process::Command};

use mountscope_tests::{disk::Disk, run, wait_until};
use serde_json::json;

use super::rig::{Rig, count_at, refusal};

/// A mount with dirty data, whose flush waits until this is dropped: its image is on a frozen disk.
struct Stalled {
    frozen: String,
    _disk: Disk,
}

impl Stalled {
    fn mount(rig: &Rig, target: &str) -> Self {
        let disk = Disk::ext4(32);
        let frozen = rig.path("outer");
        let image = rig.path("outer/image");
        disk.mount(&frozen);
        run(&["mkfs.ext4", "-q", &image, "8M"]);
        fs::create_dir(target).unwrap();
        run(&["mount", "-n", "-t", "ext4", "-o", "loop", &image, target]);
        fs::write(format!("{target}/file"), "data").unwrap();
        run(&["fsfreeze", "--freeze", &frozen]);
        Self { frozen, _disk: disk }
    }
}

impl Drop for Stalled {
    fn drop(&mut self) {
        let _ = Command::new("fsfreeze").args(["--unfreeze", &self.frozen]).output();
    }
}

#[test]
fn an_unmount_is_not_done_while_its_teardown_lasts() {
    let rig = Rig::start();
    let target = rig.path("disk");
    let stalled = Stalled::mount(&rig, &target);
    let hasty = rig.unmount(&json!({"target": target, "timeout_ms": rig.short_deadline_ms()}));
    refusal(hasty, 504, "deadline");
    assert_eq!(count_at(&target), 0);
    let stuck = rig.operation(&target, "stuck");
    assert_eq!(stuck["detached"], true);

    let again = rig.begin("unmount", &json!({"target": target}));
    assert_eq!(rig.operation(&target, "waiting")["blocked_by"], json!([stuck["id"]]));
    rig.assert_others_go_on();
    drop(stalled);
    assert_eq!(again.answer().expect(200)["changed"], false);
    let route = format!("/v1/operations/{}", stuck["id"].as_str().unwrap());
    assert_eq!(rig.daemon.get(&route)["state"], "done");
}

#[test]
fn nor_is_it_done_for_the_next_daemon() {
    let mut rig = Rig::start();
    let target = rig.path("disk");
    let stalled = Stalled::mount(&rig, &target);
    let _unanswered = rig.begin("unmount", &json!({"target": target}));
    wait_until("the mount to leave the table", || count_at(&target) == 0);
    rig.restart();

    let hasty = rig.unmount(&json!({"target": target, "timeout_ms": rig.short_deadline_ms()}));
    refusal(hasty, 504, "deadline");
    drop(stalled);
    rig.unmount(&json!({"target": target})).expect(200);
}

#[test]
fn nor_when_another_program_began_it() {
    let rig = Rig::traced();
    let target = rig.path("disk");
    let stalled = Stalled::mount(&rig, &target);
    let mut other = Command::new("umount").args(["-n", &target]).spawn().unwrap();
    wait_until("the mount to leave the table", || count_at(&target) == 0);

    let hasty = rig.unmount(&json!({"target": target, "timeout_ms": rig.short_deadline_ms()}));
    refusal(hasty, 504, "deadline");
    drop(stalled);
    rig.unmount(&json!({"target": target})).expect(200);
    assert!(other.wait().unwrap().success());
}
