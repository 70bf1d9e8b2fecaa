//! A real NFS server, alive and dead.

use std::fs;

use mountscope_tests::{nfs::NfsServer, wait_until};
use serde_json::{Value, json};

use super::rig::{Rig, bind, count_at, refusal, shows, tmpfs, with};

/// Leaves `addr=` for the executor to find.
fn request(server: &NfsServer, target: &str, version: &str) -> Value {
    let options = server.options(version);
    let options: Vec<&str> =
        options.split(',').filter(|option| !option.starts_with("addr=")).collect();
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

#[scenario(GuestOnly, Needs(Executor), Ci(Linux6_1))]
fn a_dead_v3_server_holds_up_nothing() {
    a_dead_server_holds_up_nothing("vers=3");
}

#[scenario(GuestOnly, Needs(Executor), Ci(Linux6_1))]
fn a_dead_v4_server_holds_up_nothing() {
    a_dead_server_holds_up_nothing("vers=4.2");
}

#[scenario(GuestOnly, Needs(Executor), Matrix)]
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

#[scenario(GuestOnly, Needs(Executor), Matrix)]
fn version_3_is_refused_where_locks_would_hang_and_tls_is_never_assumed() {
    let server = NfsServer::start();
    server.as_client(|| {
        let mut rig = Rig::start();
        let target = rig.path("nfs");
        let with_options = |options: &str| {
            json!({"source": server.source("vers=3"), "target": target, "options": [options]})
        };
        // Version 4 does not have this path, so a request that names no version falls back.
        for options in ["vers=3,tcp", "tcp", "vers=3,nolock,lock"] {
            let message = rig.mount(&with_options(options)).expect(422)["error"]["message"].to_string();
            assert!(message.contains("no rpc.statd") && message.contains("nolock"), "{message}");
            assert_eq!(count_at(&target), 0);
        }
        assert!(rig.changes(&with_options("tcp,nolock")));
        fs::remove_dir_all(rig.sandbox.own("api.sock.records")).unwrap();
        rig.restart();
        rig.assert_conflict(&with_options("tcp,nolock,xprtsec=tls"), "xprtsec");
    });
}

#[scenario(Needs(Executor), Matrix)]
fn version_3_is_refused_on_a_node_without_rpcbind() {
    let rig = Rig::start_under(&["unshare", "--net"]);
    let request =
        json!({"source": "127.0.0.1:/export", "target": rig.path("nfs"), "options": ["vers=3"]});
    let message = refusal(rig.mount(&request), 422, "no_statd");
    assert!(message.contains("rpcbind") && message.contains("nolock"), "{message}");
}

#[scenario(GuestOnly, Needs(Executor), Ci(Linux6_1))]
fn a_stale_mount_is_not_done_already_and_is_unmounted() {
    let server = NfsServer::start();
    server.as_client(|| {
        let rig = Rig::start();
        for version in ["vers=3", "vers=4.2"] {
            let exported = server.directory().join(version);
            let target = rig.path(version);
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
