//! Healthy, failed and hung filesystems, on the host and in containers.

use mountscope_tests::{
    Sandbox,
    container::{Container, alone},
    faults::{self, Frozen},
    fuse::Fuse,
    mounts, processes, run, wait_until,
};
use serde_json::json;

use super::{assert_finds, summary};
use crate::diagnosis::support::{POD, doctor, name_the_pod};

#[test]
fn a_healthy_node_gets_two_lines_whatever_its_containers_have_mounted() {
    alone(|| {
        let sandbox = Sandbox::enter();
        let [disk, fuse, cache, read_only, merged] =
            ["disk", "fuse", "cache", "sealed", "merged"].map(|name| sandbox.dir(name));
        let _disk = faults::mounted("ext4", &disk, "rw");
        let _server = Fuse::mount(&fuse);
        [&cache, &cache, &sandbox.path("fuse/dir")].into_iter().for_each(mounts::tmpfs);
        mounts::tmpfs_with(&read_only, "size=4k");
        faults::fill(&read_only);
        run(&["mount", "-o", "remount,ro", &read_only]);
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
        let _behind = Fuse::mount(sandbox.path("hung/dir/inner"));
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
            json!([sandbox.path("hung/dir/inner")]),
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
                && processes::name(*pid).is_some_and(|name| name == "mountscope-work")
        };
        wait_until("the other workers to go", || {
            processes::children(1).iter().filter(|pid| is_worker(pid)).count() == 1
        });
    });
}
