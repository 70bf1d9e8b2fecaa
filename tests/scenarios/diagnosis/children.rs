//! `helper` events and `child_stolen`.

use std::{
    env,
    os::{fd::AsFd, unix::fs::symlink},
    process::Command,
    thread,
};

use mountscope_tests::{Daemon, Sandbox, sys};
use nix::sys::signal::SaFlags;
use rustix::{
    io::Errno,
    process::{
        Pid, PidfdFlags, WaitId, WaitIdOptions, WaitOptions, pidfd_open, wait, waitid, waitpid,
    },
};
use serde_json::{Value, json};

use super::support::{Running, all_alerts, assert_says, cleared, raised};

/// Names the helper, for a copy of this program that plays its parent.
const HELPER: &str = "SCENARIO_HELPER";

#[derive(Clone, Copy, Debug)]
enum Wait {
    Wait4,
    Waitid,
    Pidfd,
}

/// What else happens to the helper's status.
#[derive(Clone, Copy, Debug)]
enum Rival {
    /// Another thread waits for any child.
    Wait4Any,
    WaitidAny,
    Ignored,
    NoCldWait,
    /// Another thread looks, and leaves the status there.
    Peek,
    None,
}

impl Rival {
    fn cause(self) -> Option<&'static str> {
        match self {
            Self::Wait4Any | Self::WaitidAny => Some("competing_wait"),
            Self::Ignored | Self::NoCldWait => Some("sigchld_ignored"),
            Self::Peek | Self::None => None,
        }
    }
}

/// Each with the exit code by which its helper is known.
fn cases() -> impl Iterator<Item = (u8, (Wait, Rival))> {
    use Rival::{Ignored, NoCldWait, Peek, Wait4Any, WaitidAny};
    let rivals = [Wait4Any, WaitidAny, Ignored, NoCldWait, Peek, Rival::None];
    let waits = [Wait::Wait4, Wait::Waitid, Wait::Pidfd];
    (0..).zip(waits.into_iter().flat_map(move |how| rivals.map(|rival| (how, rival))))
}

/// Needs a process of its own: it changes SIGCHLD, and waits for any child.
fn play_parent(helper: &str) {
    for (code, (how, rival)) in cases() {
        let flags = if matches!(rival, Rival::NoCldWait) {
            SaFlags::SA_NOCLDWAIT
        } else {
            SaFlags::empty()
        };
        sys::set_sigchld(matches!(rival, Rival::Ignored), flags);
        // It lives until its input is closed, so that there is time to open a pidfd.
        let (input, release) = std::io::pipe().unwrap();
        let script = format!("read line; exit {code}");
        let pid = Command::new(helper).args(["-c", &script]).stdin(input).spawn().unwrap().id();
        let pid = Pid::from_raw(pid as i32).unwrap();
        let pidfd = pidfd_open(pid, PidfdFlags::empty()).unwrap();
        drop(release);

        let exited = WaitIdOptions::EXITED;
        let compete = move || match rival {
            Rival::Wait4Any => drop(wait(WaitOptions::empty()).unwrap()),
            Rival::WaitidAny => drop(waitid(WaitId::All, exited).unwrap()),
            Rival::Peek => drop(waitid(WaitId::All, exited | WaitIdOptions::NOWAIT).unwrap()),
            Rival::Ignored | Rival::NoCldWait | Rival::None => {}
        };
        thread::Builder::new().name("rival".into()).spawn(compete).unwrap().join().unwrap();
        let error = || match how {
            Wait::Wait4 => waitpid(Some(pid), WaitOptions::empty()).err(),
            Wait::Waitid => waitid(WaitId::Pid(pid), exited).err(),
            Wait::Pidfd => waitid(WaitId::PidFd(pidfd.as_fd()), exited).err(),
        };
        assert_eq!(error(), rival.cause().map(|_| Errno::CHILD), "{how:?}, {rival:?}");
        // The ordinary ones: a second wait, and the end of a reaper's loop.
        assert_eq!(error(), Some(Errno::CHILD));
        assert_eq!(wait(WaitOptions::NOHANG).err(), Some(Errno::CHILD));
    }
}

/// A shell under another name.
fn fake_helper(sandbox: &Sandbox, name: &str) -> String {
    symlink("/bin/sh", sandbox.path(name)).unwrap();
    sandbox.path(name)
}

#[scenario(Matrix)]
fn every_lost_status_is_explained_and_no_ordinary_wait_is() {
    if let Ok(helper) = env::var(HELPER) {
        return play_parent(&helper);
    }
    let sandbox = Sandbox::enter();
    let mut daemon = Daemon::start(&sandbox, &[]);
    let parents = [("mount.plain", &[][..]), ("mount.contained", &["--pid", "--fork"])];
    let pids = parents.map(|(name, namespaces)| {
        let mut parent = Command::new("unshare");
        parent.args(namespaces).arg(env::current_exe().unwrap());
        parent.args(["--exact", thread::current().name().unwrap()]);
        let mut parent = Running::start(parent.env(HELPER, fake_helper(&sandbox, name)));
        assert!(parent.succeeds(), "the parent of {name} did not see what it expected");
        parent.pid()
    });

    let mut last = Value::Null;
    for (name, _) in parents {
        for (code, case @ (_, rival)) in cases() {
            let is_it = |helper: &Value| helper["name"] == name && helper["exit_code"] == code;
            let event = daemon.wait_for("helper", |event| is_it(&event["helper"]));
            let parent = &event["process"];
            let reaper = &event["helper"]["reaped_by"];
            // As the daemon sees it: in its own pid namespace, the parent is 1.
            assert!(parent["pid"].as_u64().unwrap() > 1, "{event}");
            assert_eq!(parent["pid"] == pids[0], name == "mount.plain", "{event}");
            match rival.cause() {
                Some("sigchld_ignored") => assert!(reaper.is_null(), "{case:?}: {event}"),
                cause => {
                    assert_eq!(reaper["pid"], parent["pid"], "{case:?}: {event}");
                    assert_eq!(reaper["comm"] == "rival", cause.is_some(), "{case:?}: {event}");
                }
            }
            let Some(cause) = rival.cause() else { continue };
            last = raised(&mut daemon, "child_stolen", |alert| is_it(&alert["helper"]));
            assert_eq!(last["alert"]["cause"], cause, "{case:?}");
            assert_eq!(last["alert"]["helper"], event["helper"]);
            assert_eq!(last["process"]["pid"], parent["pid"]);
            assert_ne!(last["process"]["tid"], reaper["tid"]);
            assert_says(&last, &format!("{name} exited with code {code}"));
        }
    }
    cleared(&mut daemon, &last);
    let thefts = cases().filter(|(_, (_, rival))| rival.cause().is_some()).count();
    assert_eq!(all_alerts(&mut daemon).len(), 2 * thefts);
    assert_eq!(daemon.events_of("helper").len(), 2 * cases().count());
}

#[scenario(Matrix)]
fn each_kind_of_helper_is_an_event_with_its_outcome() {
    let sandbox = Sandbox::enter();
    let mut daemon = Daemon::start(&sandbox, &[]);
    let target = sandbox.dir("target");
    let run = |program: &str, arguments: &[&str]| {
        let mut helper = Running::start(Command::new(program).args(arguments));
        helper.succeeds();
        helper.pid()
    };
    let fake = |name: &str, script: &str| run(&fake_helper(&sandbox, name), &["-c", script]);
    let long = "mount.a-name-longer-than-comm";
    let expected = [
        json!(["mount", run("mount", &["-t", "tmpfs", "scratch", &target]), 0, null]),
        json!(["umount", run("umount", &[&target]), 0, null]),
        json!(["umount", run("umount", &[&target]), 32, null]),
        json!(["fusermount3", fake("fusermount3", "kill -9 $$"), null, 9]),
        json!([long, fake(long, "exec false"), 1, null]),
    ];
    fake("mountpoint", "true");

    assert_eq!(all_alerts(&mut daemon), [] as [Value; 0]);
    let events = daemon.events_of("helper");
    let outcome = |event: &Value| {
        assert_eq!(event["process"]["pid"], std::process::id());
        assert_eq!(event["helper"]["reaped_by"]["pid"], std::process::id());
        assert!(event["helper"]["duration_ns"].as_u64().unwrap() > 0);
        json!(["name", "pid", "exit_code", "signal"].map(|key| &event["helper"][key]))
    };
    assert_eq!(events.iter().map(outcome).collect::<Vec<_>>(), expected);
}
