//! A call's real paths and type are known in every namespace, however the caller wrote them.

use std::{fs::File, os::fd::AsRawFd};

use mountscope_tests::{Daemon, Sandbox, bundle::Bundle, mounts};
use rustix::mount::{
    MountFlags, UnmountFlags, mount, mount_bind, mount_bind_recursive, mount_remount, unmount,
};
use serde_json::{Value, json};

use super::support::{all_calls, in_another_namespace, namespace};

/// Makes calls whose paths are all indirect, and returns the namespace that it made them in.
fn call_indirectly(sandbox: &Sandbox) -> u64 {
    let link = |start: &str, file: &File| format!("{start}/fd/{}", file.as_raw_fd());
    let [source, target, parent] =
        ["source", "deep/target", "deep"].map(|name| File::open(sandbox.path(name)).unwrap());
    mount_bind(link("/proc/thread-self", &source), link("/proc/self", &target)).unwrap();
    let bound = File::open(sandbox.path("deep/target")).unwrap();
    mount_remount(link("/dev", &bound), MountFlags::BIND | MountFlags::RDONLY, "").unwrap();
    let by_pid = link(&format!("/proc/{}", std::process::id()), &bound);
    unmount(by_pid, UnmountFlags::DETACH).unwrap();
    let missing = link("/proc/self", &parent) + "/missing";
    mount("x", missing, "tmpfs", MountFlags::empty(), None).unwrap_err();
    std::env::set_current_dir(sandbox.path("deep")).unwrap();
    mount_bind_recursive(sandbox.path("source"), "./target").unwrap();
    mount("x", "target/../missing", "tmpfs", MountFlags::empty(), None).unwrap_err();
    unmount("target", UnmountFlags::DETACH).unwrap();
    std::env::set_current_dir("/").unwrap();
    namespace()
}

#[scenario(Matrix)]
fn descriptors_and_relative_paths_are_resolved_at_home_and_away() {
    let sandbox = Sandbox::enter();
    mount("x", sandbox.dir("source"), "ramfs", MountFlags::empty(), None).unwrap();
    mounts::tmpfs(sandbox.path("source/inner"));
    mounts::tmpfs(sandbox.path("source/inner/most"));
    let [source, target, missing] =
        [sandbox.path("source"), sandbox.dir("deep/target"), sandbox.path("deep/missing")];
    let mut daemon = Daemon::start(&sandbox, &["--scope", "host", "--calls", "all"]);
    let namespaces =
        [call_indirectly(&sandbox), in_another_namespace(|| call_indirectly(&sandbox))];
    let calls = all_calls(&mut daemon);
    let first = calls.iter().position(|call| call["resolved_source"] == source).unwrap();
    let last = calls.iter().rposition(|call| call["resolved_source"] == source).unwrap();
    for (mnt_ns, from) in namespaces.into_iter().zip([first, last]) {
        let ours = calls[from..].iter().filter(|call| call["mnt_ns"] == mnt_ns).take(6);
        let facts = |call: &Value| {
            json!([call["resolved_source"], call["resolved_target"], call["fstype"]])
        };
        let expected = [
            json!([source, target, "ramfs"]),
            json!([null, target, "ramfs"]),
            json!([null, target, "ramfs"]),
            json!([null, missing, "tmpfs"]),
            json!([null, target, "ramfs"]),
            json!([null, null, "tmpfs"]),
        ];
        assert_eq!(Vec::from_iter(ours.map(facts)), expected, "in {mnt_ns} of {namespaces:?}");
    }
}

#[test]
fn the_trace_of_a_container_names_real_paths_and_what_was_bound() {
    let sandbox = Sandbox::enter();
    let bundle = Bundle::new(&sandbox, &[(&sandbox.dir("volume"), "/data")], &["/bin/true"]);
    let runc = bundle.command();
    let mut trace = sandbox.command(&["trace", "--", "runc"]);
    let output = trace.args(runc.get_args()).current_dir(&bundle.directory).output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    assert!(output.status.success() && !text.contains("/fd/"), "{text}");
    let rows = text.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
    let binds: Vec<_> = rows.filter(|row| row[2] == "bind" && row[5] == "ok").collect();
    assert!(binds.iter().all(|row| !["bind", "-"].contains(&row[3])), "{text}");
    let volume = binds.iter().find(|row| row[6] == sandbox.path("volume")).unwrap();
    assert!(volume[3] == "tmpfs" && volume[8].contains("/rootfs/data"), "{text}");
}
