//! Requests to publish that fail before NFS is needed, so they run on any kernel.

use std::{fs, net::TcpListener, os::unix::fs::symlink, thread};

use mountscope_tests::{
    Sandbox,
    cluster::pod_uid,
    csi::{ALREADY_EXISTS, DEADLINE_EXCEEDED, INTERNAL, INVALID_ARGUMENT, Message, Volume},
    eventually, mounts,
};
use serde_json::json;

use super::{Node, assert_gone, launch};

/// A server that takes connections and never answers, and a volume on it.
fn silent_server(target: &str) -> (TcpListener, Volume) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = format!("port={}", listener.local_addr().unwrap().port());
    (listener, Volume::new("127.0.0.1", "/export", target).with_flags(&[&port, "vers=4.2"]))
}

#[test]
fn a_bad_request_changes_nothing_and_no_secret_shows() {
    let sandbox = Sandbox::enter();
    let mut node = Node { daemon: launch(&sandbox, &[], &["--log", "debug"]), sandbox };
    let client = node.client();
    let target = node.target(1);
    let outside = node.sandbox.dir("outside");
    let link = node.target(2);
    let inner_link = node.target(3);
    symlink(&outside, &link).unwrap();
    symlink(node.sandbox.dir("k/pods/other"), &inner_link).unwrap();
    let good = Volume::new("localhost", "/", &target).with_flags(&["port=1", "vers=4.2"]);
    let good = good.with("csi.storage.k8s.io/serviceAccount.tokens", "CANARY");

    let mut bad = vec![Volume { id: String::new(), ..good.clone() }];
    let pods = node.sandbox.path("k/pods");
    let targets = ["", "relative", &outside, &pods, &format!("{pods}/../x"), &format!("{pods}2/x")];
    bad.extend(targets.iter().chain([&&*link, &&*inner_link]).map(|target| good.at(target)));
    let servers = [
        "",
        "-o",
        "a b",
        "a,addr=::1",
        "a:/x",
        "a:2049",
        "u:CANARY@a",
        "a\n",
        "[a]",
        &"a".repeat(254),
    ];
    bad.extend(servers.map(|server| good.with("server", server)));
    bad.extend(["", "/a/../b", "/a\0", &"/a".repeat(3000)].map(|share| good.with("share", share)));
    bad.extend(["..", "a/../..", "a\u{1b}[2J"].map(|directory| good.with("SUBDIR", directory)));
    bad.extend(["8", "-1", "rwx", "10000"].map(|mode| good.with("mountPermissions", mode)));
    bad.push(good.with("Server", "other"));
    let options = ["bind", "ro,rbind", "remount", "move", "loop", "unbindable", "X-mount.subdir=a"];
    let options = options.iter().chain(&["source=a:/", "password=CANARY", "a\nb", "vers=9"]);
    bad.extend(
        options.flat_map(|option| [good.with("mountOptions", option), good.with_flags(&[option])]),
    );

    let before = mounts::mountinfo();
    let secret = Message::default().with(1, "password").with(2, "CANARY");
    let publish =
        |request: Message| client.call("csi.v1.Node/NodePublishVolume", &request.with(7, &secret));
    let mut said = String::new();
    for volume in bad {
        let answer = publish(volume.encode());
        assert_eq!(answer.code, INVALID_ARGUMENT, "{volume:?}: {answer:?}");
        said += &answer.message;
    }
    let bare = Message::default().with(1, "volume-1").with(4, &target);
    publish(bare.clone()).fails(INVALID_ARGUMENT, &["volume_capability"]);
    publish(bare.with(5, Message::default().with(1, ""))).fails(INVALID_ARGUMENT, &["block"]);
    // The request that all those were made from gets as far as the kernel.
    said += &publish(good.encode()).fails(INTERNAL, &["NFS server localhost"]);

    assert_eq!(mounts::mountinfo(), before);
    assert_gone(&target);
    // The plugin's directory is not open to the daemon's other socket.
    node.daemon.post("/v1/mount", &json!({"fstype": "tmpfs", "target": target})).expect(403);
    said += &node.metrics();
    assert!(node.daemon.stop().success());
    said += &(node.daemon.log() + &fs::read_to_string(&node.daemon.stream_path).unwrap());
    assert!(!said.contains("CANARY") && !said.contains('\u{1b}'), "{said}");
}

#[test]
fn a_target_that_holds_something_else_is_left_as_it_is() {
    let node = Node::start();
    let target = node.target(1);
    mounts::tmpfs(&target);
    node.client()
        .publish(&Volume::new("127.0.0.1", "/", &target))
        .fails(ALREADY_EXISTS, &["tmpfs"]);
    assert_eq!(mounts::lines_at(&target).len(), 1);
}

#[test]
fn a_publish_that_waits_shows_with_its_pod_and_gets_no_final_answer() {
    let mut node = Node::start();
    let target = node.target(1);
    let (_server, volume) = silent_server(&target);
    let volume = volume
        .with("csi.storage.k8s.io/pod.name", "web")
        .with("csi.storage.k8s.io/pod.namespace", "shop")
        .with("csi.storage.k8s.io/pod.uid", &pod_uid(1))
        .with("csi.storage.k8s.io/pvc/name", "data")
        .with("csi.storage.k8s.io/pvc/namespace", "shop");
    let unhurried = node.client();
    let mut hasty = node.client();
    hasty.deadline = "500m";
    thread::scope(|scope| {
        let waiting = scope.spawn(|| unhurried.publish(&volume));
        let operation = eventually("the operation", || {
            node.daemon.get("/v1/operations")["operations"].as_array()?.first().cloned()
        });
        assert_eq!([&operation["pod"]["name"], &operation["claim"]], ["web", "data"]);
        assert!(node.sandbox.stdout(&["ops"]).contains("for the pod shop/web and its claim data"));
        let series = r#"{kind="mount",namespace="shop",persistentvolumeclaim="data",pod="web",state="running"} 1"#;
        assert!(node.metrics().contains(series), "{}", node.metrics());
        hasty.publish(&volume).fails(DEADLINE_EXCEEDED, &["NFS server 127.0.0.1", "goes on"]);
        // This would be refused for good, were it not that the other mount may still land.
        hasty.publish(&volume.with("subDir", "..")).fails(DEADLINE_EXCEEDED, &["`..`"]);
        let cause = ["/export on the NFS server 127.0.0.1", "has not answered on 127.0.0.1:"];
        waiting.join().unwrap().fails(DEADLINE_EXCEEDED, &cause);
    });
    let event = node.daemon.wait_for("operation", |event| event["operation"]["state"] == "failed");
    assert_eq!(event["pod"], json!({"uid": pod_uid(1), "name": "web", "namespace": "shop"}));
    let named =
        json!({"name": "pv-data", "plugin": "csi", "driver": super::DRIVER, "claim": "data"});
    assert_eq!(event["volume"], named);
    assert_eq!(event["requested_by"]["pid"], std::process::id());
    let series = r#"{code="DeadlineExceeded",method="publish",namespace="shop",persistentvolumeclaim="data"} 3"#;
    assert!(node.metrics().contains(series), "{}", node.metrics());
}

#[test]
fn a_name_is_looked_up_where_the_daemon_started() {
    let sandbox = Sandbox::enter();
    let hosts = sandbox.own("hosts");
    let name = "nfs.shop.svc.cluster.local";
    fs::write(&hosts, format!("127.0.0.1 {name}\n")).unwrap();
    // Without this, a lookup in the wrong place would go on to this machine's name server.
    fs::write(sandbox.own("resolv.conf"), "nameserver 127.0.0.254\n").unwrap();
    rustix::mount::mount_bind(sandbox.own("resolv.conf"), "/etc/resolv.conf").unwrap();
    let script = format!("mount --bind {} /etc/hosts && exec \"$@\"", hosts.display());
    let host = format!("/proc/{}/ns/mnt", nix::unistd::gettid());
    // Its own network has no loopback, so it reaches the server only from the host's.
    let pod = ["unshare", "--mount", "--net", "sh", "-c", &script, "-"];
    let node = Node { daemon: launch(&sandbox, &pod, &["--mount-ns", &host]), sandbox };
    let (server, volume) = silent_server(&node.target(1));
    let client = node.client();
    client.publish(&volume.with("server", "unknown.invalid")).fails(INTERNAL, &["cannot find"]);
    thread::scope(|scope| {
        let answer = scope.spawn(|| client.publish(&volume.with("server", name)));
        server.set_nonblocking(true).unwrap();
        eventually("the plugin to call the server", || server.accept().ok());
        drop(server);
        answer.join().unwrap().fails(INTERNAL, &[name]);
    });
}
