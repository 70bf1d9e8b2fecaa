//! A real NFS server, alive and dead.

use std::fs;

use mountscope_tests::{nfs::NfsServer, wait_until};
use serde_json::{Value, json};

use super::rig::{Rig, bind, count_at, refusal, shows, tmpfs, with};

/// Leaves `addr=` for the executor to find.
fn request(server: &NfsServer, target: &str, version: &str) -> Value {
    let options = server.options(version);
    let options: Vec<&str> = options.split(',').filter(|it| !it.starts_with("addr=")).collect();
    json!({"source": server.source(version), "target": target, "fstype": "nfs", "options": options})
}

fn a_dead_server_holds_up_nothing(version: &str) {
    let server = NfsServer::start();
    server.as_client(|| {
        let mut rig = Rig::start();
        let target = rig.path("nfs");
        rig.mount(&request(&server, &target, version)).expect(200);
        assert!(shows(&target, version));
        fs::write(rig.path("nfs/file"), "data").unwrap();
        assert_eq!(fs::read(server.directory().join("file")).unwrap(), b"data");

        let _outage = server.drop_traffic();
        let deadline = json!({"timeout_ms": rig.short_deadline_ms()});
        let hanging = [
            bind(&rig.path("nfs/source"), &rig.path("view"), "bind"),
            tmpfs(&rig.path("nfs/below")),
            request(&server, &rig.path("second"), version),
        ];
        let pending = hanging.map(|request| rig.begin("mount", &with(&request, deadline.clone())));
        rig.assert_others_go_on();
        for pending in pending {
            refusal(pending.answer(), 504, "deadline");
        }
        rig.daemon.assert_table_is_exact();

        let done =
            rig.unmount(&json!({"target": target, "lazy": true, "remove": true})).expect(200);
        assert_eq!((&done["detached"], count_at(&target)), (&json!(true), 0));
        let _hanging = rig.begin("mount", &request(&server, &target, version));
        rig.operation(&target, "running");
        assert!(rig.daemon.stop().success());
    });
}

#[test]
#[ignore = "needs a guest: cargo xtask vm"]
fn a_dead_v3_server_holds_up_nothing() {
    a_dead_server_holds_up_nothing("vers=3");
}

#[test]
#[ignore = "needs a guest: cargo xtask vm"]
fn a_dead_v4_server_holds_up_nothing() {
    a_dead_server_holds_up_nothing("vers=4.2");
}

#[test]
#[ignore = "needs a guest: cargo xtask vm"]
fn the_version_is_negotiated_and_a_restart_recognises_the_mount_and_its_binds() {
    let server = NfsServer::start();
    fs::create_dir(server.directory().join("sub")).unwrap();
    server.as_client(|| {
        let mut rig = Rig::start();
        let target = rig.path("nfs");
        let requests = [
            json!({"source": server.source(""), "target": target, "fstype": "nfs"}),
            bind(&rig.path("nfs/sub"), &rig.path("view"), "bind"),
        ];
        requests.iter().for_each(|request| _ = rig.mount(request).expect(200));
        assert!(shows(&target, "vers=4.2"));
        rig.restart();
        for request in &requests {
            assert_eq!(rig.mount(request).expect(200)["changed"], false);
        }
        refusal(rig.mount(&bind(&target, &rig.path("view"), "bind")), 409, "conflict");
    });
}

#[test]
#[ignore = "needs a guest: cargo xtask vm"]
fn a_stale_mount_is_not_done_already_and_is_unmounted() {
    let server = NfsServer::start();
    server.as_client(|| {
        let rig = Rig::start();
        for version in ["vers=3", "vers=4.2"] {
            let (exported, target) = (server.directory().join(version), rig.path(version));
            fs::create_dir(&exported).unwrap();
            let source = json!({"source": format!("{}/{version}", server.source(version))});
            let request = with(&request(&server, &target, &format!("{version},noac")), source);
            rig.mount(&request).expect(200);
            fs::remove_dir(exported).unwrap();
            wait_until("the mount to go stale", || fs::metadata(&target).is_err());

            refusal(rig.mount(&request), 409, "conflict");
            rig.unmount(&json!({"target": target, "remove": true})).expect(200);
            assert_eq!(count_at(&target), 0);
        }
    });
}
