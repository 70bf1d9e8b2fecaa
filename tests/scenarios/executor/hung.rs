//! Filesystems whose server does not answer.

use std::{fs, process::Command};

use mountscope_tests::{
    Sandbox,
    fuse::{self, Fuse},
    wait_until,
};

#[test]
fn the_fuse_fixture_answers_hangs_resumes_and_dies() {
    let sandbox = Sandbox::enter();
    let mut server = Fuse::mount(sandbox.path("fuse"));
    let file = sandbox.path("fuse/file");
    assert_eq!(fs::read(&file).unwrap(), fuse::CONTENT);
    assert_eq!(fs::read_dir(sandbox.path("fuse")).unwrap().count(), 2);

    server.stop_reading();
    let mut caller = Command::new("test").args(["-f", &file]).spawn().unwrap();
    wait_until("a request", || server.has_unread());
    server.withhold_answers();
    wait_until("the server to read it", || server.withheld() > 0);
    assert!(caller.try_wait().unwrap().is_none());
    server.resume();
    assert!(caller.wait().unwrap().success());

    server.die();
    let error = || fs::metadata(&file).unwrap_err().raw_os_error();
    wait_until("ENOTCONN", || error() == Some(libc::ENOTCONN));
}
