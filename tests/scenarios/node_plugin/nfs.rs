//! Volumes of a real NFS server that is alive.

use std::{
    fs::{self, File},
    io::{ErrorKind, Write},
    os::unix::fs::{MetadataExt, PermissionsExt, chown, symlink},
};

use mountscope_tests::{
    Sandbox,
    csi::{ALREADY_EXISTS, FAILED_PRECONDITION, INTERNAL, Volume},
    mounts,
    nfs::NfsServer,
    wait_until,
};

use super::{Node, assert_gone, launch};

pub fn volume_on(server: &NfsServer, version: &str, target: &str) -> Volume {
    let source = server.source(version);
    let (_, share) = source.split_once(':').unwrap();
    let for_relay = (version == "vers=3").then_some("nolock,proto=tcp,mountproto=tcp");
    let flags = Vec::from_iter([version].into_iter().chain(for_relay));
    Volume::new(server.address(), share, target).with_flags(&flags)
}

#[scenario(GuestOnly, Needs(Executor), Ci(Linux6_1))]
fn a_volume_is_mounted_as_asked_and_flushed_although_another_pod_shares_it() {
    let server = NfsServer::start();
    server.as_client(|| {
        let mut node = Node::start();
        let client = node.client();
        let [first, second, reader] = [1, 2, 3].map(|pod| node.target(pod));
        for version in ["vers=4.2", "vers=3"] {
            let exported = server.directory().join(format!("db-{version}"));
            fs::create_dir(&exported).unwrap();
            let volume = volume_on(&server, version, &first)
                .with("subDir", &format!("${{pvc.metadata.name}}-{version}"))
                .with("csi.storage.k8s.io/pvc/name", "db")
                .with("mountpermissions", "2770")
                .with("MountOptions", "noexec, rw");
            client.publish(&volume).ok();
            client.publish(&volume.at(&second)).ok();
            client.publish(&Volume { is_read_only: true, ..volume.at(&reader) }).ok();
            let line = mounts::lines_at(&first).concat();
            assert!(line.contains("noexec") && line.contains(version), "{line}");
            assert_eq!(fs::metadata(&exported).unwrap().mode() & 0o7777, 0o2770);
            let refused = fs::write(format!("{reader}/file"), "").unwrap_err();
            assert_eq!(refused.kind(), ErrorKind::ReadOnlyFilesystem);
            let total = rustix::fs::statvfs(&first)
                .map(|statistics| statistics.f_blocks * statistics.f_frsize)
                .unwrap();
            assert_eq!(client.stats(&first).ok().messages(1)[0].number(2), total);

            // Closing the file would flush it.
            let mut file = File::create(format!("{second}/file")).unwrap();
            file.write_all(b"data").unwrap();
            assert_eq!(fs::read(exported.join("file")).unwrap(), b"");
            client.unpublish(&first).ok();
            assert_eq!(fs::read(exported.join("file")).unwrap(), b"data");
            drop(file);
            [&second, &reader].into_iter().for_each(|target| drop(client.unpublish(target).ok()));
            [&first, &second, &reader].into_iter().for_each(|target| assert_gone(target));
        }
        let is_loud = |event: &&serde_json::Value| event["level"] != "info";
        assert_eq!(node.daemon.events().iter().find(is_loud), None);
    });
}

#[scenario(GuestOnly, Needs(Executor), Matrix)]
fn a_repeated_publish_is_done_only_for_the_same_live_volume_also_after_a_restart() {
    let server = NfsServer::start();
    ["a", "b"]
        .map(|name| server.directory().join(name))
        .iter()
        .for_each(|directory| fs::create_dir(directory).unwrap());
    symlink("b", server.directory().join("link")).unwrap();
    server.as_client(|| {
        let mut node = Node::start();
        let target = node.target(1);
        let other = node.target(2);
        let volume = Volume {
            is_exclusive: true,
            ..volume_on(&server, "vers=4.2", &target).with("subDir", "a")
        };
        // mountinfo shows this one under another path than the request has.
        let linked = Volume { id: "volume-2".into(), ..volume.at(&other).with("subDir", "link") };
        let client = node.client();
        client
            .publish(&volume.with("subDir", "missing"))
            .fails(INTERNAL, &["No such file", "NFS server 127."]);
        let of_any_version = volume.with("subDir", "missing").with_flags(&[]);
        client.publish(&of_any_version).fails(INTERNAL, &["NFS 4 gave", "No such file", "nolock"]);
        let without_locks = of_any_version.with_flags(&["nolock"]);
        client.publish(&without_locks).fails(INTERNAL, &["NFS 4 gave: No such file"]);
        assert_gone(&target);
        client.publish(&volume).ok();
        client.publish(&volume.at(&other)).fails(FAILED_PRECONDITION, &[&target]);
        client
            .publish(&Volume { id: "volume-3".into(), ..volume.clone() })
            .fails(ALREADY_EXISTS, &["id"]);
        client.publish(&linked).ok();
        let before = mounts::mountinfo();
        for is_restarted in [false, true] {
            node = if is_restarted { node.restart() } else { node };
            let client = node.client();
            client.publish(&volume).ok();
            client.publish(&linked).ok();
            client
                .publish(&Volume { is_read_only: true, ..volume.clone() })
                .fails(ALREADY_EXISTS, &["writable"]);
            client.publish(&volume.with("subDir", "b")).fails(ALREADY_EXISTS, &[]);
            client.publish(&volume.at(&node.target(3))).fails(FAILED_PRECONDITION, &[&target]);
            for weaker in ["nosuid", "nodev", "noexec", "sec=krb5p", "xprtsec=tls"] {
                let name = weaker.split('=').next().unwrap();
                client.publish(&volume.with("mountOptions", weaker)).fails(ALREADY_EXISTS, &[name]);
            }
            for (option, difference) in [
                ("soft", "is hard"),
                ("hard", "option hard"),
                ("noatime", "relatime"),
                ("nconnect=4", "nconnect"),
            ] {
                client.publish(&volume.with("mountOptions", option)).ok();
                node.daemon.wait_for("operation", |event| {
                    event["level"] == "warn"
                        && event["operation"]["warning"].to_string().contains(difference)
                });
            }
            assert_eq!(mounts::mountinfo(), before);
        }

        let client = node.client();
        let exported = server.directory().join("a");
        fs::remove_dir(&exported).unwrap();
        fs::create_dir(&exported).unwrap();
        fs::write(exported.join("new"), "data").unwrap();
        wait_until("the mount to go stale", || rustix::fs::statfs(&target).is_err());
        client.stats(&target).fails(INTERNAL, &["Stale"]);
        client.publish(&volume.with("subDir", "b")).fails(ALREADY_EXISTS, &[]);
        client.publish(&volume).ok();
        assert_eq!(fs::read(format!("{target}/new")).unwrap(), b"data");
        assert_eq!(mounts::lines_at(&target).len(), 1);

        fs::remove_dir_all(&exported).unwrap();
        client.unpublish(&target).ok();
        assert_gone(&target);
    });
}

#[scenario(GuestOnly, Needs(Executor), Matrix)]
fn an_inline_volume_is_never_suid_or_dev_and_only_nfs_is_unmounted() {
    let server = NfsServer::start();
    server.as_client(|| {
        let node = Node::start();
        let client = node.client();
        let target = node.target(1);
        let volume = volume_on(&server, "vers=4.2", &target).with("mountOptions", "suid,dev");
        let by_id = Volume { id: format!("csi-{}", "5a".repeat(32)), ..volume.clone() };
        let by_attribute = volume.with("csi.storage.k8s.io/ephemeral", "true");
        for (volume, is_inline) in [(&by_id, true), (&by_attribute, true), (&volume, false)] {
            client.publish(volume).ok();
            let line = mounts::lines_at(&target).concat();
            assert_eq!(line.contains("nosuid,nodev"), is_inline, "{line}");
            client.unpublish(&target).ok();
        }

        client.publish(&volume).ok();
        let inside = format!("{target}/cache");
        mounts::tmpfs(&inside);
        client.unpublish(&target).fails(INTERNAL, &["cache", "only NFS"]);
        mounts::unmount(&inside);
        let held = File::open(&target).unwrap();
        client.unpublish(&target).fails(INTERNAL, &["busy", "mountscope why"]);
        drop(held);
        // Another driver may have left several mounts on the target.
        server.mount(&target, "nosharecache");
        client.unpublish(&target).ok();
        assert_gone(&target);
    });
}

#[scenario(GuestOnly, Needs(Executor), Matrix)]
fn a_mount_outlives_the_namespaces_of_the_plugins_pod() {
    let server = NfsServer::start();
    server.as_client(|| {
        let sandbox = Sandbox::enter();
        let host = format!("/proc/{}/ns/mnt", nix::unistd::gettid());
        let daemon = launch(&sandbox, &["unshare", "--mount", "--net"], &["--mount-ns", &host]);
        let mut node = Node { daemon, sandbox };
        let target = node.target(1);
        node.client().publish(&volume_on(&server, "vers=4.2", &target)).ok();
        assert!(node.daemon.stop().success());
        fs::write(format!("{target}/file"), "data").unwrap();
        assert_eq!(fs::read(server.directory().join("file")).unwrap(), b"data");
    });
}

#[scenario(GuestOnly, Needs(Executor), Matrix)]
fn a_volume_in_which_root_has_no_rights_is_published_and_flushed() {
    let server = NfsServer::start();
    let exported = server.directory().join("private");
    fs::create_dir(&exported).unwrap();
    fs::set_permissions(&exported, fs::Permissions::from_mode(0o700)).unwrap();
    chown(&exported, Some(1000), Some(1000)).unwrap();
    server.squash_root_in("private");
    let mut node = Node::start();
    let client = node.client();
    let target = node.target(1);
    let volume = volume_on(&server, "vers=3", &target).with("subDir", "private");
    client
        .publish(&volume.with("mountPermissions", "0777").with_flags(&["vers=3,tcp,nolock"]))
        .ok();
    assert_eq!(File::open(&target).unwrap_err().kind(), ErrorKind::PermissionDenied);
    client.unpublish(&target).ok();
    let mut done = |kind: &str| {
        node.daemon.wait_for("operation", |event| {
            event["operation"]["kind"] == kind && event["operation"]["state"] == "done"
        })
    };
    let warning = done("mount")["message"].to_string();
    assert!(warning.contains("mountPermissions"), "{warning}");
    assert_eq!(done("unmount")["level"], "info");
}
