//! Scenarios that spoil their guest for all others. A guest runs its scenarios in the order of their
//! names, and this module's comes last.

use std::fs;

use mountscope_tests::{Daemon, Sandbox, host, mounts};
use rustix::mount::{MountFlags, mount};

#[scenario(GuestOnly, Ci(Linux6_18), Matrix)]
fn under_lockdown_status_names_it_and_the_table_is_still_exact() {
    assert!(host::is_guest(), "a lockdown lasts until the machine is restarted");
    let sandbox = Sandbox::enter();
    let security = sandbox.dir("security");
    mount("securityfs", &*security, "securityfs", MountFlags::empty(), None).unwrap();
    fs::write(format!("{security}/lockdown"), "confidentiality").unwrap();

    let daemon = Daemon::start(&sandbox, &[]);
    let calls = daemon.feature("calls");
    assert!(calls["reason"].as_str().unwrap().contains("locked down"), "{calls}");
    assert!(calls["remedy"].as_str().unwrap().contains("lockdown=integrity"), "{calls}");
    mounts::tmpfs(sandbox.path("new"));
    daemon.assert_table_is_exact();
}
