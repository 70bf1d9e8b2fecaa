//! `blocked`: the command, the finding, and the threads that other findings and `why` name.

use std::{fs, io::Write, process::Command, time::Duration};

use mountscope_tests::{
    Daemon, Sandbox,
    container::{Cgroup, Container, alone},
    faults::{self, Frozen},
    fuse::{Fuse, LOG},
    mounts, processes, run, wait_until,
};
use serde_json::{Value, json};

use super::{answer, await_blocked, await_finding, holds_for, of_pod, shell, volume};
use crate::diagnosis::{
    findings::{all_alerts, assert_all_agree, await_findings, own},
    support::{
        POD, Running, STUCK_AFTER, assert_says, cleared, doctor, list, name_the_pod, nanoseconds,
        raised, why_alone,
    },
};

/// Starts a daemon that watches every namespace, and raises `blocked` soon.
#[track_caller]
fn start(sandbox: &Sandbox) -> Daemon {
    Daemon::start(
        sandbox,
        &["--scope=host", "--blocked-after=4s", "--pod-logs", &name_the_pod(sandbox)],
    )
}

/// Starts a script in a container and in a pod's cgroup.
fn in_pod(container: &Container, cgroup: &Cgroup, script: &str) -> Running {
    let mut process =
        shell(&format!("read -r go; exec nsenter -t {} -m -r sh -c '{script}'", container.pid));
    cgroup.add(process.pid());
    process.0.stdin.as_mut().unwrap().write_all(b"\n").unwrap();
    process
}

#[test]
fn those_that_wait_for_a_frozen_disk_or_a_stopped_rclone_are_named_with_their_pod_and_mount() {
    alone(|| {
        let sandbox = Sandbox::enter();
        name_the_pod(&sandbox);
        let [data, bucket] = ["data", "bucket"].map(|name| of_pod(&sandbox, name));
        let _disk = faults::mounted("ext4", &data, "defaults");
        // These are dropped after rclone has been killed and the disk thawed, since they wait for both.
        let (container, cgroup);
        let mut waiters = Vec::new();
        let rclone = Running::start(Command::new("rclone").args([
            "mount",
            "--allow-other",
            &sandbox.dir("source"),
            &bucket,
        ]));
        wait_until("rclone's mount", || {
            !mounts::lines_at(&bucket).is_empty() && fs::metadata(&bucket).is_ok()
        });
        container = Container::runc(&sandbox, &[(&data, "/data"), (&bucket, "/bucket")]);
        cgroup = Cgroup::of_pod_in_events(POD);
        let _frozen = Frozen::new(&data);
        processes::stop(rclone.pid());
        for number in 0..8 {
            waiters.push(in_pod(&container, &cgroup, &format!("exec touch /data/{number}")));
            waiters.push(in_pod(&container, &cgroup, &format!("exec cat /bucket/{number}")));
        }

        let check = || {
            let tasks = await_blocked(&sandbox, &[], 16);
            assert_eq!(tasks.len(), 16);
            for task in &tasks {
                let is_reader = task["process"]["comm"] == "cat";
                let (target, directory, fstype) = if is_reader {
                    (&bucket, "/bucket/", "fuse.rclone")
                } else {
                    (&data, "/data/", "ext4")
                };
                assert_eq!(
                    [
                        &task["target"],
                        &task["fstype"],
                        &task["syscall"],
                        &task["pod"]["name"],
                        &task["certain"]
                    ],
                    [
                        &json!(target),
                        &json!(fstype),
                        &json!("openat"),
                        &json!("db-0"),
                        &json!(true)
                    ]
                );
                assert!(task["path"].as_str().unwrap().starts_with(directory), "{task}");
                assert!(is_reader || task["killable"] == false, "{task}");
                assert!(
                    waiters.iter().any(|waiter| task["process"]["pid"] == waiter.pid()),
                    "{task}"
                );
                assert!((1..600).contains(&nanoseconds(&task["age_ns"]).as_secs()), "{task}");
            }
            assert_eq!(await_blocked(&sandbox, &[&data], 8).len(), 8);
            assert_eq!(await_blocked(&sandbox, &["--pod", "db-0"], 16).len(), 16);
            assert_eq!(answer(&sandbox, &["blocked", "--longer", "1h"])["tasks"], json!([]));
            assert_eq!(list(&why_alone(&sandbox, &[&data])["blocked"]).len(), 8);
            let row = volume(&sandbox, &data);
            assert_eq!([&row["health"], &row["waiting"]], [&json!("stalled"), &json!(8.0)]);
        };
        check();
        let daemon = start(&sandbox);
        check();
        let expected =
            json!([["stalled", [data], ["/data"]], ["unresponsive", [bucket], ["/bucket"]]]);
        for finding in assert_all_agree(&sandbox, &daemon, &expected) {
            assert_eq!(list(&finding["blocked"]).len(), 8, "{finding}");
        }
        let text = sandbox.stdout(&["blocked"]);
        assert!(
            text.contains("shop/db-0") && text.contains("unkillable") && text.contains("/data/7"),
            "{text}"
        );
    });
}

#[scenario(Needs(Symptoms), Matrix)]
fn a_server_that_answers_statfs_and_nothing_else_is_blocked_until_it_does() {
    alone(|| {
        let sandbox = Sandbox::enter();
        let target = of_pod(&sandbox, "bucket");
        let waiter;
        let server = Fuse::mount(&target);
        let mut daemon = start(&sandbox);
        server.answer_only_statfs();
        waiter = Running::start(Command::new("cat").arg(format!("{target}/file")));
        let finding =
            assert_all_agree(&sandbox, &daemon, &json!([["blocked", [target], []]])).remove(0);
        let task = &finding["blocked"][0];
        assert_eq!(
            [&task["process"]["pid"], &task["killable"]],
            [&json!(waiter.pid()), &json!(false)]
        );
        assert_eq!(finding["pods"][0]["name"], "db-0");
        assert_eq!(why_alone(&sandbox, &[&target])["health"], "blocked");
        let alert = raised(&mut daemon, "blocked", |_| true);
        assert!(nanoseconds(&alert["alert"]["age_ns"]) >= Duration::from_secs(4), "{alert}");

        run(&["sh", "-c", finding["remedies"][1]["command"].as_str().unwrap()]);
        wait_until("the remedy to free the process", || !processes::is_alive(waiter.pid()));
        cleared(&mut daemon, &alert);
        assert!(all_alerts(&mut daemon).iter().all(|alert| alert["kind"] != "fuse_unresponsive"));
    });
}

#[test]
fn a_killed_pod_that_cannot_close_a_file_on_a_detached_mount_is_explained() {
    alone(|| {
        let sandbox = Sandbox::enter();
        let target = of_pod(&sandbox, "bucket");
        let mut process;
        let server = Fuse::mount(&target);
        let cgroup = Cgroup::of_pod_in_events(POD);
        let daemon = start(&sandbox);
        process = shell(&format!("exec 3>>{target}/{LOG}; exec sleep 600"));
        cgroup.add(process.pid());
        wait_until("the file to be open", || {
            processes::name(process.pid()).is_some_and(|name| name == "sleep")
        });
        run(&["umount", "--lazy", &target]);
        server.withhold_answers();
        process.0.kill().unwrap();

        let check = |finding: &Value| {
            assert_says(finding, "so the pod shop/db-0 stays Terminating");
            let task = &finding["blocked"][0];
            assert_eq!(
                [&task["during"], &task["target"], &task["dying"]],
                [&json!("exit"), &Value::Null, &json!(true)]
            );
            assert_eq!(
                (&finding["pods"][0]["name"], &task["process"]["pid"]),
                (&json!("db-0"), &json!(process.pid()))
            );
        };
        let finding = assert_all_agree(&sandbox, &daemon, &json!([["blocked", [], []]])).remove(0);
        check(&finding);
        check(
            &own(list(&doctor(&sandbox, &["--socket", "/nowhere", "--pod", "db-0"]).1["findings"]))
                [0],
        );
        run(&["sh", "-c", finding["remedies"][1]["command"].as_str().unwrap()]);
        assert!(!process.succeeds());
        await_findings(&daemon, &json!([]));
    });
}

#[test]
fn a_hung_layer_that_is_mounted_nowhere_shows_in_the_users_of_its_overlay() {
    alone(|| {
        let sandbox = Sandbox::enter();
        let [lower, root] = ["lower", "root"].map(|name| sandbox.dir(name));
        let _waiter;
        let server = Fuse::mount(&lower);
        mounts::overlay(&lower, &sandbox.dir("upper"), &root);
        run(&["umount", "--lazy", &lower]);
        let daemon = start(&sandbox);
        server.stop_reading();
        _waiter = Running::start(Command::new("cat").arg(format!("{root}/file")));
        let finding = await_finding(&daemon, "blocked", &root);
        assert!(finding["remedy"].as_str().unwrap().contains("/abort"), "{finding}");
    });
}

#[test]
fn a_wait_for_a_lock_a_pipe_or_a_stopped_process_is_silent() {
    alone(|| {
        let sandbox = Sandbox::enter();
        let target = sandbox.path("disk");
        let _disk = faults::mounted("ext4", &target, "defaults");
        let daemon = start(&sandbox);
        run(&["mkfifo", &format!("{target}/fifo")]);
        let scripts = [
            "exec flock lock sleep 600",
            "exec flock lock sleep 600",
            "exec cat fifo",
            "exec cat",
            "kill -STOP $$",
            "exec cat /dev/ptmx",
        ];
        let _idle = scripts.map(|script| shell(&format!("cd {target}; {script}")));
        holds_for(STUCK_AFTER * 2, || {
            assert_eq!(daemon.get(&format!("/v1/blocked?path={target}"))["tasks"], json!([]));
            assert_eq!(own(list(&daemon.get("/v1/findings")["findings"])), [] as [Value; 0]);
        });
    });
}

#[test]
fn without_its_probes_nothing_is_called_well() {
    alone(|| {
        let sandbox = Sandbox::enter();
        let daemon = Daemon::start(&sandbox, &["--scope=host", "--without=blocked,errors,latency"]);
        for (feature, unseen) in [
            ("blocked", "blocked processes"),
            ("errors", "failing file calls"),
            ("latency", "slow volumes"),
        ] {
            assert_eq!(daemon.feature(feature)["on"], false);
            let report = doctor(&sandbox, &[]).1;
            assert!(
                report["complete"] == false && report["unchecked"].to_string().contains(unseen),
                "{report}"
            );
        }
        assert_eq!(daemon.get("/v1/blocked")["complete"], false);
        let row = volume(&sandbox, "/");
        assert_eq!([&row["waiting"], &row["errors"], &row["ops_per_second"]], [&Value::Null; 3]);
    });
}

#[test]
fn a_socket_that_is_bound_on_a_frozen_disk_is_listed_and_a_mistyped_path_is_pointed_out() {
    let sandbox = Sandbox::enter();
    let target = sandbox.path("disk");
    let _disk = faults::mounted("ext4", &target, "defaults");
    std::thread::scope(|scope| {
        let _frozen = Frozen::new(&target);
        scope.spawn(|| std::os::unix::net::UnixListener::bind(format!("{target}/socket")).unwrap());
        assert_eq!(await_blocked(&sandbox, &[&target], 1)[0]["syscall"], "bind");
        assert_eq!(answer(&sandbox, &["blocked", &target])["around"], Value::Null);
    });
    for command in ["blocked", "volumes"] {
        let text = sandbox.stdout(&[command, &sandbox.path("dsik")]);
        assert!(text.starts_with("That path is not a mount point"), "{text}");
    }
}
