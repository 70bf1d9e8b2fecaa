//! A caller's credentials reach nothing that we print.

use std::{
    fs::{self, File, Permissions},
    io,
    os::unix::fs::{PermissionsExt, symlink},
};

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
        let source = "https://me:CANARY@dav.example/x";
        let target = sandbox.dir("a");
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

#[test]
fn only_its_owner_can_read_a_bundle_that_replaces_a_file() {
    let sandbox = Sandbox::enter();
    let mode_of = |path: &str| fs::metadata(path).unwrap().permissions().mode() & 0o777;
    let old_file = |name: &str| {
        let path = sandbox.path(name);
        fs::write(&path, "old").unwrap();
        fs::set_permissions(&path, Permissions::from_mode(0o644)).unwrap();
        path
    };
    let doctor = |file: &str| sandbox.command(&["doctor", "--timeout=1s", "--bundle", file]);
    let has_gzip = |bytes: &[u8]| bytes.windows(3).any(|start| start == b"\x1f\x8b\x08");

    let file = old_file("bundle");
    let earlier_reader = File::open(&file).unwrap();
    doctor(&file).output().unwrap();
    assert_eq!(mode_of(&file), 0o600);
    assert!(has_gzip(&fs::read(&file).unwrap()));
    assert_eq!(io::read_to_string(earlier_reader).unwrap(), "old");

    let linked = old_file("linked");
    symlink(&linked, sandbox.path("link")).unwrap();
    doctor(&sandbox.path("link")).output().unwrap();
    assert_eq!(mode_of(&linked), 0o600);
    assert!(has_gzip(&fs::read(&linked).unwrap()));

    assert!(has_gzip(&doctor("/dev/stdout").output().unwrap().stdout));
    let redirected = old_file("redirected");
    doctor("/dev/stdout").stdout(File::create(&redirected).unwrap()).output().unwrap();
    assert_eq!(mode_of(&redirected), 0o644);
    assert!(has_gzip(&fs::read(&redirected).unwrap()));
}
