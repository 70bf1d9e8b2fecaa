//! The probes on the functions of calls, through fentry or kprobes, beside those on tracepoints.

use std::{fs, thread};

use mountscope_tests::{Api, Daemon, Sandbox, churn::Churn, disk::Disk, host, mounts, processes};
use serde_json::Value;

/// A call without what differs by design: its times, and its id, which holds one.
fn without_times(event: &Value) -> Value {
    let mut call = event["call"].clone();
    call.as_object_mut().unwrap().retain(|key, _| {
        !["id", "duration_ns", "duration_bound", "phases"].contains(&key.as_str())
    });
    serde_json::json!([call, event["process"]])
}

#[scenario(GuestOnly, Ci(Linux6_12))]
fn all_ways_of_tracing_report_the_same_calls() {
    let sandbox = Sandbox::enter();
    let sources = [host::function_sources(), &["tracepoint"]].concat();
    let start = |source: &&str| {
        let socket = sandbox.own(source);
        let mut daemon = Daemon::start(
            &sandbox,
            &["--call-source", source, "--socket", socket.to_str().unwrap()],
        );
        assert_eq!(daemon.wait_for("ready", |_| true)["ready"]["call_source"], *source);
        (daemon, Api::connect(&socket))
    };
    let mut daemons: Vec<_> = sources.iter().map(start).collect();
    let mut churn = Churn::new(sandbox.root(), 5);
    for _ in 0..100 {
        churn.step();
        // What a daemon can say of a call's mount depends on how far it lags.
        daemons.iter_mut().for_each(|(_, api)| drop(api.get("/v1/check?path=/").expect(200)));
    }
    let mut calls = daemons.iter_mut().rev().map(|(daemon, _)| {
        assert!(daemon.stop().success());
        let mut calls = daemon.events_of("call");
        // The daemons that started later made calls of their own.
        calls.retain(|event| event["process"]["pid"] == std::process::id());
        // A syscall that the kernel lacks has no function to probe.
        calls.retain(|event| event["call"]["error"] != "ENOSYS");
        calls
    });
    let tracepoint = calls.next().unwrap();
    assert!(tracepoint.iter().any(|event| event["call"]["duration_bound"] == "upper"));
    for exact in calls {
        assert!(exact.iter().all(|event| event["call"]["duration_bound"] == "exact"));
        assert!(exact.len() > 100 && exact.len() == tracepoint.len());
        for (exact, tracepoint) in exact.iter().zip(&tracepoint) {
            assert_eq!(without_times(exact), without_times(tracepoint));
        }
    }
}

#[scenario(GuestOnly, Matrix)]
fn other_syscalls_run_no_probe_with_fentry_and_four_with_tracepoints() {
    const SYSCALLS: usize = 200_000;
    assert!(host::is_guest(), "the kernel's statistics are on or off for the whole machine");
    fs::write("/proc/sys/kernel/bpf_stats_enabled", "1").unwrap();
    let sandbox = Sandbox::enter();
    let runs_under = |source: &str, flags: &[&str]| {
        let daemon = Daemon::start(&sandbox, &[&["--call-source", source], flags].concat());
        let runs = || processes::probe_count(daemon.pid(), "run_cnt");
        let before = runs();
        (0..SYSCALLS).for_each(|_| _ = rustix::process::getppid());
        runs() - before
    };
    let best = host::function_sources()[0];
    let counts = [
        runs_under(best, &[]),
        runs_under(best, &["--without", "errors", "--without", "steps"]),
        runs_under("tracepoint", &[]),
    ];
    fs::write("/proc/sys/kernel/bpf_stats_enabled", "0").unwrap();
    // Without fentry, errors are counted on the tracepoints, which cost a read less than a kprobe would.
    let expected = [if best == "kprobe" { 2 } else { 0 }, 0, 4];
    assert_eq!(counts.map(|runs| runs / SYSCALLS), expected, "{counts:?}");
    // Reading the counts runs a few thousand probes, since those on files see each read.
    assert!(counts[..2].iter().all(|runs| runs % SYSCALLS < SYSCALLS / 20), "{counts:?}");
}

#[scenario(GuestOnly, Matrix)]
fn phases_say_where_the_time_went() {
    let sandbox = Sandbox::enter();
    let mut daemon = Daemon::start(&sandbox, &[]);
    let disk = Disk::ext4(64);
    let target = sandbox.path("disk");
    disk.mount(&target);
    fs::write(format!("{target}/dirty"), vec![1; 16 << 20]).unwrap();
    mounts::unmount(&target);

    let mut call = |syscall: &str| {
        daemon.wait_for("call", |event| {
            event["call"]["syscall"] == syscall && event["call"]["target"] == *target
        })["call"]
            .clone()
    };
    let mount = call("mount");
    let unmount = call("umount2");
    let nanoseconds = |value: &Value| value.as_u64().unwrap();
    assert!(nanoseconds(&mount["phases"]["fs_setup"]) <= nanoseconds(&mount["duration_ns"]));
    let teardown = nanoseconds(&unmount["phases"]["teardown"]);
    let rcu_wait = nanoseconds(&unmount["phases"]["rcu_wait"]);
    assert!(
        teardown > rcu_wait && teardown + rcu_wait <= nanoseconds(&unmount["duration_ns"]),
        "{unmount}"
    );

    // An unmount waits for RCU outside the namespace lock, but a big bind holds it throughout.
    (0..200).for_each(|index| mounts::tmpfs(sandbox.path(&format!("tree/{index}"))));
    let contend = |name: &str| {
        rustix::mount::mount_bind_recursive(sandbox.path("tree"), sandbox.dir(name)).unwrap();
        rustix::mount::unmount(sandbox.path(name), rustix::mount::UnmountFlags::DETACH).unwrap();
    };
    mountscope_tests::wait_until("a call to wait for a lock", || {
        thread::scope(|scope| ["a", "b", "c"].map(|name| drop(scope.spawn(move || contend(name)))));
        daemon.events().iter().any(|event| event["call"]["phases"]["lock_wait"].as_u64() > Some(0))
    });
}
