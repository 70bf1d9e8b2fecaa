//! The `hooks` source.

use std::{
    ffi::CString,
    fs::{self, File},
    process::Command,
    sync::atomic::{AtomicBool, Ordering},
    thread,
};

use mountscope_tests::{
    Daemon, Sandbox, binary, churn::Churn, container::Container, disk::Disk, host, mounts,
    nfs::NfsServer, wait_until,
};
use nix::sys::signal::Signal;
use rustix::mount::{MountFlags, MountPropagationFlags, UnmountFlags, mount, mount_change};
use serde_json::{Value, json};

/// With no probes on functions but the hooks, so that the daemon starts quickly.
fn hooks_alone(sandbox: &Sandbox, arguments: &[&str]) -> Daemon {
    let sources = ["--table-source", "hooks", "--call-source", "tracepoint"];
    Daemon::start(sandbox, &[&sources, arguments].concat())
}

#[scenario(GuestOnly, Needs(NoMountEvents), Matrix)]
fn neither_churn_nor_the_executor_causes_a_read_of_mountinfo() {
    let sandbox = Sandbox::enter();
    let mut daemon = Daemon::with_executor(&sandbox);
    let ready = daemon.wait_for("ready", |_| true);
    assert_eq!(
        (&ready["ready"]["table_source"], &ready["ready"]["call_source"]),
        (&json!("hooks"), &json!(host::function_sources()[0]))
    );

    let reads = daemon.status()["mountinfo_reads"].as_u64().unwrap();
    for index in 0..20 {
        let volume = sandbox.path(&format!("volume{index}"));
        let view = sandbox.path(&format!("view{index}"));
        mounts::tmpfs(&volume);
        assert_eq!(daemon.check(&volume)["mounted"], true);
        if !host::kernel_is_at_least(5, 12) {
            continue;
        }
        for _ in 0..2 {
            daemon
                .post(
                    "/v1/mount",
                    &json!({"source": volume, "target": view, "options": ["bind", "ro"]}),
                )
                .expect(200);
        }
        daemon.post("/v1/unmount", &json!({"target": view})).expect(200);
    }
    assert_eq!(daemon.status()["mountinfo_reads"], reads);

    // Only a listing needs what the filesystem prints, and one read serves the next as well.
    assert_eq!(daemon.check(sandbox.path("volume0"))["mount"]["super_options"], Value::Null);
    daemon.assert_table_is_exact();
    daemon.assert_table_is_exact();
    assert_eq!(daemon.status()["mountinfo_reads"], reads + 1);
}

#[scenario(GuestOnly, Needs(NoMountEvents), Ci(Linux6_12))]
fn the_table_is_exact_with_filesystems_that_print_their_own_fields() {
    let sandbox = Sandbox::enter();
    let mut daemon = Daemon::start(&sandbox, &["--table-source", "hooks"]);
    let place = |name: &str| {
        fs::create_dir_all(sandbox.own(name)).unwrap();
        sandbox.own(name)
    };
    let disk = Disk::ext4(32);
    let server = NfsServer::start();
    disk.mount(place("ext4"));
    server.mount(place("nfs3"), "vers=3");
    server.mount(place("nfs4"), "vers=4.2");
    let layers = format!(
        "lowerdir={},upperdir={},workdir={}",
        place("lower").display(),
        place("upper").display(),
        place("work").display()
    );
    mount(
        "layers",
        place("overlay"),
        "overlay",
        MountFlags::empty(),
        &*CString::new(layers).unwrap(),
    )
    .unwrap();
    mount("none", place("cgroup"), "cgroup2", MountFlags::empty(), None).unwrap();
    let namespace = sandbox.path("net");
    File::create(&namespace).unwrap();
    mounts::bind("/proc/self/ns/net", &namespace);
    daemon.assert_table_is_exact();

    let mut churn = Churn::new(sandbox.dir("churn"), 7);
    churn.renames = true;
    churn.sources =
        ["ext4", "ext4/sub", "nfs3", "nfs4/sub", "overlay", "overlay/sub"].map(place).to_vec();
    // Directories below this one would be cgroups, so it is bound where the churn does not reach.
    let group = place("cgroup/scenario");
    mounts::bind(&group, sandbox.dir("group"));
    for round in 0..host::rounds(3000, 200) {
        let operation = churn.step();
        if let Some(difference) = daemon.table_difference() {
            panic!("after operation {round}, {operation}, {difference}");
        }
    }
    fs::remove_dir(group).unwrap();
    daemon.assert_table_is_exact();
    assert_eq!(daemon.events_of("resync"), Vec::<Value>::new());
}

#[scenario(GuestOnly, Needs(NoMountEvents), Ci(Linux6_12))]
fn a_slave_follows_changes_of_its_masters_in_another_namespace() {
    let sandbox = Sandbox::enter();
    let top = sandbox.dir("top");
    let middle = sandbox.dir("middle");
    let slave = sandbox.dir("slave");
    let change = |path: &str, flags| mount_change(path, flags).unwrap();
    mounts::tmpfs(&top);
    change(&top, MountPropagationFlags::SHARED);
    mounts::bind(&top, &middle);
    change(&middle, MountPropagationFlags::DOWNSTREAM);
    change(&middle, MountPropagationFlags::SHARED);
    mounts::bind(&middle, &slave);
    change(&slave, MountPropagationFlags::DOWNSTREAM);
    let daemon = hooks_alone(&sandbox, &[]);

    let mut other = std::process::Command::new("unshare")
        .args(["-m", "--propagation", "unchanged", "cat"])
        .stdin(std::process::Stdio::piped())
        .spawn()
        .unwrap();
    wait_until("the other namespace", || {
        fs::read_to_string(format!("/proc/{}/comm", other.id())).unwrap() == "cat\n"
    });
    mounts::unmount(&middle);
    assert!(mounts::lines_at(&slave)[0].contains("propagate_from:"));
    daemon.assert_table_is_exact();
    drop(other.stdin.take());
    other.wait().unwrap();
    assert!(!mounts::lines_at(&slave)[0].contains("propagate_from:"));
    daemon.assert_table_is_exact();
}

/// Before Linux 6.17, a mount that outlives the copies below it takes the place of the lowest.
#[scenario(GuestOnly, Needs(NoMountEvents), Ci(Linux6_12))]
fn a_mount_that_a_propagated_unmount_shifts_is_found_at_its_new_path() {
    let sandbox = Sandbox::enter();
    let daemon = hooks_alone(&sandbox, &[]);
    let master = sandbox.dir("master");
    let slave = sandbox.dir("slave");
    mounts::tmpfs(&master);
    mount_change(&master, MountPropagationFlags::SHARED).unwrap();
    mounts::bind(&master, &slave);
    mount_change(&slave, MountPropagationFlags::DOWNSTREAM).unwrap();
    mounts::tmpfs(format!("{master}/outer"));
    mounts::tmpfs(format!("{master}/outer/inner"));
    mounts::tmpfs(format!("{slave}/outer/inner"));
    mounts::tmpfs(format!("{slave}/outer/inner/child"));

    rustix::mount::unmount(format!("{master}/outer"), UnmountFlags::DETACH).unwrap();
    assert_eq!(mounts::lines_at(&format!("{slave}/outer/child")).len(), 1);
    daemon.assert_table_is_exact();
}

#[scenario(GuestOnly, Needs(NoMountEvents), Matrix)]
fn starting_in_the_middle_of_heavy_churn_gives_an_exact_table() {
    let sandbox = Sandbox::enter();
    (0..300).for_each(|index| mounts::tmpfs(sandbox.path(&format!("standing/{index}"))));
    let stop = AtomicBool::new(false);
    let root = sandbox.dir("churn");
    let daemon = thread::scope(|scope| {
        for seed in 0..2 {
            let mut churn = Churn::new(&root, seed);
            let stop = &stop;
            scope.spawn(move || {
                while !stop.load(Ordering::Relaxed) {
                    churn.step();
                }
            });
        }
        let daemon = std::panic::catch_unwind(|| hooks_alone(&sandbox, &[]));
        stop.store(true, Ordering::Relaxed);
        daemon.unwrap()
    });
    assert_eq!(daemon.status()["table_source"], "hooks");
    daemon.assert_table_is_exact();
}

#[scenario(GuestOnly, Needs(NoMountEvents), Ci(Linux6_12))]
fn a_tiny_ring_loses_records_says_so_and_recovers() {
    let sandbox = Sandbox::enter();
    // More than the ring holds, so a snapshot must be read in pieces.
    (0..100).for_each(|index| mounts::tmpfs(sandbox.own(&index.to_string())));
    let mut daemon = Daemon::start(&sandbox, &["--table-source", "hooks", "--ring-size", "4K"]);
    let mut churn = Churn::new(sandbox.root(), 3);
    for _ in 0..3 {
        let resyncs = daemon.events_of("resync").len();
        daemon.signal(Signal::SIGSTOP);
        (0..40).for_each(|_| drop(churn.step()));
        daemon.signal(Signal::SIGCONT);
        wait_until("a resync", || daemon.events_of("resync").len() > resyncs);
        daemon.assert_table_is_exact();
    }
    let status = daemon.status();
    assert!(daemon.stop().success());
    let lost: u64 =
        daemon.events_of("lost").iter().map(|event| event["lost"]["count"].as_u64().unwrap()).sum();
    assert!(lost > 100 && status["lost"] == lost, "{lost}");
    assert_eq!(status["table_source"], "hooks");
}

#[scenario(GuestOnly, Needs(NoMountEvents), Matrix)]
fn a_hook_that_does_not_fire_fails_the_self_test() {
    let sandbox = Sandbox::enter();
    let before = mounts::mountinfo();
    for (function, step) in [("attach_recursive_mnt", "a move"), ("d_delete", "a deleted root")] {
        let daemon =
            Daemon::start(&sandbox, &["--break-hook", function, "--call-source", "tracepoint"]);
        assert_eq!(daemon.status()["table_source"], "rescan");
        assert!(
            daemon.feature("hooks")["reason"]
                .to_string()
                .contains(&format!("the self-test failed at {step}"))
        );
    }
    assert_eq!(mounts::mountinfo(), before);
}

/// Bottlerocket's SELinux policy refuses a container any mount on the host's root. Here the limit on the
/// number of mounts does that, since only the host is over it.
#[scenario(GuestOnly, Needs(NoMountEvents), Matrix)]
fn the_self_test_mounts_nothing_in_a_copy_of_the_hosts_namespace() {
    const LIMIT: &str = "/proc/sys/fs/mount-max";
    let sandbox = Sandbox::enter();
    let container = Container::unshared("private", "true");
    let room = mounts::mountinfo().iter().filter(|byte| **byte == b'\n').count() + 30;
    (0..40).for_each(|number| mounts::tmpfs(sandbox.path(&number.to_string())));
    let usual = fs::read(LIMIT).unwrap();
    fs::write(LIMIT, room.to_string()).unwrap();
    let mut command = Command::new("nsenter");
    command.args(["--mount", "--target", &container.pid.to_string()]).arg(binary());
    let host = format!("/proc/{}/ns/mnt", nix::unistd::gettid());
    command.args(["run", "--call-source", "tracepoint", "--mount-ns", &host]);
    let daemon = Daemon::start_with(&sandbox, &mut command);
    fs::write(LIMIT, usual).unwrap();

    assert_eq!(daemon.status()["table_source"], "hooks", "{}", daemon.feature("hooks"));
    mounts::tmpfs(sandbox.path("new"));
    daemon.assert_table_is_exact();
}

#[scenario(GuestOnly, Needs(NoMountEvents), Ci(Linux6_12))]
fn a_change_that_a_hook_misses_is_noticed_and_repaired() {
    let sandbox = Sandbox::enter();
    mounts::tmpfs(sandbox.path("old"));
    let broken =
        |function| hooks_alone(&sandbox, &["--without", "self-test", "--break-hook", function]);

    let mut daemon = broken("commit_tree");
    mounts::tmpfs(sandbox.path("unseen"));
    daemon.wait_for("resync", |_| true);
    daemon.assert_table_is_exact();
    drop(daemon);

    let mut daemon = broken("attach_recursive_mnt");
    rustix::mount::mount_move(sandbox.path("old"), sandbox.dir("unseen/new")).unwrap();
    daemon.wait_for("resync", |_| true);
    daemon.assert_table_is_exact();
}
