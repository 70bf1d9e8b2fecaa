//! What `doctor` could not check is named, and is never taken for healthy.

use std::{
    process::Command,
    sync::atomic::{AtomicU32, Ordering},
};

use mountscope_tests::{
    Sandbox, container::alone, fuse::Fuse, mounts, processes, run, wait_until, while_repeating,
};
use serde_json::json;

use crate::diagnosis::support::{Running, doctor};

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
fn a_leak_that_there_is_no_time_to_watch_is_unchecked_and_a_large_table_is_not() {
    alone(|| {
        let sandbox = Sandbox::enter();
        let source = sandbox.dir("source");
        let count = AtomicU32::new(0);
        let leak = || {
            let number = count.fetch_add(1, Ordering::Relaxed);
            mounts::bind(&source, sandbox.dir(&format!("leak/{number}")));
        };
        (0..200).for_each(|_| leak());
        let examine = || {
            let output = sandbox.run(&["doctor", "--json", "--timeout=2s"]);
            (output.status.code(), String::from_utf8(output.stdout).unwrap())
        };
        // On a loaded machine, other checks can run out of time too.
        if !mountscope_tests::host::is_guest() {
            wait_until("a clean report", || examine().0 == Some(0));
        }
        while_repeating(&[&leak], || {
            wait_until("the leak to be named", || {
                let (code, report) = examine();
                assert_eq!(code, Some(33), "{report}");
                report.contains("a leak")
            });
        });
    });
}

#[test]
fn a_runtimes_file_that_cannot_be_read_in_time_is_unchecked() {
    alone(|| {
        let sandbox = Sandbox::enter();
        let bundle = sandbox.path("bundle");
        let server = Fuse::mount(&bundle);
        let runtime = sandbox.own("runc");
        run(&["cp", "/bin/sh", runtime.to_str().unwrap()]);
        let script = "unshare --mount sleep 600 & wait";
        let runtime =
            Running::start(Command::new(runtime).args(["-c", script]).current_dir(&bundle));
        wait_until("the container", || {
            let children = processes::children(runtime.pid());
            children.into_iter().any(|pid| processes::name(pid).is_some_and(|name| name == "sleep"))
        });
        server.stop_reading();
        let (_, report) = doctor(&sandbox, &[]);
        assert!(report["unchecked"].to_string().contains("runtimes"), "{report}");
    });
}
