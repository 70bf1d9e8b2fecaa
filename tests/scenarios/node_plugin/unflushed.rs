//! Volumes whose writes have not reached their NFS server.

use std::{
    fs::{self, File},
    io::Write,
    os::unix::fs::FileExt,
    process::{Command, Stdio},
};

use mountscope_tests::{
    Daemon, Sandbox, container::Container, csi::DEADLINE_EXCEEDED, fuse::Fuse, mounts,
    nfs::NfsServer, sys, wait_until, while_repeating,
};
use rustix::mount::{UnmountFlags, unmount};
use serde_json::Value;

use super::{Node, assert_gone, command, nfs::volume_on};

/// The findings of `doctor` that name this server. It uses the sandbox's daemon if there is one.
fn findings_about(server: &NfsServer, sandbox: &Sandbox) -> Vec<String> {
    let report: Value = serde_json::from_slice(&sandbox.run(&["doctor", "--json"]).stdout).unwrap();
    let findings = report["findings"].as_array().unwrap().iter().map(Value::to_string);
    findings.filter(|finding| finding.contains(&server.address().to_string())).collect()
}

#[track_caller]
fn assert_doctor_warns(server: &NfsServer, sandbox: &Sandbox) {
    let findings = findings_about(server, sandbox);
    assert_eq!(findings.len(), 1, "{findings:?}");
    assert!(
        findings[0].contains("unflushed writes") && findings[0].contains("do not restart"),
        "{findings:?}"
    );
}

#[scenario(GuestOnly, Needs(Executor), Ci(Linux6_12))]
fn no_volume_of_a_superblock_goes_before_its_writes_have_arrived() {
    let server = NfsServer::start();
    server.as_client(|| {
        let mut node = Node::traced();
        let client = node.client();
        let [writer, neighbour] = [1, 2].map(|pod| node.target(pod));
        let volume = volume_on(&server, "vers=4.2", &writer);
        client.publish(&volume).ok();
        client.publish(&volume.at(&neighbour)).ok();
        let outage =
            sys::write_through_mapping(&format!("{writer}/file"), b"data", || server.never_reply());
        let address = server.address().to_string();
        for target in [&writer, &neighbour] {
            client.unpublish(target).fails(DEADLINE_EXCEEDED, &[&address, "has unflushed writes"]);
            assert_eq!(mounts::lines_at(target).len(), 1);
        }
        let alert = node.daemon.wait_for("alert", |event| event["alert"]["target"] == writer);
        assert!(
            alert["alert"]["kind"] == "writes_unflushed" && alert["alert"]["server"] == address
        );
        assert_doctor_warns(&server, &node.sandbox);
        let is_its_end = |event: &Value| event["alert"]["id"] == alert["alert"]["id"];
        assert!(!node.daemon.events_of("alert.cleared").iter().any(is_its_end));

        outage.heal();
        wait_until("the server to answer", || rustix::fs::statfs(&writer).is_ok());
        client.unpublish(&writer).ok();
        assert_eq!(fs::read(server.directory().join("file")).unwrap(), b"data");
        node.daemon.wait_for("alert.cleared", is_its_end);
        client.unpublish(&neighbour).ok();
        assert_gone(&writer);
    });
}

#[scenario(GuestOnly, Needs(Executor), Ci(Linux6_12))]
fn the_direct_write_of_a_killed_process_holds_its_volume_too() {
    let server = NfsServer::start();
    server.as_client(|| {
        let node = Node::traced();
        let client = node.client();
        let target = node.target(1);
        client.publish(&volume_on(&server, "vers=3", &target)).ok();
        let script = "exec dd of=\"$0/file\" bs=4096 oflag=direct conv=notrunc";
        let mut writer = Command::new("sh");
        let mut writer =
            writer.args(["-c", script, &target]).stdin(Stdio::piped()).spawn().unwrap();
        let is_in = |function: &str| {
            let stack = fs::read_to_string(format!("/proc/{}/stack", writer.id())).unwrap();
            stack.contains(function)
        };
        wait_until("the file to be open", || is_in("pipe_read"));
        let outage = server.never_reply();
        writer.stdin.as_ref().unwrap().write_all(&[7; 4096]).unwrap();
        wait_until("the write to wait", || is_in("direct"));
        writer.kill().unwrap();
        writer.wait().unwrap();
        client.unpublish(&target).fails(DEADLINE_EXCEEDED, &["has unflushed writes"]);
        outage.heal();
        wait_until("the write to arrive", || {
            fs::read(server.directory().join("file")).unwrap() == [7; 4096]
        });
    });
}

#[scenario(GuestOnly, Needs(Executor), Matrix)]
fn a_write_that_a_soft_mount_has_given_up_holds_its_volume_while_tcp_has_it() {
    let server = NfsServer::start();
    let mut node = Node::traced();
    let client = node.client();
    let target = node.target(1);
    let volume =
        volume_on(&server, "vers=3", &target).with("mountOptions", "soft,timeo=50,retrans=2");
    client.publish(&volume).ok();
    let root = File::open(&target).unwrap();
    let outage =
        sys::write_through_mapping(&format!("{target}/file"), b"data", || server.drop_traffic());
    // This has the kernel send the write now, and returns when it has given up.
    rustix::fs::syncfs(root).unwrap_err();
    let has_queued_data = || {
        let peer = format!("{:08X}:0801", u32::from_ne_bytes(server.address().octets()));
        let sockets = fs::read_to_string("/proc/net/tcp").unwrap();
        let mut sockets = sockets.lines().map(|line| Vec::from_iter(line.split_whitespace()));
        sockets.any(|fields| fields[2] == peer && fields[4] > "00000002")
    };
    assert!(has_queued_data());
    client.unpublish(&target).fails(DEADLINE_EXCEEDED, &["TCP is still trying"]);
    outage.heal();
    let _outage = server.refuse_connections();
    wait_until("TCP to give up", || !has_queued_data());
    client.unpublish(&target).ok();
    let alert = node.daemon.wait_for("alert", |event| event["alert"]["kind"] == "writes_unflushed");
    assert!(alert["message"].to_string().contains("are lost"), "{alert}");
}

#[scenario(GuestOnly, Needs(Executor), Ci(Linux6_12))]
fn without_the_probes_a_writable_volume_waits_for_its_server() {
    let server = NfsServer::start();
    server.as_client(|| {
        let node = Node::start();
        let client = node.client();
        let target = node.target(1);
        client.publish(&volume_on(&server, "vers=4.2", &target)).ok();
        let outage = server.never_reply();
        client.unpublish(&target).fails(DEADLINE_EXCEEDED, &["may have unflushed writes"]);
        outage.heal();
        wait_until("the server to answer", || rustix::fs::statfs(&target).is_ok());
        client.unpublish(&target).ok();
    });
}

#[scenario(GuestOnly, Needs(Executor), Matrix)]
fn a_neighbour_that_keeps_writing_holds_nothing_up() {
    let server = NfsServer::start();
    server.as_client(|| {
        let mut node = Node::traced();
        let client = node.client();
        let [leaving, staying] = [1, 2].map(|pod| node.target(pod));
        let volume = volume_on(&server, "vers=4.2", &leaving);
        client.publish(&volume).ok();
        client.publish(&volume.at(&staying)).ok();
        let log = File::create(format!("{staying}/log")).unwrap();
        while_repeating(
            &[&|| log.write_all_at(&[1; 65536], fastrand::u64(..1 << 20)).unwrap()],
            || {
                sys::write_through_mapping(&format!("{leaving}/file"), b"data", || ());
                client.unpublish(&leaving).ok();
                assert_eq!(fs::read(server.directory().join("file")).unwrap(), b"data");
                assert_eq!(findings_about(&server, &node.sandbox), [""; 0]);
            },
        );
        assert_gone(&leaving);
        assert!(node.daemon.events_of("operation").iter().all(|event| event["level"] == "info"));
    });
}

#[scenario(GuestOnly, Needs(Executor), Matrix)]
fn the_writes_of_a_detached_mount_are_found_without_a_daemon_and_by_the_next() {
    let server = NfsServer::start();
    server.as_client(|| {
        let mut node = Node::traced();
        let target = node.target(1);
        // Only a container has this mount, and its finding must hide no other.
        let hung = Fuse::mount(node.sandbox.path("hung"));
        let container = Container::unshared("private", ":");
        unmount(node.sandbox.path("hung"), UnmountFlags::DETACH).unwrap();
        node.client().publish(&volume_on(&server, "vers=4.2", &target)).ok();
        let outage = sys::write_through_mapping(&format!("{target}/file"), b"data", || {
            server.drop_traffic()
        });
        unmount(&target, UnmountFlags::DETACH).unwrap();
        node.client().unpublish(&target).fails(DEADLINE_EXCEEDED, &["detached", "unflushed"]);
        assert!(node.daemon.stop().success());
        assert_doctor_warns(&server, &node.sandbox);

        hung.stop_reading();
        node.daemon =
            Daemon::start_with(&node.sandbox, command(&node.sandbox, &[]).arg("--scope=host"));
        node.client().unpublish(&target).fails(DEADLINE_EXCEEDED, &["detached", "unflushed"]);
        assert_doctor_warns(&server, &node.sandbox);
        hung.resume();
        drop(container);
        let alert =
            node.daemon.wait_for("alert", |event| event["alert"]["kind"] == "writes_unflushed");
        assert_eq!(alert["alert"]["server"], server.address().to_string());
        outage.heal();
        node.daemon.wait_for("alert.cleared", |event| event["alert"]["id"] == alert["alert"]["id"]);
        assert_eq!(fs::read(server.directory().join("file")).unwrap(), b"data");
    });
}
