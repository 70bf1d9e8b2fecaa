//! What it costs to see who is blocked and who gets errors, and how well latency is measured.

use std::{
    fs::{self, File},
    hint::black_box,
    os::unix::fs::FileExt,
    process::{Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use mountscope_tests::{
    Api, Sandbox, faults,
    fuse::{Fuse, LOG},
    host, mounts, run,
    sshfs::Sshfs,
};
use serde_json::Value;

use crate::{
    cpu,
    load::Standing,
    observer::Observer,
    report::{Samples, at_most, figure, heading},
};

const IDLE_TIME: Duration = Duration::from_secs(40);

pub fn idle_threads(sandbox: &Sandbox, _: usize) {
    heading("An idle daemon, beside 1,000 volumes and idle threads");
    let pods = Standing::new(sandbox, 0);
    (0..1000).for_each(|index| mounts::tmpfs_with(pods.target(index), "size=1m"));
    let daemon = Observer::mountscope(sandbox, &[]);
    let (reader, writer) = std::io::pipe().unwrap();
    let end = std::sync::OnceLock::new();
    thread::scope(|scope| {
        let mut count = 0;
        for (threads, limit) in [(2000, 0.3), (10_000, 1.0)] {
            for index in std::mem::replace(&mut count, threads)..threads {
                let mut pipe = &reader;
                let end = &end;
                // One in ten is in a file call, which takes longer to turn away than a futex does.
                let idle = move || match index % 10 {
                    0 => _ = std::io::Read::read(&mut pipe, &mut [0]),
                    _ => _ = end.wait(),
                };
                thread::Builder::new().stack_size(64 << 10).spawn_scoped(scope, idle).unwrap();
            }
            at_most(
                &format!("% of a core, with {threads} threads"),
                daemon.idle_percentage(IDLE_TIME),
                limit,
            );
            let in_probes = daemon.probes_spent_on(|| thread::sleep(IDLE_TIME / 4));
            let percentage = 100.0 * in_probes / (IDLE_TIME / 4).as_micros() as f64;
            figure("its probes, in itself and in other processes", percentage, "% of a core");
        }
        drop(writer);
        end.get_or_init(|| ());
    });
}

/// In a guest that counts instructions, a nanosecond is one of those.
pub fn file_calls(sandbox: &Sandbox, rounds: usize) {
    let (calls, copies) = if host::is_guest() { (20_000, 1) } else { (2_000_000, 10) };
    let target = sandbox.path("disk");
    let _disk = faults::mounted("xfs", &target, "defaults");
    let archive = format!("{target}/tree.tar");
    run(&["tar", "-cf", &archive, "-C", "/usr/include", "linux"]);
    let file = File::open(&archive).unwrap();
    let each = |call: &dyn Fn()| {
        cpu::spent_on(|| (0..calls).for_each(|_| call())) * 1000.0 / f64::from(calls)
    };
    let unpack = || {
        let trees = Vec::from_iter((0..copies).map(|copy| sandbox.dir(&format!("disk/{copy}"))));
        let began = Instant::now();
        trees.iter().for_each(|tree| drop(run(&["tar", "-xf", &archive, "-C", tree])));
        let took = began.elapsed().as_secs_f64() * 1000.0;
        trees.iter().for_each(|tree| fs::remove_dir_all(tree).unwrap());
        // XFS frees the inodes in the background, and a freeze waits for that.
        drop(faults::Frozen::new(&target));
        took
    };
    // The filesystem's background work adds up to a quarter to some runs, which would drown a difference of 2%.
    let fastest = || (0..5).map(|_| unpack()).fold(f64::INFINITY, f64::min);
    let measure = || {
        let read = || _ = black_box(file.read_at(&mut [0; 4096], 0));
        [each(&|| _ = black_box(rustix::process::getppid())), each(&read), fastest()]
    };
    measure();
    let by_functions = if host::is_guest() { host::function_sources() } else { &[] };
    for source in by_functions.iter().chain(&["tracepoint"]) {
        let [mut alone, mut ours] = <[[Samples; 3]; 2]>::default();
        let add = |samples: &mut [Samples; 3]| {
            samples.iter_mut().zip(measure()).for_each(|(all, value)| all.push(value))
        };
        for _ in 0..rounds {
            add(&mut alone);
            let _daemon = Observer::mountscope(sandbox, &["--call-source", source]);
            add(&mut ours);
        }
        heading(&format!("File calls, with the call source {source}"));
        let limits = if *source == "fentry" {
            [Some(1.01), Some(1.1), Some(1.02)]
        } else {
            [None, None, Some(1.02)]
        };
        let names =
            [("getppid", "ns"), ("a cached read of 4 KiB", "ns"), ("unpacking a tree", "ms")];
        for (((name, unit), limit), (alone, ours)) in
            names.into_iter().zip(limits).zip(alone.iter().zip(&ours))
        {
            let alone = alone.show(&format!("{name}, alone"), unit);
            let ratio = ours.show("under mountscope", unit) / alone;
            limit
                .map_or_else(|| figure("ratio", ratio, ""), |limit| at_most("ratio", ratio, limit));
        }
    }
}

pub fn latency(sandbox: &Sandbox, _: usize) {
    heading("The latency of a volume, against what fio measures in the same seconds");
    let [bucket, disk] = ["bucket", "disk"].map(|name| sandbox.path(name));
    let server = Fuse::mount(&bucket);
    let _disk = faults::mounted("xfs", &disk, "defaults");
    fs::write(format!("{disk}/file"), vec![1; 64 << 20]).unwrap();
    run(&["sync", "-f", &disk]);
    let _daemon = Observer::mountscope(sandbox, &[]);
    let compare = |what: &str, target: &str, load: &[&str]| {
        let mut fio = Command::new("fio");
        fio.args([
            "--name=load",
            "--direct=1",
            "--time_based",
            "--runtime=5",
            "--group_reporting",
            "--output-format=json",
        ]);
        let fio = fio.args(load).stdout(Stdio::piped()).spawn().unwrap();
        let route = format!("/v1/volumes?for=5s&path={target}");
        let ours = Api::connect(&sandbox.socket()).get(&route).expect(200)["volumes"][0].clone();
        let theirs: Value =
            serde_json::from_slice(&fio.wait_with_output().unwrap().stdout).unwrap();
        let mean =
            |direction: &str| theirs["jobs"][0][direction]["lat_ns"]["mean"].as_f64().unwrap();
        let theirs = mean("read").max(mean("write"));
        figure(
            &format!("{what}{}, by fio", if ours["sampled"] == true { " (sampled)" } else { "" }),
            theirs / 1e6,
            "ms",
        );
        at_most(
            "% by which ours differs",
            (ours["latency_ns"].as_f64().unwrap() / theirs - 1.0).abs() * 100.0,
            20.0,
        );
    };
    let on_disk = format!("--filename={disk}/file");
    compare(
        "a disk, 32 reads of 256 KiB at once",
        &disk,
        &[&on_disk, "--rw=randread", "--bs=256k", "--ioengine=libaio", "--iodepth=32"],
    );
    compare("a disk, one read of 4 KiB at a time", &disk, &[&on_disk, "--rw=randread"]);
    let [share, remote] = ["share", "remote"].map(|name| sandbox.dir(name));
    run(&["mkfs.ext4", "-q", &format!("{}/image", sandbox.dir("source")), "96M"]);
    let sshfs = Sshfs::mount(&sandbox.path("source"), &share);
    run(&["mount", "-o", "loop,noatime,noinit_itable", &format!("{share}/image"), &remote]);
    fs::write(format!("{remote}/file"), vec![1; 16 << 20]).unwrap();
    run(&["sync", "-f", &remote]);
    for milliseconds in [0, 1, 30] {
        sshfs.delay(milliseconds);
        let load = [&format!("--filename={remote}/file"), "--rw=randread"];
        compare(&format!("a disk behind a link that adds {milliseconds} ms"), &remote, &load);
    }
    sshfs.delay(0);
    mounts::unmount(&remote);
    let on_fuse = [
        &format!("--filename={bucket}/{LOG}"),
        "--rw=write",
        "--size=7",
        "--bs=7",
        "--direct=0",
        "--fallocate=none",
    ];
    for milliseconds in [2, 30, 350] {
        server.take_for_each_request(Duration::from_millis(milliseconds));
        compare(
            &format!("FUSE that takes {milliseconds} ms"),
            &bucket,
            &[&on_fuse[..], &["--invalidate=0"]].concat(),
        );
    }
    mounts::unmount(&disk);
}
