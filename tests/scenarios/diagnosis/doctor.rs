//! `doctor`. Each scenario is alone in a pid namespace, so that it sees no other scenario's faults.

use std::{fs, process::Command};

use mountscope_tests::{
    Daemon, Sandbox,
    container::{Cgroup, Container, alone, impersonate},
    faults::{self, Frozen},
    fuse::Fuse,
    mounts, processes, run, wait_until,
};
use serde_json::{Value, json};

use super::support::{POD, Running, doctor, list, name_the_pod, raised};

/// Each finding as its kind, its targets, and the target in each container.
fn summary(report: &Value) -> Value {
    let finding = |it: &Value| {
        let inside: Vec<&Value> =
            list(&it["containers"]).iter().map(|mount| &mount["target"]).collect();
        json!([it["kind"], it["targets"], inside])
    };
    list(&report["findings"]).iter().map(finding).collect()
}

/// Examines the node without a daemon and then with a new one. Both must find what is `expected`.
#[track_caller]
fn assert_finds(sandbox: &Sandbox, expected: Value) -> Value {
    let (code, alone) = doctor(sandbox, &[]);
    assert_eq!(summary(&alone), expected, "{alone}");
    assert_eq!(code, if expected == json!([]) { 0 } else { 32 }, "{alone}");
    let daemon = Daemon::start(sandbox, &["--pod-logs", sandbox.own("pods").to_str().unwrap()]);
    assert_eq!(summary(&daemon.get("/v1/doctor?timeout=60s")), expected);
    alone
}

#[test]
fn a_healthy_node_gets_two_lines_whatever_its_containers_have_mounted() {
    alone(|| {
        let sandbox = Sandbox::enter();
        let [disk, fuse, cache, sealed, merged] =
            ["disk", "fuse", "cache", "sealed", "merged"].map(|it| sandbox.dir(it));
        let (_disk, _server) = (faults::mounted("ext4", &disk, "rw"), Fuse::mount(&fuse));
        [&cache, &cache, &sandbox.path("fuse/dir")].into_iter().for_each(mounts::tmpfs);
        mounts::tmpfs_with(&sealed, "size=4k");
        faults::fill(&sealed);
        run(&["mount", "-o", "remount,ro", &sealed]);
        let [upper, work] = ["disk/upper", "disk/work"].map(|name| sandbox.dir(name));
        run(&[
            "mount",
            "-t",
            "overlay",
            "-o",
            &format!("lowerdir={cache},upperdir={upper},workdir={work}"),
            "x",
            &merged,
        ]);
        let _containers = [
            Container::runc(
                &sandbox,
                &[(&disk, "/disk"), (&upper, "/part"), (&fuse, "/fuse"), (&merged, "/merged")],
            ),
            Container::unshared(
                "private",
                &format!(
                    "umount {cache} {cache} 2>/dev/null || umount {cache}; mount -t tmpfs own {cache}"
                ),
            ),
        ];
        (0..300).for_each(|number| mounts::tmpfs(sandbox.path(&format!("many/{number}"))));
        let report = assert_finds(&sandbox, json!([]));
        assert_eq!(
            (&report["complete"], &report["checked"]["namespaces"]),
            (&json!(true), &json!(4)),
            "{report}"
        );
        let text = sandbox.stdout(&["doctor"]);
        assert!(
            text.starts_with("Nothing is wrong. Looked at") && text.lines().count() <= 2,
            "{text}"
        );
    });
}

#[test]
fn each_sick_filesystem_is_one_finding_and_the_worst_comes_first() {
    alone(|| {
        let sandbox = Sandbox::enter();
        name_the_pod(&sandbox);
        let [full, dead, hung, frozen, broken, bind, merged] =
            ["full", "dead", "hung", "frozen", "broken", "bind", "merged"]
                .map(|name| sandbox.dir(name));
        let failed = sandbox.dir(&format!("pods/{POD}/volumes/kubernetes.io~csi/pvc-1/mount"));
        let disks = [
            ("xfs", &failed, "rw"),
            ("ext4", &broken, "errors=remount-ro"),
            ("ext4", &frozen, "rw"),
        ]
        .map(|(fstype, target, options)| faults::mounted(fstype, target, options));
        mounts::bind(&broken, &bind);
        mounts::tmpfs_with(&full, "size=64k");
        let [upper, work] = ["full/upper", "full/work"].map(|name| sandbox.dir(name));
        let layers = format!("lowerdir={},upperdir={upper},workdir={work}", sandbox.dir("lower"));
        run(&["mount", "-t", "overlay", "-o", &layers, "x", &merged]);
        let [mut dead_server, hung_server] = [&dead, &hung].map(Fuse::mount);
        mounts::tmpfs_with(sandbox.path("hung/dir"), "size=4k");
        let container = Container::runc(&sandbox, &[(&failed, "/data"), (&dead, "/bucket")]);

        faults::fill(&full);
        dead_server.die();
        hung_server.withhold_answers();
        let _frozen = Frozen::new(&frozen);
        faults::ext4_error(&disks[1]);
        faults::shut_down(&failed);
        let report = assert_finds(
            &sandbox,
            json!([
                ["failed", [failed], ["/data"]],
                ["read_only", [broken, bind], []],
                ["stalled", [frozen], []],
                ["unresponsive", [hung], []],
                ["disconnected", [dead], ["/bucket"]],
                ["full", [full, merged], []],
            ]),
        );
        let worst = &report["findings"][0];
        assert_eq!(
            (&worst["pods"][0]["name"], &worst["containers"][0]["pid"]),
            (&json!("db-0"), &json!(container.pid))
        );
        assert_eq!(
            report["unchecked"][0]["targets"],
            json!([sandbox.path("hung/dir")]),
            "{report}"
        );
        assert_eq!(hung_server.withheld(), 1);
        let text = String::from_utf8(sandbox.run(&["doctor"]).stdout).unwrap();
        assert!(
            text.starts_with("failed: ") && text.contains(&format!("fsfreeze --unfreeze {frozen}")),
            "{text}"
        );
        hung_server.resume();
    });
}

#[test]
fn a_container_that_keeps_a_dead_or_hung_mount_is_found_after_the_host_is_repaired() {
    alone(|| {
        let sandbox = Sandbox::enter();
        let [dead, hung] = ["dead", "hung"].map(|name| sandbox.path(name));
        let [mut dead_server, hung_server] = [&dead, &hung].map(Fuse::mount);
        let _container = Container::runc(&sandbox, &[(&dead, "/dead"), (&hung, "/hung")]);
        dead_server.die();
        hung_server.stop_reading();
        [&dead, &hung].into_iter().for_each(mounts::unmount);
        let _servers = [&dead, &hung].map(Fuse::mount);
        let report = assert_finds(
            &sandbox,
            json!([["unresponsive", [], ["/hung"]], ["disconnected", [], ["/dead"]]]),
        );
        assert!(report["findings"][1]["remedy"].to_string().contains("restart these containers"));
        hung_server.resume();
    });
}

#[test]
fn a_replaced_mount_is_found_from_each_kind_of_evidence() {
    alone(|| {
        let sandbox = Sandbox::enter();
        let [configured, late, copied, share, remembered, inside] =
            ["configured", "late", "copied", "share", "remembered", "inside"]
                .map(|name| sandbox.dir(name));
        let replace = |target: &str| {
            mounts::unmount(target);
            mounts::tmpfs(target);
        };
        let finds = |source: &str, target: &str| json!([["replaced", [source], [target]]]);
        let moved = |source: &str| {
            Container::unshared("private", &format!("mount --move {source} {inside}"))
        };

        mounts::tmpfs(&configured);
        let container = Container::runc(&sandbox, &[(&sandbox.dir("configured/part"), "/data")]);
        replace(&configured);
        assert_finds(&sandbox, finds(&configured, "/data"));
        drop(container);

        let container = Container::unshared("private", &format!("mount --bind {late} {inside}"));
        mounts::tmpfs(&late);
        assert_finds(&sandbox, finds(&late, &inside));
        drop(container);

        mounts::tmpfs(&copied);
        let container = Container::unshared("private", "");
        replace(&copied);
        assert_finds(&sandbox, finds(&copied, &copied));
        drop(container);

        let _old_server = Fuse::mount_named("bucket", &share);
        let container = moved(&share);
        mounts::unmount(&share);
        let _new_server = Fuse::mount_named("bucket", &share);
        assert_finds(&sandbox, finds(&share, &inside));
        drop(container);

        let daemon = Daemon::start(&sandbox, &[]);
        let own = sandbox.dir("own");
        let _with_its_own = Container::unshared("private", &format!("mount -t tmpfs own {own}"));
        mounts::tmpfs(&own);
        mounts::tmpfs(&remembered);
        let _container = moved(&remembered);
        replace(&remembered);
        assert_eq!(summary(&daemon.get("/v1/doctor")), finds(&remembered, &inside));
    });
}

#[test]
fn deleted_sources_piles_and_calls_that_are_older_than_the_daemon_are_found() {
    alone(|| {
        let sandbox = Sandbox::enter();
        let [config, bound, pile, hung] =
            ["config", "bound", "pile", "hung"].map(|name| sandbox.path(name));
        [&config, &bound].into_iter().for_each(|file| fs::write(file, "").unwrap());
        mounts::bind(&config, &bound);
        let _container = Container::runc(&sandbox, &[(&config, "/config")]);
        fs::remove_file(&config).unwrap();
        let source = sandbox.dir("source");
        (0..40).for_each(|_| mounts::bind(&source, sandbox.dir("pile")));
        let server = Fuse::mount(&hung);
        server.stop_reading();
        let stuck = format!("{hung}/dir");
        let _caller =
            Running::start(Command::new("busybox").args(["mount", "-t", "tmpfs", "x", &stuck]));
        wait_until("the call", || server.has_unread());
        let expected = json!([
            ["unresponsive", [hung], []],
            ["call_stuck", [stuck], []],
            ["source_deleted", [bound], ["/config"]],
            ["pileup", [pile], []],
        ]);
        assert_finds(&sandbox, expected);
    });
}

#[test]
fn unbacked_and_orphaned_are_judged_only_under_a_running_kubelet() {
    alone(|| {
        let sandbox = Sandbox::enter();
        let (gone, starting) = (POD.replace('0', "a"), POD.replace('0', "b"));
        let volume = |uid: &str, name: &str| {
            sandbox.dir(&format!("kubelet/pods/{uid}/volumes/kubernetes.io~csi/{name}/mount"))
        };
        let (unbacked, orphaned) = (volume(POD, "lost"), volume(&gone, "left"));
        [&volume(POD, "fine"), &orphaned, &volume(&starting, "new")]
            .into_iter()
            .for_each(mounts::tmpfs);
        sandbox.dir(&format!("kubelet/pods/{gone}/containers/app"));
        let (pod, cgroup) = (Running::start(Command::new("sleep").arg("600")), Cgroup::of_pod(POD));
        cgroup.add(pod.pid());
        assert_finds(&sandbox, json!([]));
        let _kubelet =
            Running(impersonate(&sandbox, "kubelet", &["--root-dir", &sandbox.path("kubelet")]));
        assert_finds(&sandbox, json!([["unbacked", [unbacked], []], ["orphaned", [orphaned], []]]));
    });
}

#[test]
fn many_runs_without_a_daemon_leave_one_stuck_process_for_a_hung_mount() {
    alone(|| {
        let sandbox = Sandbox::enter();
        let target = sandbox.path("hung");
        let server = Fuse::mount(&target);
        server.withhold_answers();
        let examine = || {
            assert_eq!(summary(&doctor(&sandbox, &[]).1), json!([["unresponsive", [target], []]]))
        };
        std::thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(examine))));
        (0..mountscope_tests::host::rounds(5, 2).min(1000)).for_each(|_| examine());
        assert_eq!(server.withheld(), 1);
        let is_worker = |pid: &u32| {
            processes::is_alive(*pid)
                && processes::name(*pid).is_some_and(|it| it == "mountscope-work")
        };
        wait_until("the other workers to go", || {
            processes::children(1).iter().filter(|pid| is_worker(pid)).count() == 1
        });
    });
}

#[test]
fn what_cannot_be_checked_is_named_and_gives_33() {
    alone(|| {
        let sandbox = Sandbox::enter();
        let target = sandbox.path("private");
        let _server = Fuse::mount_forbidden(&target);
        let (code, report) = doctor(&sandbox, &[]);
        assert_eq!((code, &report["complete"]), (33, &json!(false)));
        assert_eq!(report["unchecked"][0]["targets"], json!([target]), "{report}");
        mounts::unmount(&target);
        assert_eq!(sandbox.run(&["doctor", "--timeout=1ms"]).status.code(), Some(33));
        assert_eq!(sandbox.run(&["doctor", "--timeout=soon"]).status.code(), Some(2));
    });
}

#[test]
fn the_bundle_has_the_findings_and_the_events_and_no_secret() {
    alone(|| {
        let sandbox = Sandbox::enter();
        let mut daemon = Daemon::start(&sandbox, &[]);
        let mut server = Fuse::mount_named("https://user:CANARY@host/bucket", sandbox.path("dead"));
        let _container = Container::unshared("private", "");
        server.die();
        raised(&mut daemon, "fuse_disconnected", |_| true);
        let file = sandbox.path("ticket.tar.gz");
        let unpacked =
            |name: &str| run(&["tar", "-xzOf", &file, "--wildcards", &format!("*/{name}")]);
        for has_daemon in [true, false] {
            assert_eq!(sandbox.run(&["doctor", "--bundle", &file]).status.code(), Some(32));
            assert!(
                unpacked("findings.json").contains("disconnected")
                    && unpacked("kernel.txt").contains("Linux")
            );
            assert!(
                unpacked("status.json").contains("features")
                    && unpacked("mountinfo").contains("/bucket")
            );
            assert_eq!(unpacked("events.jsonl").contains("fuse_disconnected"), has_daemon);
            assert!(!unpacked("*").contains("CANARY"));
            has_daemon.then(|| daemon.stop());
        }
        let output = sandbox.run(&["doctor", "--bundle", "/no/such/ticket.tar.gz"]);
        assert!(
            String::from_utf8_lossy(&output.stderr).contains("cannot write /no/such/ticket.tar.gz")
        );
    });
}

#[test]
fn a_terminal_is_shown_progress() {
    alone(|| {
        let sandbox = Sandbox::enter();
        let server = Fuse::mount(sandbox.path("hung"));
        server.stop_reading();
        let terminal = nix::pty::openpty(None, None).unwrap();
        let output = sandbox.command(&["doctor"]).stderr(terminal.slave).output().unwrap();
        let mut shown = [0; 4096];
        let length = nix::unistd::read(&terminal.master, &mut shown).unwrap();
        assert!(String::from_utf8_lossy(&shown[..length]).contains("\rChecking every mount"));
        assert_eq!(output.status.code(), Some(32));
    });
}
