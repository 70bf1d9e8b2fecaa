//! A table source that stops working while the daemon runs gives way to `rescan`.

use std::{os::fd::AsRawFd, thread};

use mountscope_tests::{Daemon, Sandbox, host, mounts, wait_until};
use rustix::fs::{CWD, Mode, OFlags, mkdirat, openat};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};

/// The same on every architecture that we run on.
const SYS_STATMOUNT: i64 = 457;

/// Makes statmount fail when it is given more than a page to fill, in this thread and its children.
fn refuse_long_descriptions() {
    let is_long =
        SeccompCondition::new(2, SeccompCmpArgLen::Qword, SeccompCmpOp::Gt, 4096).unwrap();
    let rules = [(SYS_STATMOUNT, vec![SeccompRule::new(vec![is_long]).unwrap()])].into();
    let refusal = SeccompAction::Errno(libc::ENOMEM as u32);
    let architecture = std::env::consts::ARCH.try_into().unwrap();
    let filter = SeccompFilter::new(rules, SeccompAction::Allow, refusal, architecture).unwrap();
    seccompiler::apply_filter(&BpfProgram::try_from(filter).unwrap()).unwrap();
}

/// Mounts on a path of 24 KB, which is more than a probe's record holds.
fn mount_far_below(top: &str) {
    let name = "d".repeat(240);
    let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
    let bottom = (0..100).fold(openat(CWD, top, flags, Mode::empty()).unwrap(), |parent, _| {
        mkdirat(&parent, &name, Mode::RWXU).unwrap();
        openat(&parent, &name, flags, Mode::empty()).unwrap()
    });
    mounts::tmpfs(format!("/proc/self/fd/{}/mount", bottom.as_raw_fd()));
}

#[scenario(Matrix)]
fn a_source_that_keeps_failing_gives_way_to_rescan() {
    let sandbox = Sandbox::enter();
    let start = || {
        refuse_long_descriptions();
        Daemon::start(&sandbox, &["--table-source", host::event_source()])
    };
    let mut daemon = thread::scope(|scope| scope.spawn(start).join().unwrap());
    let before = sandbox.path("before");
    mounts::tmpfs(&before);
    assert_eq!(daemon.check(&before)["mounted"], true);
    assert_eq!(daemon.status()["table_source"], host::event_source());

    mount_far_below(&sandbox.dir("deep"));
    wait_until("the change of source", || daemon.status()["table_source"] == "rescan");
    daemon.assert_table_is_exact();
    let failed = daemon.feature(host::event_source());
    assert!(failed["on"] == false && failed["reason"].is_string(), "{failed}");

    let after = sandbox.path("after");
    mounts::tmpfs(&after);
    daemon.wait_for("mount.added", |event| event["mount"]["target"] == after);
    assert_eq!(
        daemon.events_of("mount.removed").len(),
        0,
        "a mount that stayed was reported as gone"
    );
    daemon.assert_table_is_exact();
}
