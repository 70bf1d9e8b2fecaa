//! A stale NFS mount in a container, and one whose server has gone for good.

use std::{ffi::CString, fs, time::Instant};

use mountscope_tests::{
    Daemon, Running, Sandbox, bundle::Bundle, container::Container, host, mounts, nfs::NfsServer,
    wait_until,
};
use rustix::mount::{MountFlags, mount};

use super::{Reader, assert_fix, detach, mounts_in, volume_of_pod};
use crate::diagnosis::support::{POD, assert_says, doctor, list, raised, show, why_alone};

fn mount_directory(server: &NfsServer, name: &str, target: &str, version: &str) {
    let directory = server.directory().join(name);
    fs::create_dir_all(directory.join("sub")).unwrap();
    ["file", "sub/file"].iter().for_each(|file| fs::write(directory.join(file), file).unwrap());
    let options = CString::new(server.options(&format!("{version},actimeo=1"))).unwrap();
    let source = format!("{}/{name}", server.source(version));
    server.as_client(|| mount(source, target, "nfs", MountFlags::empty(), &*options)).unwrap();
}

#[scenario(GuestOnly, Needs(Executor), Matrix)]
fn a_directory_that_was_made_again_on_the_server_works_again_in_its_containers() {
    let sandbox = Sandbox::enter();
    let server = NfsServer::start();
    let daemon = Daemon::start(&sandbox, &[]);
    for version in ["vers=3", "vers=4.2"] {
        let volume = sandbox.dir(version);
        mount_directory(&server, version, &volume, version);
        let reader = Reader::start(&sandbox, &volume);
        let [sub, file] = ["sub", "file"].map(|name| format!("{volume}/{name}"));
        let mut bundle =
            Bundle::new(&sandbox, &[(&sub, "/sub"), (&file, "/one")], &["/bin/sleep", "600"]);
        bundle.add_options("/sub", &["ro"]);
        let parts = Container::of_bundle(bundle, &[]);
        let flags = mounts_in(&parts, "/sub");
        fs::remove_dir_all(server.directory().join(version)).unwrap();
        wait_until("the mount to go stale", || {
            !reader.container.can("stat -f /data") && !parts.can("stat -f /sub")
        });
        detach(&volume);
        mount_directory(&server, version, &volume, version);

        let (_, report) = doctor(&sandbox, &[]);
        assert_eq!(list(&report["findings"][0]["containers"]).len(), 3, "{report}");
        assert_fix(&sandbox, &[&volume, "--yes"], 0, &["rebind done"; 3]);
        assert!(reader.container.can("cat /data/file") && parts.can("cat /sub/file /one"));
        assert_eq!(mounts_in(&parts, "/sub"), flags);
        // The stale mount itself says that the deleted file is missing.
        assert!(!fs::read_to_string(format!("{}/missing", reader.log)).unwrap().contains("bare"));
        wait_until("the finding to end", || {
            list(&daemon.get("/v1/findings")["findings"]).is_empty()
        });
    }
}

#[scenario(GuestOnly, Needs(Executor), Matrix)]
fn the_daemon_repairs_a_stale_volume_and_its_sub_path_although_nobody_uses_them() {
    let sandbox = Sandbox::enter();
    let server = NfsServer::start();
    let volume = volume_of_pod(&sandbox);
    // Otherwise the second mount could take the deleted directory from the cache, and be stale itself.
    let options = "vers=4.2,lookupcache=none";
    mount_directory(&server, "volume", &volume, options);
    let sub_path = sandbox.dir(&format!("kubelet/pods/{POD}/volume-subpaths/pv/app/0"));
    mounts::bind(format!("{volume}/sub"), &sub_path);
    let container = Container::runc(&sandbox, &[(&volume, "/data"), (&sub_path, "/sub")]);
    let mut daemon = Daemon::start(&sandbox, &["--scope=host", "--auto-fix", "rebind"]);
    let ready = Instant::now();
    // This has the container read, as it would have been long before on a node.
    assert_eq!(doctor(&sandbox, &[]).0, 0);
    fs::remove_dir_all(server.directory().join("volume")).unwrap();
    detach(&volume);
    mount_directory(&server, "volume", &volume, options);
    let mounted = Instant::now();
    fs::read(format!("{volume}/file")).expect("the fresh mount must work");
    wait_until("both repairs", || daemon.events_of("fix").len() >= 2);
    show("until both repairs", mounted.elapsed());
    assert!(container.can("cat /data/file /sub/file"));
    // A daemon sends its first routine health check about 48 s after it is ready, at the earliest.
    assert!(ready.elapsed().as_secs() < 40, "only a routine health check has found it");
}

#[scenario(GuestOnly, Needs(Executor), Matrix)]
fn a_shutdown_names_every_mount_of_the_superblock_and_frees_their_users() {
    let sandbox = Sandbox::enter();
    let server = NfsServer::start();
    let [first, second] = ["first", "second"].map(|name| sandbox.dir(name));
    mount_directory(&server, "first", &first, "vers=3");
    mount_directory(&server, "second", &second, "vers=3");
    let mut daemon = Daemon::start(&sandbox, &[]);
    assert_fix(&sandbox, &["--yes", "--force", &first], 0, &[]);
    let outage = server.drop_traffic();
    let mut waiter = Running::statfs(&second);
    raised(&mut daemon, "nfs_unresponsive", |_| true);

    if !host::kernel_is_at_least(6, 5) {
        return assert_says(
            &assert_fix(&sandbox, &["--yes", "--force", &first], 32, &["shutdown refused"])["actions"]
                [0],
            "6.5",
        );
    }
    let plan = assert_fix(&sandbox, &["--yes", &first], 32, &["shutdown refused"]);
    assert_eq!(plan["actions"][0]["targets"], serde_json::json!([first, second]));
    assert_fix(&sandbox, &["--yes", "--force", &first], 0, &["shutdown done"]);
    assert!(!waiter.succeeds());
    outage.heal();
    wait_until("its new health", || why_alone(&sandbox, &[&first])["health"] == "failed");
    [first, second].iter().for_each(mounts::unmount);
}
