//! What it costs to keep the findings current, how soon a fault is found, and that a healthy node has none.

use std::{
    fs,
    process::Command,
    thread,
    time::{Duration, Instant},
};

use mountscope_tests::{
    Api, Sandbox, container::Container, disk::Disk, faults, fuse::Fuse, mounts, processes,
    wait_until,
};
use serde_json::{Value, json};

use crate::{
    load::Standing,
    observer::Observer,
    report::{Samples, at_most, figure, heading},
};

const IDLE_TIME: Duration = Duration::from_secs(180);
const QUIET_TIME: Duration = Duration::from_secs(600);

/// Shell scripts that take a second or so each. The database syncs after each of its transactions.
const COMPILE: &str = "printf '#include <%s.h>\\n' stdio stdlib pthread math >a.c; \
    echo 'int main(){}' >>a.c; cc -O2 a.c";
const DATABASE: &str = "(echo 'create table if not exists t(v); delete from t;'; \
                        yes 'insert into t values(randomblob(50000));' | head -n 200) | sqlite3 data.db";

fn disks(sandbox: &Sandbox, count: usize) -> Vec<(String, Disk)> {
    let mounted = |target: String| {
        let disk = Disk::made_by(&["mkfs.ext4", "-q", "-E", "lazy_itable_init=0"], 16);
        disk.mount(&target);
        (target, disk)
    };
    (0..count).map(|number| mounted(sandbox.path(&format!("disks/{number}")))).collect()
}

fn open_findings(sandbox: &Sandbox) -> usize {
    Api::connect(&sandbox.socket()).get("/v1/findings").expect(200)["findings"]
        .as_array()
        .unwrap()
        .len()
}

fn seconds_for(work: impl FnOnce()) -> f64 {
    let began = Instant::now();
    work();
    began.elapsed().as_secs_f64()
}

/// Does `work`, and gives the longest time in seconds that `/healthz` took meanwhile.
fn slowest_healthz(sandbox: &Sandbox, work: impl FnOnce() + Send) -> f64 {
    let mut api = Api::connect(&sandbox.socket());
    thread::scope(|scope| {
        let worker = scope.spawn(work);
        let mut slowest: f64 = 0.0;
        while !worker.is_finished() {
            slowest = slowest.max(seconds_for(|| assert_eq!(api.get("/healthz").body, b"ok\n")));
            thread::sleep(Duration::from_millis(10));
        }
        slowest
    })
}

fn assert_doctor_finds_nothing(sandbox: &Sandbox) {
    let output = sandbox.run(&["doctor"]);
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stdout));
}

pub fn large_node(sandbox: &Sandbox, rounds: usize) {
    heading("Findings, with 10,000 mounts of 5,000 filesystems, 200 namespaces and 100 disks");
    let script = format!("mount -t tmpfs own {}", sandbox.dir("own"));
    let _containers: Vec<Container> =
        (0..200).map(|_| Container::unshared("slave", &script)).collect();
    let disks = disks(sandbox, 100);
    let _binds = Standing::new(sandbox, 5000);
    let secret = |number: usize| sandbox.path(&format!("kubelet/secrets/{number}"));
    (0..4900).for_each(|number| mounts::tmpfs_with(secret(number), "size=1m"));
    let daemon = Observer::mountscope(sandbox, &[]);
    let mebibytes = || processes::resident_bytes(daemon.pid()) as f64 / f64::from(1 << 20);
    at_most(
        &format!("% of a core, idle for {IDLE_TIME:?}"),
        daemon.idle_percentage(IDLE_TIME),
        0.3,
    );
    at_most("MiB", mebibytes(), 48.0);

    let [mut well, mut busy] = [(); 2].map(|()| Samples::default());
    (0..rounds).for_each(|_| well.push(seconds_for(|| assert_doctor_finds_nothing(sandbox))));
    at_most("seconds", well.show("`doctor`, by the clock, when all is well", "s"), 0.3);
    let mut slowest: f64 = 0.0;
    for round in 0..rounds {
        let extra =
            |number: usize| sandbox.path(&format!("extra/{}/{number}", "x".repeat(round + 1)));
        (0..2000).for_each(|number| mounts::tmpfs_with(extra(number), "size=1m"));
        daemon.settle();
        slowest = slowest.max(slowest_healthz(sandbox, || {
            thread::scope(|scope| {
                scope.spawn(|| (0..2000).for_each(|number| mounts::unmount(extra(number))));
                busy.push(seconds_for(|| assert_doctor_finds_nothing(sandbox)));
            });
        }));
    }
    at_most("seconds", busy.show("while 2,000 more are being unmounted", "s"), 2.0);
    at_most("seconds for the slowest /healthz meanwhile", slowest, 1.0);

    let mut latest = 0.0;
    let slowest = slowest_healthz(sandbox, || {
        disks.iter().for_each(|(target, _)| faults::shut_down(target));
        latest =
            seconds_for(|| wait_until("every failure", || open_findings(sandbox) == disks.len()));
    });
    at_most("seconds until all disks that fail at once are found", latest, 5.0);
    at_most("seconds for the slowest /healthz meanwhile", slowest, 1.0);
    let fill = || {
        faults::fill(&secret(0));
        wait_until("the full tmpfs", || open_findings(sandbox) > disks.len());
    };
    at_most("seconds until one full tmpfs is found", seconds_for(fill), 5.0);
    figure("memory after all that", mebibytes(), "MiB");
}

pub fn sick_node(sandbox: &Sandbox, _: usize) {
    heading("Findings, beside 100 hung FUSE mounts, and when 520 disks fail");
    let targets: Vec<String> =
        (0..100).map(|number| sandbox.path(&format!("hung/{number}"))).collect();
    let servers: Vec<Fuse> = targets.iter().map(Fuse::mount).collect();
    servers.iter().for_each(Fuse::withhold_answers);
    for life in ["the first daemon", "its successor"] {
        let daemon = Observer::mountscope(sandbox, &[]);
        let seconds = seconds_for(|| {
            wait_until("every hung mount", || open_findings(sandbox) == servers.len())
        });
        at_most(&format!("seconds until {life} has found them, all idle"), seconds, 70.0);
        figure(
            "its CPU after that",
            daemon.idle_percentage(Duration::from_secs(20)),
            "% of a core",
        );
    }
    drop(servers);

    let disks = disks(sandbox, 520);
    let mut doctor = Command::new("prlimit");
    doctor
        .arg("--nofile=1024:1024")
        .arg(mountscope_tests::binary())
        .arg("doctor")
        .env("MOUNTSCOPE_SOCKET", sandbox.socket());
    let seconds = seconds_for(|| assert!(doctor.output().unwrap().status.success()));
    figure("`doctor` with no daemon and 1,024 descriptors", seconds, "s");
    let _daemon = Observer::mountscope(sandbox, &[]);
    let slowest = slowest_healthz(sandbox, || {
        disks.iter().for_each(|(target, _)| faults::shut_down(target));
        wait_until("every failure", || open_findings(sandbox) == disks.len());
        assert_eq!(sandbox.run(&["doctor"]).status.code(), Some(32));
    });
    at_most("seconds for the slowest /healthz as all disks fail", slowest, 1.0);
}

/// Starts and stops containers as kubelet does, each with a disk, a FUSE mount, a secret and an overlay.
pub fn quiet(sandbox: &Sandbox, _: usize) {
    heading(
        "A healthy node that compiles, runs a database, and starts and stops containers for ten minutes",
    );
    let daemon = Observer::mountscope(sandbox, &[]);
    let lane = |lane: usize| {
        let disk = Disk::ext4(16);
        let began = Instant::now();
        let mut started = 0;
        while began.elapsed() < QUIET_TIME {
            let pod = format!("pods/{lane:08x}-1111-2222-3333-{started:012x}");
            let [data, bucket, secret, root] =
                ["csi/data/mount", "csi/bucket/mount", "secret/token", "empty-dir/root"]
                    .map(|volume| sandbox.dir(&format!("{pod}/volumes/kubernetes.io~{volume}")));
            let staging = sandbox
                .path(&format!("plugins/kubernetes.io/csi/disk.example/{lane:064x}/globalmount"));
            disk.mount(&staging);
            mounts::bind(&staging, &data);
            let server = Fuse::mount(&bucket);
            mounts::tmpfs_with(&secret, "size=1m");
            mounts::overlay(&sandbox.dir("image"), &sandbox.path(&pod), &root);
            let container = Container::runc(
                sandbox,
                &[(&data, "/data"), (&bucket, "/bucket"), (&secret, "/secret"), (&root, "/app")],
            );
            assert!(container.can("cat /bucket/file >/data/copy"));
            thread::sleep(Duration::from_millis((started * 797 % 4000) * lane as u64));
            drop(container);
            [&root, &secret, &bucket, &data, &staging].into_iter().for_each(mounts::unmount);
            drop(server);
            fs::remove_dir_all(sandbox.path(&pod)).unwrap();
            assert_eq!(
                Api::connect(&sandbox.socket()).get("/v1/findings").expect(200)["findings"],
                json!([])
            );
            started += 1;
            thread::sleep(Duration::from_millis(500));
        }
        started
    };
    let work = sandbox.path("work");
    let _work_disk = faults::mounted("xfs", &work, "defaults");
    let keep_running = |script: &str| {
        let began = Instant::now();
        while began.elapsed() < QUIET_TIME {
            mountscope_tests::run(&["sh", "-ec", &format!("cd {work}; {script}")]);
        }
    };
    let started: u64 = thread::scope(|scope| {
        scope.spawn(|| keep_running(COMPILE));
        scope.spawn(|| keep_running(DATABASE));
        [0, 1, 2]
            .map(|number| scope.spawn(move || lane(number)))
            .map(|lane| lane.join().unwrap())
            .iter()
            .sum()
    });
    figure("containers", started as f64, "");
    let is_loud = |line: &String| serde_json::from_str::<Value>(line).unwrap()["level"] != "info";
    let loud: Vec<String> = daemon.into_lines().filter(is_loud).collect();
    assert!(loud.is_empty(), "{loud:#?}");
    at_most("alerts and warnings", loud.len() as f64, 0.0);
}
