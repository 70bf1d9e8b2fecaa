//! Mounts that are wrong although their filesystem works: replaced, deleted or stacked.

use std::{fs, process::Command};

use mountscope_tests::{
    Daemon, Sandbox,
    container::{Container, alone},
    fuse::Fuse,
    mounts, wait_until,
};
use serde_json::json;

use super::{assert_finds, summary};
use crate::diagnosis::support::{Running, aged_tmpfs};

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

        aged_tmpfs(&copied);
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
fn deleted_sources_stacks_and_calls_that_are_older_than_the_daemon_are_found() {
    alone(|| {
        let sandbox = Sandbox::enter();
        let [config, bound, stack, hung] =
            ["config", "bound", "stack", "hung"].map(|name| sandbox.path(name));
        [&config, &bound].into_iter().for_each(|file| fs::write(file, "").unwrap());
        mounts::bind(&config, &bound);
        let _container = Container::runc(&sandbox, &[(&config, "/config")]);
        fs::remove_file(&config).unwrap();
        let source = sandbox.dir("source");
        (0..40).for_each(|_| mounts::bind(&source, sandbox.dir("stack")));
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
            ["pileup", [stack], []],
        ]);
        assert_finds(&sandbox, expected);
    });
}
