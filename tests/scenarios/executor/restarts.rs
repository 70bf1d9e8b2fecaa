//! A request gets the same answer before and after a restart of the daemon.

use std::fs;

use mountscope_tests::{container::Container, disk::Disk, mounts, wait_until};
use serde_json::{Value, json};

use super::rig::{Rig, bind, from, of_type, remount, tmpfs, with};

/// Every file that the daemon has saved, as one text.
fn records(rig: &Rig) -> String {
    let files = fs::read_dir(rig.sandbox.own("api.sock.records")).unwrap();
    files.filter_map(|file| fs::read_to_string(file.unwrap().path()).ok()).collect()
}

#[test]
fn differences_that_the_kernel_does_not_show_are_remembered() {
    Rig::for_each_source(|mut rig| {
        let disk = Disk::ext4(16);
        let on_disk = |options| from(&disk.device, &rig.path("disk"), options);
        mounts::tmpfs(rig.path("source/child"));
        let view = |options| bind(&rig.path("source"), &rig.path("view"), options);
        let [low, other] = ["low", "other"].map(|name| rig.sandbox.dir(name));
        let layers = json!({"options": [format!("lowerdir={low}:{other}")]});
        let overlay = with(&of_type("overlay", &rig.path("merged")), layers);
        rig.helper("disguised", "land");
        let by_helper =
            with(&of_type("disguised", &rig.path("helped")), json!({"options": ["door=CANARY"]}));
        let masked = |source| with(&tmpfs(&rig.path("masked")), json!({"source": source}));
        let [with_key, with_other_key] = ["KEY:CANARY:bucket", "KEY:other:bucket"].map(masked);
        assert!(rig.changes(&with_key));
        let made =
            [on_disk("data=writeback,commit=7"), view("rbind"), overlay.clone(), by_helper.clone()];
        assert!(made.iter().all(|request| rig.changes(request)));
        assert!(rig.changes(&remount(&rig.path("disk"), "commit=9")));
        fs::rename(&low, rig.path("old")).unwrap();
        fs::create_dir(&low).unwrap();

        let same = [on_disk("data=writeback,commit=9"), view("rbind"), by_helper.clone(), with_key];
        let shown = [
            (with_other_key, "***"),
            (on_disk("data=journal,commit=9"), "data"),
            (view("bind"), "rbind"),
        ];
        let hidden = [
            (on_disk("data=writeback,commit=7"), "commit"),
            (overlay, "layer"),
            (with(&by_helper, json!({"options": ["door=other"]})), "is tmpfs"),
        ];
        let assert_conflicts = |rig: &Rig, requests: &[(Value, &str)]| {
            requests
                .iter()
                .for_each(|(request, difference)| rig.assert_conflict(request, difference))
        };
        for _ in 0..2 {
            assert!(same.iter().all(|request| !rig.changes(request)));
            assert_conflicts(&rig, &shown);
            assert_conflicts(&rig, &hidden);
            rig.restart();
        }
        assert!(records(&rig).contains("door") && !records(&rig).contains("CANARY"));

        fs::remove_dir_all(rig.sandbox.own("api.sock.records")).unwrap();
        rig.restart();
        assert_conflicts(&rig, &shown);
    });
}

#[test]
fn a_record_goes_with_its_mount_and_is_not_taken_for_that_of_the_next() {
    Rig::for_each_source(|mut rig| {
        rig.helper("disguised", "land");
        let [first, second] = ["first", "second"].map(|name| of_type("disguised", &rig.path(name)));
        assert!(rig.changes(&first) && rig.changes(&second));
        rig.unmount(&json!({"target": rig.path("second")})).expect(200);
        wait_until("its record to go", || records(&rig).matches("is_by_helper").count() == 1);

        assert!(rig.daemon.stop().success());
        mounts::unmount(rig.path("first"));
        mounts::tmpfs(rig.path("first"));
        fs::write(rig.sandbox.own("api.sock.records/damaged"), "{\"scope\":").unwrap();
        rig.restart();
        rig.assert_conflict(&first, "is tmpfs from scratch");
        wait_until("the useless records to go", || records(&rig).is_empty());
    });
}

#[test]
fn a_disk_that_a_container_keeps_is_still_in_use() {
    let mut rig = Rig::start();
    let disk = Disk::ext4(16);
    let request = json!({"target": rig.path("disk")});
    disk.mount(rig.path("disk"));
    let container = Container::unshared("private", ":");
    assert_eq!(rig.unmount(&request).expect(200)["in_use"], true);
    rig.restart();
    assert_eq!(rig.unmount(&request).expect(200)["in_use"], true);
    drop(container);
    wait_until("the disk to be free", || rig.unmount(&request).expect(200)["in_use"] == false);
    rig.restart();
    assert_eq!(rig.unmount(&request).expect(200)["in_use"], false);
}
