//! Volumes of a real NFS server that is dead or slow.

use std::{fs, thread, time::Duration};

use mountscope_tests::{csi::DEADLINE_EXCEEDED, mounts, nfs::NfsServer, wait_until};

use super::{Node, assert_gone, nfs::volume_on};

#[scenario(GuestOnly, Needs(Executor), Ci(Linux6_1))]
fn a_pod_with_nothing_to_write_leaves_a_dead_server() {
    let server = NfsServer::start();
    server.as_client(|| {
        let mut node = Node::traced();
        let client = node.client();
        let [first, last] = [1, 2].map(|pod| node.target(pod));
        let volume = volume_on(&server, "vers=4.2", &first);
        client.publish(&volume).ok();
        client.publish(&volume.at(&last)).ok();

        let slow = server.delay_replies(Duration::from_secs(2));
        client.unpublish(&first).ok();
        slow.heal();
        assert!(node.daemon.events_of("operation").iter().all(|event| event["level"] == "info"));

        client.publish(&volume).ok();
        // The kernel goes on listing this file as dirty, although closing it has flushed it.
        fs::write(format!("{last}/file"), "data").unwrap();
        let _outage = server.never_reply();
        let address = server.address().to_string();
        client.stats(&first).fails(DEADLINE_EXCEEDED, &[&address]);
        client.publish(&volume).fails(DEADLINE_EXCEEDED, &[&address, "has not answered"]);
        for target in [&first, &last] {
            client.unpublish(target).ok();
            assert_gone(target);
        }
        let alerts = node.daemon.events_of("alert");
        assert!(
            alerts.iter().all(|event| event["alert"]["kind"] != "writes_unflushed"),
            "{alerts:?}"
        );
    });
}

#[scenario(GuestOnly, Needs(Executor), Ci(Linux6_1))]
fn mounts_that_wait_for_a_dead_server_hold_up_no_other_server() {
    let dead = NfsServer::start();
    let alive = NfsServer::start();
    alive.as_client(|| {
        let node = Node::start();
        let mut client = node.client();
        let healthy = node.target(0);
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
        assert_eq!(waiting.map(|volume| mounts::lines_at(&volume.target).len()), [1, 0, 0, 0, 0]);
    });
}

#[scenario(GuestOnly, Needs(Executor), Ci(Linux6_1))]
fn an_unpublish_ends_a_publish_that_a_slow_server_drags_out() {
    let server = NfsServer::start();
    server.as_client(|| {
        let mut node = Node::start();
        let mut client = node.client();
        let target = node.target(1);
        let slow = server.delay_replies(Duration::from_secs(4));
        client.deadline = "2S";
        client
            .publish(&volume_on(&server, "vers=4.2", &target))
            .fails(DEADLINE_EXCEEDED, &["goes on"]);
        node.client().unpublish(&target).ok();
        slow.heal();
        let failed =
            node.daemon.wait_for("operation", |event| event["operation"]["state"] == "failed");
        assert!(failed["message"].to_string().contains("kubelet unpublished"), "{failed}");
        assert_gone(&target);
    });
}
