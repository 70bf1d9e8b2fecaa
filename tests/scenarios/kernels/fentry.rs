//! The fentry call probes, beside the tracepoint ones.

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

#[test]
#[ignore = "needs a guest: cargo xtask vm"]
fn both_ways_of_tracing_report_the_same_calls() {
    let sandbox = Sandbox::enter();
    let sources = ["fentry", "tracepoint"];
    let mut daemons = sources.map(|source| {
        let socket = sandbox.own(source);
        let mut daemon = Daemon::start(
            &sandbox,
            &["--call-source", source, "--socket", socket.to_str().unwrap()],
        );
        assert_eq!(daemon.wait_for("ready", |_| true)["ready"]["call_source"], source);
        daemon
    });
    let mut churn = Churn::new(sandbox.root(), 5);
    let mut apis = sources.map(|source| Api::connect(&sandbox.own(source)));
    for _ in 0..100 {
        churn.step();
        // What a daemon can say of a call's mount depends on how far it lags.
        apis.iter_mut().for_each(|api| drop(api.get("/v1/check?path=/").expect(200)));
    }
    let [fentry, tracepoint] = daemons.each_mut().map(|daemon| {
        assert!(daemon.stop().success());
        daemon.events_of("call")
    });
    assert!(
        fentry.len() > 100 && fentry.iter().all(|event| event["call"]["duration_bound"] == "exact")
    );
    assert!(tracepoint.iter().any(|event| event["call"]["duration_bound"] == "upper"));
    assert_eq!(fentry.len(), tracepoint.len());
    fentry.iter().zip(&tracepoint).for_each(|(fentry, tracepoint)| {
        assert_eq!(without_times(fentry), without_times(tracepoint))
    });
}

#[test]
#[ignore = "needs a guest: cargo xtask vm"]
fn with_fentry_other_syscalls_run_no_probe() {
    const SYSCALLS: usize = 20_000;
    assert!(host::is_guest(), "the kernel's statistics are on or off for the whole machine");
    fs::write("/proc/sys/kernel/bpf_stats_enabled", "1").unwrap();
    let sandbox = Sandbox::enter();
    let [fentry, tracepoint] = ["fentry", "tracepoint"].map(|source| {
        let daemon = Daemon::start(&sandbox, &["--call-source", source]);
        let runs = || {
            let descriptors = processes::descriptors(daemon.pid()).concat();
            let counts = descriptors.lines().filter_map(|line| line.strip_prefix("run_cnt:"));
            counts.map(|count| count.trim().parse::<usize>().unwrap()).sum::<usize>()
        };
        let before = runs();
        (0..SYSCALLS).for_each(|_| _ = rustix::process::getppid());
        runs() - before
    });
    fs::write("/proc/sys/kernel/bpf_stats_enabled", "0").unwrap();
    // The rest of the machine may run a few.
    assert!(fentry < SYSCALLS / 20 && tracepoint >= 2 * SYSCALLS, "{fentry}, {tracepoint}");
}

#[test]
#[ignore = "needs a guest: cargo xtask vm"]
fn phases_say_where_the_time_went() {
    let sandbox = Sandbox::enter();
    let mut daemon = Daemon::start(&sandbox, &["--call-source", "fentry"]);
    let (disk, target) = (Disk::ext4(64), sandbox.path("disk"));
    disk.mount(&target);
    fs::write(format!("{target}/dirty"), vec![1; 16 << 20]).unwrap();
    mounts::unmount(&target);

    let mut call = |syscall: &str| {
        daemon.wait_for("call", |event| {
            event["call"]["syscall"] == syscall && event["call"]["target"] == *target
        })["call"]
            .clone()
    };
    let (mount, unmount) = (call("mount"), call("umount2"));
    let nanoseconds = |value: &Value| value.as_u64().unwrap();
    assert!(nanoseconds(&mount["phases"]["fs_setup"]) <= nanoseconds(&mount["duration_ns"]));
    let (teardown, rcu_wait) =
        (nanoseconds(&unmount["phases"]["teardown"]), nanoseconds(&unmount["phases"]["rcu_wait"]));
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
