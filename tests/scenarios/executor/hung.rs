//! Filesystems whose server does not answer.

use std::{fs, os::unix::fs::symlink, process::Command};

use mountscope_tests::{
    Sandbox,
    disk::Disk,
    fuse::{self, Fuse},
    host, mounts,
    processes::exists,
    wait_until,
};
use serde_json::json;

use super::rig::{Rig, bind, count_at, refusal, tmpfs, with, workers};

/// The daemon's watch over FUSE mounts may ask a hung one too.
const HEALTH_CHECKS: usize = 1;

#[test]
fn the_fuse_fixture_answers_hangs_resumes_and_dies() {
    let sandbox = Sandbox::enter();
    let mut server = Fuse::mount(sandbox.path("fuse"));
    let file = sandbox.path("fuse/file");
    assert_eq!(fs::read(&file).unwrap(), fuse::CONTENT);
    assert_eq!(fs::read_dir(sandbox.path("fuse")).unwrap().count(), 2);

    server.stop_reading();
    let mut caller = Command::new("test").args(["-f", &file]).spawn().unwrap();
    wait_until("a request", || server.has_unread());
    server.withhold_answers();
    wait_until("the server to read it", || server.withheld() > 0);
    assert!(caller.try_wait().unwrap().is_none());
    server.resume();
    assert!(caller.wait().unwrap().success());

    server.die();
    let error = || fs::metadata(&file).unwrap_err().raw_os_error();
    wait_until("ENOTCONN", || error() == Some(libc::ENOTCONN));
}

#[test]
fn any_number_of_requests_into_a_hung_filesystem_take_few_workers_and_hold_up_nothing_else() {
    let mut rig = Rig::start();
    let hung = rig.path("hung");
    let server = Fuse::mount(&hung);
    symlink("hung", rig.path("link")).unwrap();
    server.withhold_answers();
    let deadline = json!({"timeout_ms": rig.short_deadline_ms()});
    let begin = |index: usize| {
        let request = match index % 3 {
            0 => tmpfs(&rig.path(&format!("link/{index}"))),
            1 => tmpfs(&format!("{hung}/{index}")),
            _ => bind(&format!("{hung}/{index}"), &rig.path(&format!("view{index}")), "bind"),
        };
        rig.begin("mount", &with(&request, deadline.clone()))
    };
    // On a slow machine, a worker can meet its deadline before it meets the server.
    let mut indexes = 0..;
    wait_until("four workers to be stuck", || {
        let batch: Vec<_> = indexes.by_ref().take(host::rounds(300, 9)).map(begin).collect();
        batch.into_iter().for_each(|pending| _ = refusal(pending.answer(), 504, "deadline"));
        wait_until("only the stuck to be left", || {
            let left = rig.operations();
            left.iter().all(|operation| operation["state"] == "stuck")
                && left.len() <= server.withheld().min(4)
        });
        rig.operations().len() == 4 && server.withheld() >= 4
    });
    assert!(server.withheld() <= 4 + HEALTH_CHECKS);
    wait_until("spare workers to go", || workers(&rig.daemon).len() <= 8 + HEALTH_CHECKS);
    rig.assert_others_go_on();
    rig.daemon.assert_table_is_exact();

    rig.unmount(&json!({"target": hung, "lazy": true})).expect(200);
    assert_eq!(count_at(&hung), 0);
    assert!(rig.daemon.stop().success());
    assert!(server.withheld() >= 4);
}

#[test]
fn a_target_stays_locked_until_its_killed_worker_has_gone() {
    let rig = Rig::start();
    let server = Fuse::mount(rig.path("hung"));
    let target = rig.path("hung/dir");
    server.withhold_answers();
    let hasty = rig.mount(&with(&tmpfs(&target), json!({"timeout_ms": rig.short_deadline_ms()})));
    refusal(hasty, 504, "deadline");
    let stuck = rig.operation(&target, "stuck");
    let before = workers(&rig.daemon);
    let again = rig.begin("mount", &tmpfs(&target));
    assert_eq!(rig.operation(&target, "waiting")["blocked_by"], json!([stuck["id"]]));

    server.resume();
    assert_eq!(again.answer().expect(200)["changed"], true);
    assert!(!before.into_iter().all(exists));
    assert_eq!(count_at(&target), 1);
}

#[test]
fn a_worker_that_can_be_killed_frees_its_target_at_the_deadline() {
    let rig = Rig::start();
    let server = Fuse::mount(rig.path("hung"));
    server.stop_reading();
    let deadline = json!({"timeout_ms": rig.short_deadline_ms()});
    refusal(rig.mount(&with(&tmpfs(&rig.path("hung/dir")), deadline)), 504, "deadline");
    rig.wait_until_idle();
    assert!(workers(&rig.daemon).len() <= HEALTH_CHECKS);
    server.resume();
    assert_eq!(rig.mount(&tmpfs(&rig.path("hung/dir"))).expect(200)["changed"], true);
}

#[test]
fn a_hung_mount_is_unmounted_without_a_word_to_its_server() {
    let rig = Rig::start();
    let target = rig.path("hung");
    for how in [json!({}), json!({"lazy": true}), json!({"force": true})] {
        let server = Fuse::mount(&target);
        server.withhold_answers();
        let uid = rig.daemon.check(&target)["mount"]["uid"].clone();
        let request = json!({"target": target, "mount_uid": uid, "remove": true});
        assert_eq!(rig.unmount(&with(&request, how)).expect(200)["detached"], true);
        assert_eq!(count_at(&target), 0);
    }
}

#[test]
fn repeats_of_a_hung_mount_leave_one_health_check_which_blocks_neither_fix_nor_replacement() {
    let rig = Rig::start();
    let target = rig.path("hung");
    let server = Fuse::mount(&target);
    server.withhold_answers();
    let request = json!({"source": fuse::SOURCE, "target": target, "fstype": fuse::FSTYPE});
    for timeout_ms in [rig.short_deadline_ms(), 200, 200, 200] {
        refusal(rig.mount(&with(&request, json!({"timeout_ms": timeout_ms}))), 504, "deadline");
    }
    assert!((1..=1 + HEALTH_CHECKS).contains(&server.withheld()));
    rig.unmount(&json!({"target": target, "lazy": true})).expect(200);
    assert_eq!(rig.mount(&tmpfs(&target)).expect(200)["changed"], true);
}

#[test]
fn unmounts_of_hung_filesystems_never_make_healthy_work_wait() {
    const HUNG: usize = 9;
    let mut rig = Rig::start();
    // The unmount of a FUSE filesystem on a block device waits for its server's farewell.
    let hung = (0..2 * HUNG).map(|index| {
        let disk = Disk::blank(1);
        let target = rig.path(&format!("hung{}/{}", index % 2, index / 2));
        let server = Fuse::mount_on_device(&disk.device, &target);
        server.withhold_answers();
        (server, disk, target)
    });
    let hung: Vec<_> = hung.collect();
    let begin = |(index, (_, _, target)): (usize, &(Fuse, Disk, String))| {
        rig.begin("unmount", &json!({"target": target, "lazy": index % 2 == 0}))
    };
    let pending: Vec<_> = hung.iter().enumerate().map(begin).collect();
    wait_until("the teardowns to hang", || {
        hung.iter().filter(|(server, ..)| server.withheld() > 0).count() >= 2 * HUNG - 1
    });
    rig.assert_others_go_on();
    pending.into_iter().step_by(2).for_each(|lazy| _ = lazy.answer().expect(200));

    // A lazy unmount of a local tree with a hung mount in it returns too.
    let tree = rig.path("tree");
    let disk = Disk::blank(1);
    mounts::tmpfs(&tree);
    let inner = Fuse::mount_on_device(&disk.device, rig.path("tree/hung"));
    inner.withhold_answers();
    assert_eq!(rig.unmount(&json!({"target": tree, "lazy": true})).expect(200)["detached"], true);

    rig.daemon.stop();
    let healthy = rig.path("healthy");
    let events = rig.daemon.events_of("operation");
    let waited = events
        .iter()
        .map(|event| &event["operation"])
        .find(|operation| operation["target"] == healthy && operation["state"] == "waiting");
    assert_eq!(waited, None);
}
