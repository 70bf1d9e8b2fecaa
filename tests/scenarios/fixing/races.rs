//! `fix` races against unmounts, the exits of containers, a second `fix`, and its own death.

use std::{fs, process::Command, thread, time::Duration};

use mountscope_tests::{
    Daemon, Running, Sandbox,
    bundle::Bundle,
    container::{Container, alone},
    host, mounts, processes, run, wait_until,
};

use super::{Reader, as_on_an_old_kernel, data, detach, fix, mounts_in, rclone};

/// A child of a worker does the swap, so its appearance is the moment to strike.
fn is_swapping(fix: &Running) -> bool {
    processes::children(fix.pid()).into_iter().any(|worker| !processes::children(worker).is_empty())
}

#[scenario(Needs(Executor), Matrix)]
fn whatever_happens_meanwhile_no_file_is_lost_no_flag_is_weakened_and_nothing_else_changes() {
    alone(|| {
        let sandbox = Sandbox::enter();
        let mut random = fastrand::Rng::with_seed(host::seed());
        let [source, volume, bystander] =
            [data(&sandbox), sandbox.dir("volume"), sandbox.path("bystander")];
        mounts::tmpfs(&bystander);
        let _daemon = Daemon::start(&sandbox, &[]);
        let mut server = rclone(&source, &volume);
        let reader = Reader::start(&sandbox, &volume);
        let start_guarded = || {
            let sub = format!("{volume}/sub");
            let mut bundle = Bundle::new(
                &sandbox,
                &[(&sub, "/sub"), (&bystander, "/other")],
                &["/bin/sleep", "600"],
            );
            bundle.add_options("/sub", &["ro", "noexec", "nosuid", "nodev"]);
            Container::of_bundle(bundle, &[])
        };
        let mut guarded = start_guarded();
        let flags = mounts_in(&guarded, "/sub");
        let files = run(&["find", &source]);
        let others = |pid: &str, changed: &str| {
            run(&["grep", "-vF", changed, &format!("/proc/{pid}/mountinfo")])
        };
        let own = rustix::thread::gettid().as_raw_pid().to_string();
        let untouched =
            || [others(&own, &volume), others(&reader.container.pid.to_string(), " /data ")];
        let before = untouched();

        for round in 0..host::rounds(8, 4) {
            drop(server);
            detach(&volume);
            server = rclone(&source, &volume);
            let start = || Running::start(&mut sandbox.command(&["fix", "--yes", "--timeout=60s"]));
            let mut first = if random.bool() { as_on_an_old_kernel(start) } else { start() };
            let rival = (round % 4 == 3).then(start);
            while !is_swapping(&first) && first.0.try_wait().unwrap().is_none() {}
            thread::sleep(Duration::from_micros(random.u64(..20_000)));
            match round % 4 {
                0 | 3 => first.0.kill().unwrap(),
                1 => detach(&volume),
                _ => drop(std::mem::replace(&mut guarded, Container::unshared("slave", "true"))),
            }
            [first].into_iter().chain(rival).for_each(|mut fix| _ = fix.succeeds());
            wait_until("the swap to end", || {
                !Command::new("pgrep")
                    .args(["-P1", "mountscope-work"])
                    .output()
                    .unwrap()
                    .status
                    .success()
            });
            match round % 4 {
                1 => server = rclone(&source, &volume),
                2 => guarded = start_guarded(),
                _ => {}
            }
            assert_eq!(mounts_in(&guarded, "/sub"), flags, "round {round}");

            let (code, report) = fix(&sandbox, &["--yes"]);
            assert_eq!(code, 0, "round {round}: {report:#}");
            assert!(
                reader.container.can("cat /data/file")
                    && guarded.can("test $(cat /sub/file) = sub/file"),
                "round {round}"
            );
            assert_eq!(
                (mounts_in(&guarded, "/sub"), mounts_in(&reader.container, "/data").len()),
                (flags.clone(), 1)
            );
            for container in [&guarded, &reader.container] {
                let status = fs::read_to_string(format!("/proc/{}/status", container.pid)).unwrap();
                assert!(
                    status.contains("S (sleeping)"),
                    "round {round} has left a container paused: {status}"
                );
            }
            assert_eq!(
                (untouched(), run(&["find", &source])),
                (before.clone(), files.clone()),
                "round {round}"
            );
        }
        reader.assert_missed_nothing();
    });
}
