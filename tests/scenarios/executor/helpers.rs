//! `mount.TYPE` programs: their arguments, their status, their output and what they leave behind.

use std::path::Path;

use mountscope_tests::{
    mounts,
    processes::{children, exists, is_alive},
    wait_until,
};
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use serde_json::json;

use super::rig::{Rig, count_at, drains, end, of_type, refusal, shows, tmpfs, with, workers};

#[test]
fn a_helper_is_called_as_mount_would_call_it() {
    let rig = Rig::start();
    rig.helper("family", "echo \"$@\" >$OWN/arguments; land");
    let target = rig.path("target");
    let fields = json!({"options": ["ro", "color=blue"], "propagation": "unbindable"});
    let request = with(&of_type("family.member", &target), fields);
    assert_eq!(rig.mount(&request).expect(200)["changed"], true);
    assert_eq!(
        rig.helper_output("arguments"),
        format!("volume {target} -o ro,color=blue -t family.member")
    );
    assert!(shows(&target, "unbindable"));
    assert_eq!(rig.mount(&request).expect(200)["changed"], false);
    assert_eq!(rig.runs("family").len(), 1);
}

#[test]
fn no_helper_runs_where_a_syscall_will_do() {
    let rig = Rig::start();
    rig.helper("tmpfs", "exit 1");
    rig.assert_others_go_on();
    assert!(rig.runs("tmpfs").is_empty());
}

#[test]
fn a_failure_has_the_helpers_status_and_the_end_of_its_output() {
    let rig = Rig::start();
    let target = rig.path("target");
    for (fstype, script, code, says) in [
        ("loud", "seq 100000; echo no such share >&2; exit 32", "helper_failed", "no such share"),
        ("quiet", "exit 7", "helper_failed", "code 7"),
        ("killed", "kill -9 $$", "helper_failed", "signal 9"),
        ("liar", "exit 0", "refused", "nothing is mounted"),
    ] {
        rig.helper(fstype, script);
        let message = refusal(rig.mount(&of_type(fstype, &target)), 422, code);
        assert!(message.contains(says) && message.len() < 8192, "{message}");
    }
    assert_eq!(count_at(&target), 0);
}

#[test]
fn a_helper_that_mounts_and_then_fails_leaves_no_mount() {
    for flags in [vec![], vec!["--without", "all"]] {
        let rig = Rig::with_flags(flags.clone());
        // Only the probes can tell that both of two stacked mounts are the helper's.
        rig.helper(
            "clumsy",
            if flags.is_empty() { "land; land; exit 16" } else { "land; exit 16" },
        );
        let target = rig.path("target");
        let request = with(&of_type("clumsy", &target), json!({"options": ["ro,nosuid,nodev"]}));
        let message = refusal(rig.mount(&request), 422, "helper_failed");
        assert!(message.contains("code 16"), "{message}");
        assert!(count_at(&target) == 0 && !Path::new(&target).exists());

        rig.helper("clumsy", "land");
        rig.after_backoff("mount", &request).expect(200);
        assert!(shows(&target, "ro") && shows(&target, "nosuid"));
    }
}

#[test]
fn the_mount_of_a_helper_that_outlasts_the_daemon_is_removed() {
    let mut rig = Rig::start();
    rig.helper("slow", "land; echo >$OWN/landed; hold go");
    let target = rig.path("target");
    let request = with(&of_type("slow", &target), json!({"options": ["ro"]}));
    let _pending = rig.begin("mount", &request);
    rig.helper_output("landed");
    rig.restart();
    wait_until("the writable mount to go", || count_at(&target) == 0);
    rig.release("go");
    assert!(rig.changes(&request) && shows(&target, "ro"));
}

#[test]
fn a_helper_that_never_returns_is_killed_and_then_the_kernel_decides() {
    let rig = Rig::traced();
    for (fstype, first, state, mounts) in
        [("idle", ":", "failed", 0), ("landed", "land", "done", 1)]
    {
        rig.helper(fstype, &format!("{first}; hold never & echo $! >$OWN/{fstype}; wait"));
        let target = rig.path(fstype);
        let deadline = json!({"timeout_ms": rig.short_deadline_ms()});
        let error = rig.mount(&with(&of_type(fstype, &target), deadline)).expect(504);
        rig.wait_until_idle();
        assert!(
            !exists(rig.runs(fstype)[0]) && !exists(rig.helper_output(fstype).parse().unwrap())
        );
        assert_eq!(rig.final_state(&error)["state"], state);
        assert_eq!(count_at(&target), mounts);
    }
}

/// `daemon` is the pid of the daemon itself.
fn leaves_no_zombie(rig: &Rig, daemon: u32) {
    // The first child dies of a real-time signal, whose status some libraries cannot decode.
    rig.helper("parent", "land; sh -c 'sleep 0.1; kill -40 $$' & hold go &");
    rig.mount(&of_type("parent", &rig.path("target"))).expect(200);
    assert_eq!(count_at(&rig.path("target")), 1);
    let adopted = || {
        children(daemon)
            .into_iter()
            .filter(|pid| !mountscope_tests::processes::is_log_writer(*pid))
            .count()
    };
    assert!(adopted() > 2, "the helper's child was not adopted");
    rig.release("go");
    wait_until("only the worker to be left", || adopted() == 1);
}

#[test]
fn a_child_that_holds_the_output_open_delays_nothing_and_is_reaped() {
    let rig = Rig::start();
    leaves_no_zombie(&rig, rig.daemon.pid());
}

#[test]
fn also_as_pid_1() {
    let rig = Rig::start_under(&["unshare", "--pid", "--fork", "--kill-child"]);
    leaves_no_zombie(&rig, children(rig.daemon.pid())[0]);
    rig.helper("failing", "exit 7");
    let message = refusal(rig.mount(&of_type("failing", &rig.path("b"))), 422, "helper_failed");
    assert!(message.contains("code 7"), "{message}");
}

/// The part of a helper that leaves a server in a session of its own. Each time that the server is released, it
/// writes far more than a pipe holds to both of its outputs, and notes whether all of that succeeded.
const TALKATIVE_SERVER: &str = r#"
    export OWN
    setsid sh -c 'echo $$ >$OWN/pid
        for turn in first second; do
            until [ -e $OWN/$turn ] || [ ! -d $OWN ]; do sleep 0.05; done
            head -c 4000000 /dev/zero && head -c 4000000 /dev/zero >&2 && echo hello >/dev/stderr
            echo $? >$OWN/$turn.status
        done' &
    hold pid"#;

#[track_caller]
fn assert_server_can_write(rig: &Rig, turn: &str) {
    rig.release(turn);
    assert_eq!(rig.helper_output(&format!("{turn}.status")), "0");
}

#[test]
fn a_server_that_a_helper_leaves_can_write_for_ever_and_survives_our_restart() {
    let mut rig = Rig::start();
    rig.helper("served", &format!("land; {TALKATIVE_SERVER}"));
    rig.mount(&of_type("served", &rig.path("target"))).expect(200);
    assert_server_can_write(&rig, "first");
    let [drain] = drains(&rig.daemon)[..] else { panic!("there is not exactly one drain") };
    assert_eq!(std::fs::read_link(format!("/proc/{drain}/cwd")).unwrap(), Path::new("/"));
    kill(Pid::from_raw(drain.cast_signed()), Signal::SIGTERM).unwrap();
    workers(&rig.daemon).into_iter().for_each(end);
    rig.restart();
    assert_server_can_write(&rig, "second");
    wait_until("the drain to exit with the server", || !is_alive(drain));
}

#[test]
fn a_server_can_write_even_if_its_worker_was_killed_while_the_helper_ran() {
    let mut rig = Rig::start();
    rig.helper("served", &format!("land; {TALKATIVE_SERVER}; hold never"));
    let _pending = rig.begin("mount", &of_type("served", &rig.path("target")));
    rig.helper_output("pid");
    // The daemon is stopped first, or it would try the mount again.
    rig.daemon.signal(Signal::SIGSTOP);
    workers(&rig.daemon).into_iter().for_each(end);
    rig.restart();
    assert_server_can_write(&rig, "first");
    assert_server_can_write(&rig, "second");
}

#[test]
fn a_helper_is_never_credited_with_a_strangers_mount() {
    Rig::for_each_source(|rig| {
        let has_probes = rig.daemon.status()["call_source"] != "none";
        for (name, ends_in_time) in [("late", false), ("idle", true)] {
            if ends_in_time && !has_probes {
                continue;
            }
            rig.helper(name, &format!("echo >$OWN/{name}.started; hold {name}.go"));
            let target = rig.path(name);
            let timeout_ms = if ends_in_time { 60_000 } else { 2 * rig.short_deadline_ms() };
            let request = with(
                &of_type(name, &target),
                json!({"source": "scratch", "timeout_ms": timeout_ms}),
            );
            let pending = rig.begin("mount", &request);
            rig.helper_output(&format!("{name}.started"));
            mounts::tmpfs(&target);
            if ends_in_time {
                rig.release(&format!("{name}.go"));
            }
            let error = pending.answer().expect(if ends_in_time { 409 } else { 504 });
            let operation = rig.final_state(&error);
            assert_eq!(operation["error"]["code"], "conflict", "{operation}");
            rig.assert_conflict(&request, "is tmpfs from scratch");
        }
    });
}

#[test]
fn a_failed_mount_leaves_no_directory_that_was_made_for_it() {
    let rig = Rig::start();
    rig.helper("failing", "exit 1");
    rig.helper("liar", "exit 0");
    rig.helper("endless", "hold never");
    let kept = rig.sandbox.dir("kept");
    for (fstype, status) in [("failing", 422), ("liar", 422), ("endless", 504)] {
        let request = of_type(fstype, &format!("{kept}/made/too"));
        rig.mount(&with(&request, json!({"timeout_ms": rig.short_deadline_ms()}))).expect(status);
        rig.wait_until_idle();
        assert_eq!(std::fs::read_dir(&kept).unwrap().count(), 0, "{fstype}");
    }
    // The kernel hears of a value this long only once the target has been made.
    let long = json!({"options": [format!("nonsense={}", "x".repeat(300))]});
    rig.mount(&with(&tmpfs(&format!("{kept}/made")), long)).expect(422);
    assert_eq!(std::fs::read_dir(&kept).unwrap().count(), 0);
}

#[test]
fn a_directory_that_two_failed_mounts_share_goes_with_the_second() {
    let rig = Rig::start();
    rig.helper("failing", "echo >$OWN/$SOURCE.started; hold $SOURCE; exit 1");
    let begin = |name: &str| {
        let request = of_type("failing", &rig.path(&format!("pod/{name}")));
        let pending = rig.begin("mount", &with(&request, json!({"source": name})));
        rig.helper_output(&format!("{name}.started"));
        pending
    };
    for (pending, name, stays) in [(begin("a"), "a", true), (begin("b"), "b", false)] {
        rig.release(name);
        pending.answer().expect(422);
        assert_eq!(Path::new(&rig.path("pod")).exists(), stays);
    }
}

#[test]
fn what_user_implies_reaches_a_helper_and_holds_even_if_that_ignores_it() {
    let rig = Rig::start();
    rig.helper("careless", "echo \"$4\" >$OWN/options; land");
    let target = rig.path("target");
    let options =
        json!({"options": ["user,exec,_netdev,comment=x,X-mount.mkdir,uid=root,user=me"]});
    assert!(rig.changes(&with(&of_type("careless", &target), options)));
    assert_eq!(rig.helper_output("options"), "user,_netdev,user=me,nosuid,nodev,exec,uid=0");
    assert!(shows(&target, "nosuid") && shows(&target, "nodev") && !shows(&target, "noexec"));
}
