//! Mounts a real NFS server once with mount.nfs and once with the executor, and compares the
//! kernel's lines. The options are those of nfs(5).

use std::{fs, io::Write};

use mountscope_tests::{mounts, nfs::NfsServer};
use serde_json::{Value, json};

use super::{
    differential::{assert_all_same, by_executor, by_mount8},
    rig::{Rig, is_read_only, refusal, remount, shows},
};

/// Options that do not bear on each other share a mount, because each takes seconds under emulation.
const WITH_VERSION_4: &[&str] = &[
    "defaults",
    "vers=4",
    "nfsvers=4,minorversion=1",
    "minorversion=0,vers=4",
    "v4.1,soft,softreval,timeo=77,retrans=4,rsize=8192,wsize=16384,nointr,nconnect=2,max_connect=2",
    "vers=4.0,hard,nosoftreval,intr,noac,nosharecache,noresvport,lookupcache=none,nofsc,nocto,tcp",
    "ac,acregmin=1,acregmax=2,acdirmin=3,acdirmax=4,fg,retry=0,sec=sys,sharecache,resvport,cto,port=2049",
    "actimeo=9,bg,nordirplus,proto=tcp,clientaddr=0.0.0.0,nomigration,user,noatime,_netdev",
    "sloppy,unheard,ro",
    "unheard=1,sloppy",
    "unheard,retry=0",
    "vers=4.9",
    "vers=5",
    "proto=tcp6",
];

const WITH_VERSION_3: &[&str] = &[
    "nolock",
    "mountproto=tcp,nolock",
    "vers=3,nolock,noacl,nordirplus,local_lock=all,namlen=200,mountport=20048,mountvers=3",
    "nfsvers=3,nolock,acl,rdirplus,proto=tcp,mounthost=localhost,mountproto=udp",
];

fn request(source: &str, target: &str, options: &str) -> Value {
    json!({"source": source, "target": target, "fstype": "nfs", "options": [options]})
}

#[scenario(GuestOnly, Needs(Executor), Matrix)]
fn each_option_gives_the_mount_that_mount_nfs_gives() {
    let server = NfsServer::start();
    server.as_client(|| {
        let rig = Rig::start();
        let target = rig.path("nfs");
        // Version 4 does not have the path of version 3, so `nolock` alone has to fall back.
        let fours =
            WITH_VERSION_4.iter().map(|options| request(&server.source(""), &target, options));
        let threes = WITH_VERSION_3
            .iter()
            .map(|options| request(&server.source("vers=3"), &target, options));
        let deep = format!("{0}/{0}", "d".repeat(150));
        fs::create_dir_all(server.directory().join(&deep)).unwrap();
        let long = request(&format!("{}/{deep}", server.source("")), &target, "vers=4");
        let untyped = json!({"source": server.source(""), "target": target, "options": ["soft"]});
        let requests = fours.chain(threes).chain([long, untyped]);
        assert_all_same(
            requests
                .map(|request| (request.clone(), by_mount8(&request), by_executor(&rig, &request))),
        );
    });
}

#[scenario(GuestOnly, Needs(Executor), Matrix)]
fn every_address_of_a_name_is_tried_and_only_of_the_right_family() {
    let refusing = NfsServer::start();
    let serving = NfsServer::start();
    let _outage = refusing.refuse_connections();
    serving.as_client(|| {
        let rig = Rig::start();
        let hosts = rig.sandbox.own("hosts");
        let mut file = fs::File::create(&hosts).unwrap();
        writeln!(file, "{} nas\n{} nas", refusing.address(), serving.address()).unwrap();
        mounts::bind(&hosts, "/etc/hosts");
        let source = format!("nas:/{}", serving.address());
        let target = rig.path("nfs");
        refusal(rig.mount(&request(&source, &target, "proto=tcp6")), 422, "unknown_host");
        assert!(rig.changes(&request(&source, &target, "proto=tcp")));
        assert!(
            shows(&target, &format!("addr={}", serving.address())) && shows(&target, "vers=4.2")
        );
    });
}

#[scenario(GuestOnly, Needs(Executor), Matrix)]
fn a_source_with_doubled_slashes_is_recognised_after_a_restart_and_can_be_remounted() {
    let server = NfsServer::start();
    server.as_client(|| {
        let mut rig = Rig::start();
        let source = server.source("").replace(":/", "://") + "/";
        let target = rig.path("nfs");
        assert!(rig.changes(&request(&source, &target, "vers=4")));
        rig.restart();
        assert!(!rig.changes(&request(&source, &target, "vers=4")));
        rig.assert_conflict(&request(&source, &target, "vers=4.1"), "vers");
        assert!(rig.changes(&remount(&target, "ro")));
        assert!(is_read_only(&target));
        rig.assert_conflict(&request(&source, &target, "vers=4"), "read-only");
    });
}
