//! A container that has a private copy of an automounter's directory.

use std::{ffi::CString, os::fd::AsRawFd};

use mountscope_tests::{
    Sandbox,
    container::{Container, alone},
    mounts, run,
};
use rustix::mount::{MountFlags, mount};
use serde_json::json;

use crate::diagnosis::support::{doctor, summary, why_alone};

#[scenario(GuestOnly, Matrix)]
fn it_is_told_to_use_host_to_container_propagation() {
    alone(|| {
        let sandbox = Sandbox::enter();
        run(&["modprobe", "autofs4"]);
        let automatic = sandbox.dir("automatic");
        // This process is the automounter.
        let (_requests, pipe) = std::io::pipe().unwrap();
        let options =
            CString::new(format!("fd={},minproto=5,maxproto=5,indirect", pipe.as_raw_fd()))
                .unwrap();
        mount("map", &automatic, "autofs", MountFlags::empty(), &*options).unwrap();
        run(&["mount", "--make-shared", &automatic]);
        let follower = Container::unshared("slave", "true");
        let private = Container::runc(&sandbox, &[(&automatic, "/home")]);
        let why = why_alone(&sandbox, &["--pid", &private.pid.to_string(), "/home"]);
        assert!(why["remedy"].as_str().unwrap_or_default().contains("HostToContainer"), "{why}");
        assert_eq!(
            why_alone(&sandbox, &["--pid", &follower.pid.to_string(), &automatic])["health"],
            "ok"
        );

        mounts::tmpfs(format!("{automatic}/alice"));
        let (_, report) = doctor(&sandbox, &[]);
        assert_eq!(summary(&report), json!([["replaced", [], ["/home"]]]));
        assert!(
            report["findings"][0]["remedy"].as_str().unwrap().contains("HostToContainer"),
            "{report}"
        );
    });
}
