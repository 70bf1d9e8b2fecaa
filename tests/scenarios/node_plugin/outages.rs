//! Volumes of a real NFS server that is dead or slow.

use std::{
    fs::{self, File},
    io::Write,
    thread,
    time::Duration,
};

use mountscope_tests::{csi::DEADLINE_EXCEEDED, mounts, nfs::NfsServer, wait_until};

use super::{Node, assert_gone, nfs::volume_on};

#[test]
#[ignore = "needs a guest: cargo xtask vm"]
fn a_pod_leaves_a_dead_server_and_its_writes_arrive_when_that_is_back() {
    let server = NfsServer::start();
    server.as_client(|| {
        let mut node = Node::traced();
        let (client, [first, last]) = (node.client(), [1, 2].map(|it| node.target(it)));
        let volume = volume_on(&server, "vers=4.2", &first);
        client.publish(&volume).ok();
        client.publish(&volume.at(&last)).ok();

        let slow = server.delay_replies(Duration::from_secs(2));
        client.unpublish(&first).ok();
        slow.heal();
        assert!(node.daemon.events_of("operation").iter().all(|event| event["level"] == "info"));

        client.publish(&volume).ok();
        let mut file = File::create(format!("{last}/file")).unwrap();
        file.write_all(b"data").unwrap();
        let outage = server.never_reply();
        let address = server.address().to_string();
        client.stats(&first).fails(DEADLINE_EXCEEDED, &[&address]);
        client.publish(&volume).fails(DEADLINE_EXCEEDED, &[&address, "has not answered"]);
        for target in [&first, &last] {
            client.unpublish(target).ok();
            assert_gone(target);
            let alert = node.daemon.wait_for("alert", |it| it["alert"]["target"] == **target);
            assert!(alert["message"].to_string().contains(&address), "{alert}");
        }
        let findings = node.daemon.get("/v1/doctor")["findings"].to_string();
        assert!(findings.contains(&address) && findings.contains("unflushed"), "{findings}");
        outage.heal();
        // After a forced unmount, this would fail.
        file.sync_all().unwrap();
        assert_eq!(fs::read(server.directory().join("file")).unwrap(), b"data");
    });
}

#[test]
#[ignore = "needs a guest: cargo xtask vm"]
fn mounts_that_wait_for_a_dead_server_hold_up_no_other_server() {
    let (dead, alive) = (NfsServer::start(), NfsServer::start());
    alive.as_client(|| {
        let node = Node::start();
        let (mut client, healthy) = (node.client(), node.target(0));
        let waiting = [1, 2, 3, 4, 5].map(|pod| volume_on(&dead, "vers=4.2", &node.target(pod)));
        let outage = dead.drop_traffic();
        thread::scope(|scope| {
            for volume in &waiting {
                let client = node.client();
                let address = dead.address().to_string();
                scope.spawn(move || client.publish(volume).fails(DEADLINE_EXCEEDED, &[&address]));
            }
            let count =
                || node.daemon.get("/v1/operations")["operations"].as_array().unwrap().len();
            wait_until("all of them to wait", || count() == waiting.len());
            client.publish(&volume_on(&alive, "vers=4.2", &healthy)).ok();
            client.unpublish(&healthy).ok();
        });
        client.deadline = "30S";
        client.unpublish(&waiting[4].target).ok();
        outage.heal();
        client.publish(&waiting[0]).ok();
        assert_eq!(waiting.map(|it| mounts::lines_at(&it.target).len()), [1, 0, 0, 0, 0]);
    });
}

#[test]
#[ignore = "needs a guest: cargo xtask vm"]
fn an_unpublish_ends_a_publish_that_a_slow_server_drags_out() {
    let server = NfsServer::start();
    server.as_client(|| {
        let mut node = Node::start();
        let (mut client, target) = (node.client(), node.target(1));
        let slow = server.delay_replies(Duration::from_secs(4));
        client.deadline = "2S";
        client
            .publish(&volume_on(&server, "vers=4.2", &target))
            .fails(DEADLINE_EXCEEDED, &["goes on"]);
        node.client().unpublish(&target).ok();
        slow.heal();
        let failed = node.daemon.wait_for("operation", |it| it["operation"]["state"] == "failed");
        assert!(failed["message"].to_string().contains("kubelet unpublished"), "{failed}");
        assert_gone(&target);
    });
}
