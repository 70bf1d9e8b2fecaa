//! SIGKILL at any moment: the same request then converges on one correct mount, and data is safe.

use std::{fs, path::Path, thread, time::Instant};

use mountscope_tests::{
    host, mounts,
    processes::{exists, is_alive},
    wait_until,
};
use rustix::mount::{MountPropagationFlags, mount_change};
use serde_json::json;

use super::rig::{Rig, bind, count_at, end, of_type, shows, tmpfs, with, workers};

/// Interrupts mounts and unmounts with `kill`, at seeded moments within the time that one takes.
fn converges(rounds: usize, kill: impl Fn(&mut Rig, &[u32])) {
    let mut rig = Rig::start();
    // Under a shared parent, making a mount private is a second step.
    mount_change(rig.sandbox.root(), MountPropagationFlags::SHARED).unwrap();
    let source = rig.sandbox.dir("source");
    let file = rig.path("source/file");
    let target = rig.path("a/b");
    fs::write(&file, "data").unwrap();
    let requests = [
        (with(&tmpfs(&target), json!({"options": ["size=1m"]})), "size=1024k"),
        (bind(&source, &target, "rbind,ro"), "ro"),
        (bind(&source, &target, "bind"), "/source"),
        (bind(&file, &target, "bind"), "/source/file"),
    ];
    let removal = json!({"target": target, "remove": true});
    for seed in 0..rounds {
        let mut random = fastrand::Rng::with_seed(seed as u64);
        let (request, word) = &requests[seed % requests.len()];
        let request = with(request, json!({"propagation": "private"}));
        for (verb, request) in [("mount", &request), ("unmount", &removal)] {
            rig.assert_others_go_on();
            let victims = workers(&rig.daemon);
            let started = Instant::now();
            rig.unmount(&json!({"target": rig.path("absent")})).expect(200);
            let moment = started.elapsed().mul_f64(random.f64() * 2.0);
            let _interrupted = rig.begin(verb, request);
            thread::sleep(moment);
            kill(&mut rig, &victims);
            rig.after_backoff(verb, request).expect(200);
            rig.wait_until_idle();
            if verb == "mount" {
                assert!(shows(&target, word) && !shows(&target, "shared"), "seed {seed}");
            } else {
                assert!(count_at(&target) == 0 && !Path::new(&target).exists(), "seed {seed}");
            }
            assert_eq!(fs::read(&file).unwrap(), b"data", "seed {seed}");
        }
    }
}

#[test]
fn after_the_daemon_is_killed_the_same_request_converges() {
    converges(host::rounds(16, 1), |rig, _| rig.restart());
}

#[test]
fn after_a_worker_is_killed_the_same_request_converges() {
    converges(host::rounds(120, 2), |_, victims| victims.iter().copied().for_each(end));
}

#[test]
fn a_mount_that_was_attached_but_not_yet_made_private_is_finished() {
    let rig = Rig::start();
    mount_change(rig.sandbox.root(), MountPropagationFlags::SHARED).unwrap();
    let target = rig.path("target");
    mounts::tmpfs(&target);
    assert!(shows(&target, "shared"));
    let request = with(&tmpfs(&target), json!({"source": "scratch", "propagation": "private"}));
    assert_eq!(rig.mount(&request).expect(200)["changed"], true);
    assert!(!shows(&target, "shared"));
}

#[test]
fn a_killed_workers_helper_dies_with_it_and_what_it_mounted_is_not_mounted_twice() {
    let rig = Rig::traced();
    rig.helper("slow", "land; echo >$OWN/landed; hold never");
    let target = rig.path("target");
    let pending = rig.begin("mount", &of_type("slow", &target));
    rig.helper_output("landed");
    workers(&rig.daemon).into_iter().for_each(end);
    assert_eq!(pending.answer().expect(200)["changed"], true);
    assert_eq!((count_at(&target), rig.runs("slow").len()), (1, 1));
    assert!(!exists(rig.runs("slow")[0]));
}

#[test]
fn a_killed_daemons_helper_does_not_mount_behind_the_next_ones_back() {
    let mut rig = Rig::start();
    // The shell runs the part in brackets as a child, as wrappers of real helpers do.
    rig.helper("slow", "(read pid rest </proc/self/stat; echo $pid >$OWN/child; hold go; land); :");
    let _unanswered = rig.begin("mount", &of_type("slow", &rig.path("target")));
    let child = rig.helper_output("child").parse().unwrap();
    rig.restart();
    wait_until("the helper's child to die", || !is_alive(child));
    rig.release("go");
    rig.mount(&of_type("slow", &rig.path("target"))).expect(200);
    assert_eq!(count_at(&rig.path("target")), 1);
}
