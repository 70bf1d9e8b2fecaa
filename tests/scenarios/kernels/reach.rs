//! Every kernel gives the same answers, or says in words what it lacks.

use std::{io::Write, os::unix::process::CommandExt, process};

use mountscope_tests::{
    Daemon, Sandbox, binary, churn::Churn, host, mounts, nfs::NfsServer, run, wait_until,
};
use rustix::mount::{
    MountFlags, MountPropagationFlags, UnmountFlags, mount_bind_recursive, mount_change,
    mount_move, mount_remount, unmount,
};
use serde_json::{Value, json};

/// How many random operations are made between two comparisons with the kernel.
const BURST: usize = 50;

fn every_change_names_its_caller(arguments: &[&str]) {
    let sandbox = Sandbox::enter();
    let mut daemon = Daemon::start(&sandbox, arguments);
    let before = daemon.status();
    assert_eq!(before["table_source"], host::event_source(), "{before}");
    let first = sandbox.path("first");
    let copy = sandbox.dir("copy");
    let moved = sandbox.dir("moved");
    let steps: [(&str, usize, &dyn Fn()); 7] = [
        ("mount.added", 1, &|| mounts::tmpfs(&first)),
        ("mount.added", 1, &|| mounts::tmpfs(format!("{first}/inner"))),
        ("mount.added", 2, &|| mount_bind_recursive(&first, &copy).unwrap()),
        ("mount.changed", 2, &|| mount_move(&copy, &moved).unwrap()),
        ("mount.changed", 1, &|| mount_change(&first, MountPropagationFlags::SHARED).unwrap()),
        ("mount.changed", 1, &|| {
            mount_remount(&moved, MountFlags::BIND | MountFlags::RDONLY, "").unwrap()
        }),
        ("mount.removed", 2, &|| unmount(&moved, UnmountFlags::DETACH).unwrap()),
    ];
    for (kind, count, step) in steps {
        let seen = daemon.events_of(kind).len();
        step();
        wait_until(kind, || daemon.events_of(kind).len() >= seen + count);
        for event in &daemon.events_of(kind)[seen..] {
            assert!(
                event["process"]["pid"] == process::id() && event["call_id"].is_string(),
                "{event}"
            );
        }
    }
    assert_eq!(daemon.status()["mountinfo_reads"], before["mountinfo_reads"]);
    daemon.assert_table_is_exact();
}

#[scenario(Ci(Linux5_10), Ci(Linux6_18), Matrix)]
fn every_change_names_its_caller_and_causes_no_read() {
    every_change_names_its_caller(&[]);
}

#[scenario(GuestOnly, Ci(Linux5_10), Ci(Linux6_18), Matrix)]
fn the_same_holds_with_kprobes_alone() {
    every_change_names_its_caller(&["--without", "fentry"]);
}

#[scenario(GuestOnly, Matrix)]
fn a_remount_from_another_namespace_names_its_caller_on_every_mount() {
    let sandbox = Sandbox::enter();
    let mut daemon = Daemon::start(&sandbox, &["--call-source", "tracepoint"]);
    let targets = [sandbox.path("first"), sandbox.dir("second")];
    mounts::tmpfs(&targets[0]);
    mounts::bind(&targets[0], &targets[1]);
    daemon.wait_for("mount.added", |event| event["mount"]["target"] == targets[1]);
    run(&["unshare", "-m", "mount", "-o", "remount,ro", &targets[0]]);
    for target in targets {
        let event = daemon.wait_for("mount.changed", |event| event["mount"]["target"] == target);
        assert_eq!(event["process"]["comm"], "mount", "{event}");
    }
    daemon.assert_table_is_exact();
}

#[scenario(Matrix)]
fn a_plain_user_is_told_to_be_root_and_nothing_false() {
    let sandbox = Sandbox::enter();
    let directory = sandbox.own("");
    std::os::unix::fs::chown(&directory, Some(1000), None).unwrap();
    let copy = directory.join("mountscope");
    std::fs::copy(binary(), &copy).unwrap();
    let mut command = process::Command::new(copy);
    command.args(["run", "--allow-under", &sandbox.path("")]).uid(1000).gid(1000);
    let daemon = Daemon::start_with(&sandbox, &mut command);
    let calls = daemon.feature("calls");
    assert!(
        calls["reason"] == "only root may load probes" && calls["remedy"] == "run as root",
        "{calls}"
    );
    assert_eq!(daemon.feature("executor")["on"], false);
    assert!(!daemon.status().to_string().contains("host_mounts"));
}

/// `cargo xtask matrix` makes this run long, and puts the figures that it prints into its table.
#[scenario(Ci(Linux5_10), Ci(Linux6_18), MatrixLongRun)]
fn a_long_run_of_random_operations_needs_no_resync() {
    let sandbox = Sandbox::enter();
    // One recursive bind in a tangle can make more mounts than the usual ring holds.
    let mut daemon = Daemon::start(&sandbox, &["--calls", "notable", "--ring-size", "64M"]);
    let status = daemon.status();
    assert_eq!(status["table_source"], host::event_source(), "{status}");
    let mut churn = Churn::new(sandbox.root(), host::seed());
    (churn.hurries, churn.renames) = (true, host::event_source() == "hooks");
    let bursts = host::rounds(5000, 500) / BURST;
    let mut changes = 0;
    for burst in 0..bursts {
        churn.tangles = burst % 8 >= 6;
        (0..BURST).for_each(|_| drop(churn.step()));
        if let Some(difference) = daemon.table_difference() {
            panic!("after {} operations, {difference}", (burst + 1) * BURST);
        }
        for line in daemon.take_lines().lines() {
            assert!(!line.contains(r#""type":"resync""#), "{line}");
            if line.contains(r#""type":"mount.added""#)
                || line.contains(r#""type":"mount.removed""#)
            {
                assert!(
                    line.contains(&format!(r#""process":{{"pid":{},"#, process::id())),
                    "{line}"
                );
                changes += 1;
            }
        }
    }
    assert!(changes > bursts);
    let figures = json!({
        "table": status["table_source"],
        "calls": status["call_source"],
        "operations": bursts * BURST,
        "changes": changes,
    });
    // The test runner would hide what eprintln prints.
    writeln!(std::io::stderr(), "figures: {figures}").unwrap();
}

#[scenario(GuestOnly, Ci(Linux5_10), Matrix)]
fn fentry_is_used_or_status_says_why_not() {
    let sandbox = Sandbox::enter();
    let daemon = Daemon::start(&sandbox, &[]);
    assert_eq!(daemon.status()["call_source"], host::function_sources()[0]);
    let fentry = daemon.feature("fentry");
    assert_eq!(fentry["on"], host::function_sources().contains(&"fentry"));
    if fentry["on"] == false {
        let status = sandbox.stdout(&["status"]);
        assert!(status.contains("does not support fentry") && status.contains("6.4"), "{status}");
        assert!(!status.contains("Unknown error"), "{status}");
    }
}

#[scenario(GuestOnly, Ci(Linux5_10), Matrix)]
fn nfs_is_traced_even_without_btf_for_modules() {
    let sandbox = Sandbox::enter();
    NfsServer::start().mount(sandbox.dir("nfs"), "vers=4.2");
    let daemon = Daemon::start(&sandbox, &["--call-source", "tracepoint"]);
    std::fs::write(sandbox.path("nfs/traced"), "text").unwrap();
    let counters = daemon.get("/v1/counters");
    let is_write = |rpcs: &Value| rpcs["procedure"] == "WRITE" && rpcs["port"] == 2049;
    assert!(counters["nfs"].as_array().unwrap().iter().any(is_write), "{counters}");
}

#[scenario(Ci(Linux5_10), Matrix)]
fn the_executor_works_or_says_that_the_kernel_is_too_old() {
    let sandbox = Sandbox::enter();
    let arguments = ["--allow-under", &sandbox.path(""), "--call-source", "tracepoint"];
    let daemon = Daemon::start(&sandbox, &arguments);
    let target = sandbox.dir("target");
    let output = sandbox.run(&["mount", "-t", "tmpfs", "scratch", &target]);
    let is_possible = host::kernel_is_at_least(5, 12);
    assert_eq!(output.status.success(), is_possible, "{output:?}");
    assert_eq!(mounts::lines_at(&target).len(), usize::from(is_possible));
    assert_eq!(daemon.feature("executor")["on"], is_possible);
    if !is_possible {
        assert!(String::from_utf8_lossy(&output.stderr).contains("needs Linux 5.12"), "{output:?}");
        let reply = daemon.post("/v1/unmount", &json!({"target": target})).expect(403);
        assert!(reply.to_string().contains("needs Linux 5.12"), "{reply}");
    }
}
