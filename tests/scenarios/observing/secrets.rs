//! A caller's credentials reach nothing that we print.

use std::fs;

use mountscope_tests::{Daemon, Sandbox};
use rustix::mount::{
    FsOpenFlags, MountFlags, fsconfig_set_flag, fsconfig_set_string, fsopen, mount,
};
use serde_json::json;

use super::support::{all_calls, assert_has, with_each_source};

#[track_caller]
fn assert_no_canary(place: &str, text: &str) {
    assert!(!text.is_empty() && !text.contains("CANARY"), "in {place}: {text}");
}

#[test]
fn a_password_with_a_comma_is_hidden_in_either_api() {
    let sandbox = Sandbox::enter();
    let mut daemon = Daemon::start(&sandbox, &["--log", "debug"]);
    let options = c"size=1m,password=my,CANARY";
    mount("src", sandbox.dir("a"), "tmpfs", MountFlags::empty(), options).unwrap_err();
    // As libmount passes the same options.
    let context = fsopen("tmpfs", FsOpenFlags::FSOPEN_CLOEXEC).unwrap();
    fsconfig_set_string(&context, "password", "CANARY").unwrap_err();
    fsconfig_set_flag(&context, "CANARY").unwrap_err();
    assert_no_canary("the status", &daemon.status().to_string());

    let calls = all_calls(&mut daemon);
    assert_has(&calls[0], json!({"options": ["size=1m"], "options_hidden": 2, "error": "EINVAL"}));
    for call in [&calls[2], &calls[3]] {
        assert_has(call, json!({"syscall": "fsconfig", "options": [], "options_hidden": 1}));
    }
    assert_no_canary("the stream", &fs::read_to_string(&daemon.stream_path).unwrap());
    assert_no_canary("the log", &daemon.log());
}

#[test]
fn a_password_in_a_source_is_masked_everywhere() {
    with_each_source(|sandbox, daemon| {
        let (source, target) = ("https://me:CANARY@dav.example/x", sandbox.dir("a"));
        mount(source, &target, "tmpfs", MountFlags::empty(), None).unwrap();
        let context = fsopen("tmpfs", FsOpenFlags::FSOPEN_CLOEXEC).unwrap();
        fsconfig_set_string(&context, "source", source).unwrap();
        assert_eq!(daemon.check(&target)["mount"]["source"], "https://me:***@dav.example/x");

        let list = || {
            for format in ["tree", "json", "mountinfo"] {
                assert_no_canary(format, &sandbox.stdout(&["list", "--format", format]));
            }
        };
        list();
        assert!(daemon.stop().success());
        list();
        assert_no_canary("the stream", &fs::read_to_string(&daemon.stream_path).unwrap());
    });
}
