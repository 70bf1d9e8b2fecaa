//! Each traced syscall, with its caller, flags, error and options.

use std::{
    fs,
    os::fd::{AsFd, AsRawFd},
    path::Path,
    thread,
};

use mountscope_tests::{Daemon, Sandbox, mounts, sys};
use nix::sys::signal::Signal;
use rustix::{
    fs::CWD,
    io::Errno,
    mount::{
        FsMountFlags, FsOpenFlags, FsPickFlags, MountAttrFlags, MountFlags, MountPropagationFlags,
        MoveMountFlags, OpenTreeFlags, UnmountFlags, fsconfig_create, fsconfig_reconfigure,
        fsconfig_set_flag, fsconfig_set_string, fsmount, fsopen, fspick, mount,
        mount_bind_recursive, mount_change, mount_move, mount_remount, move_mount, open_tree,
        unmount,
    },
    process::{Uid, chdir, pivot_root},
    thread::{gettid, set_name, set_thread_uid},
};
use serde_json::{Value, json};

use super::support::{all_calls, assert_has, namespace, with_each_source};

/// The daemon saw these calls and no others, and they succeeded unless they say otherwise.
#[track_caller]
fn assert_calls(mut daemon: Daemon, expected: Value) {
    let calls = all_calls(&mut daemon);
    let expected = expected.as_array().unwrap();
    assert_eq!(calls.len(), expected.len(), "{calls:#?}");
    for (call, expected) in calls.into_iter().zip(expected) {
        assert_has(&call, json!({"error": expected["error"], "mnt_ns": namespace()}));
        assert_has(&call, expected.clone());
    }
}

#[test]
fn the_old_api_is_decoded() {
    let sandbox = Sandbox::enter();
    let daemon = Daemon::start(&sandbox, &[]);
    let [first, second, third] = ["first", "second", "third"].map(|name| sandbox.dir(name));
    let flags = MountFlags::NOSUID | MountFlags::NODEV;
    mount("src", &first, "tmpfs", flags, c"size=1m,mode=700").unwrap();
    mount_bind_recursive(&first, &second).unwrap();
    mount_remount(&second, MountFlags::BIND | MountFlags::RDONLY, "").unwrap();
    mount_move(&second, &third).unwrap();
    mount_change(&third, MountPropagationFlags::SHARED).unwrap();
    unmount(&third, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW).unwrap();
    mounts::unmount(&first);
    assert_calls(
        daemon,
        json!([
            {"syscall": "mount", "source": "src", "target": first, "resolved_target": first,
                "fstype": "tmpfs", "flags": ["MS_NOSUID", "MS_NODEV"],
                "options": ["size=1m", "mode=700"], "options_hidden": 0},
            {"syscall": "mount", "source": first, "target": second, "flags": ["MS_BIND", "MS_REC"]},
            {"syscall": "mount", "target": second, "flags": ["MS_RDONLY", "MS_REMOUNT", "MS_BIND"]},
            {"syscall": "mount", "source": second, "target": third, "flags": ["MS_MOVE"]},
            {"syscall": "mount", "source": null, "target": third, "flags": ["MS_SHARED"]},
            {"syscall": "umount2", "target": third, "flags": ["MNT_DETACH", "UMOUNT_NOFOLLOW"]},
            {"syscall": "umount2", "target": first, "resolved_target": first, "flags": []},
        ]),
    );
}

#[test]
fn the_new_api_is_decoded() {
    let sandbox = Sandbox::enter();
    let daemon = Daemon::start(&sandbox, &["--calls", "all"]);
    let target = sandbox.dir("a");
    let context = fsopen("tmpfs", FsOpenFlags::FSOPEN_CLOEXEC).unwrap();
    fsconfig_set_string(&context, "source", "src").unwrap();
    fsconfig_set_string(&context, "size", "1m").unwrap();
    fsconfig_set_flag(&context, "sync").unwrap();
    fsconfig_create(&context).unwrap();
    let attributes = MountAttrFlags::MOUNT_ATTR_NOEXEC;
    let tree = fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, attributes).unwrap();
    move_mount(&tree, "", CWD, &target, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH).unwrap();
    let picked = fspick(CWD, &target, FsPickFlags::FSPICK_CLOEXEC).unwrap();
    fsconfig_reconfigure(&picked).unwrap();
    let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    let copy = open_tree(CWD, &target, flags).unwrap();
    let attributes = [libc::MOUNT_ATTR_RDONLY, libc::MOUNT_ATTR_NOEXEC, 0, 0];
    sys::mount_setattr(CWD, Path::new(&target), libc::AT_RECURSIVE, attributes).unwrap();
    daemon.assert_table_is_exact();

    let [context, tree, picked, copy] = [&context, &tree, &picked, &copy].map(AsRawFd::as_raw_fd);
    assert_calls(
        daemon,
        json!([
            {"syscall": "fsopen", "fstype": "tmpfs", "flags": ["FSOPEN_CLOEXEC"], "result_fd": context},
            {"syscall": "fsconfig", "source": "src", "options": [], "fd": context},
            {"syscall": "fsconfig", "flags": ["FSCONFIG_SET_STRING"], "options": ["size=1m"]},
            {"syscall": "fsconfig", "flags": ["FSCONFIG_SET_FLAG"], "options": ["sync"]},
            {"syscall": "fsconfig", "flags": ["FSCONFIG_CMD_CREATE"], "fstype": "tmpfs"},
            {"syscall": "fsmount", "flags": ["FSMOUNT_CLOEXEC", "MOUNT_ATTR_NOEXEC"],
                "fd": context, "result_fd": tree},
            {"syscall": "move_mount", "target": target, "resolved_target": target,
                "fstype": "tmpfs", "flags": ["MOVE_MOUNT_F_EMPTY_PATH"], "fd": tree},
            {"syscall": "fspick", "target": target, "flags": ["FSPICK_CLOEXEC"], "result_fd": picked},
            {"syscall": "fsconfig", "flags": ["FSCONFIG_CMD_RECONFIGURE"], "fd": picked},
            {"syscall": "open_tree", "source": target,
                "flags": ["OPEN_TREE_CLONE", "OPEN_TREE_CLOEXEC"], "result_fd": copy},
            {"syscall": "mount_setattr", "target": target,
                "flags": ["AT_RECURSIVE", "MOUNT_ATTR_RDONLY", "~MOUNT_ATTR_NOEXEC"]},
        ]),
    );
}

#[test]
fn a_failure_has_the_kernels_error() {
    let sandbox = Sandbox::enter();
    let mut daemon = Daemon::start(&sandbox, &[]);
    let plain = sandbox.dir("plain");
    let absent = sandbox.path("absent");
    let directory = fs::File::open(sandbox.root()).unwrap();
    let setattr = sys::mount_setattr(directory.as_fd(), Path::new("plain"), 0, [1, 0, 0, 0]);
    let errors = [
        ("mount_setattr", setattr.err().map(|errno| Errno::from_raw_os_error(errno as i32))),
        ("mount", mount("src", &absent, "tmpfs", MountFlags::empty(), None).err()),
        ("umount2", unmount(&plain, UnmountFlags::empty()).err()),
        ("umount2", unmount(sandbox.root(), UnmountFlags::empty()).err()),
        ("fsopen", fsopen("nosuchfs", FsOpenFlags::empty()).err()),
        ("fsconfig", fsconfig_create(&directory).err()),
        ("fsmount", fsmount(&directory, FsMountFlags::empty(), MountAttrFlags::empty()).err()),
        ("fspick", fspick(CWD, &absent, FsPickFlags::empty()).err()),
        ("move_mount", move_mount(CWD, &plain, CWD, &absent, MoveMountFlags::empty()).err()),
        ("open_tree", open_tree(CWD, &absent, OpenTreeFlags::empty()).err()),
        ("pivot_root", pivot_root(&absent, &absent).err()),
    ];
    let expected = errors.map(|(syscall, errno)| {
        let errno = nix::errno::Errno::from_raw(errno.expect(syscall).raw_os_error());
        json!({"syscall": syscall, "error": format!("{errno:?}")})
    });
    let event = daemon.wait_for("call", |event| event["call"]["syscall"] == "mount");
    let message = event["message"].as_str().unwrap();
    assert!(event["level"] == "warn" && message.contains(&absent) && message.contains("ENOENT"));
    assert_calls(daemon, json!(expected));
}

#[test]
fn the_caller_is_named() {
    let sandbox = Sandbox::enter();
    let mut daemon = Daemon::start(&sandbox, &[]);
    let target = sandbox.dir("a");
    let unprivileged = || {
        set_name(c"the caller").unwrap();
        set_thread_uid(Uid::from_raw(1234)).unwrap();
        assert_eq!(mount("src", &target, "tmpfs", MountFlags::empty(), None), Err(Errno::PERM));
        gettid().as_raw_pid()
    };
    let tid = thread::scope(|scope| scope.spawn(unprivileged).join().unwrap());
    let event = daemon.wait_for("call", |event| event["call"]["error"] == "EPERM");
    assert_has(
        &event["process"],
        json!({"pid": std::process::id(), "tid": tid, "comm": "the caller", "uid": 1234}),
    );
    let cgroups = fs::read_to_string("/proc/self/cgroup").unwrap();
    if let Some(cgroup) = cgroups.lines().find_map(|line| line.strip_prefix("0::")) {
        // A cgroup namespace hides the top of the path from us.
        let reported = event["process"]["cgroup"].as_str().unwrap();
        assert!(reported.starts_with('/') && reported.ends_with(cgroup.trim_end_matches('/')));
    }
}

#[test]
fn a_change_names_its_call_and_a_relative_target_is_resolved() {
    let sandbox = Sandbox::enter();
    let mut daemon = Daemon::start(&sandbox, &[]);
    let target = sandbox.dir("above/a");
    chdir(sandbox.path("above")).unwrap();
    mounts::tmpfs("../above/a");
    mounts::unmount("a/");
    chdir("/").unwrap();
    for (syscall, written, kind) in
        [("mount", "../above/a", "mount.added"), ("umount2", "a/", "mount.removed")]
    {
        let call = daemon.wait_for("call", |event| event["call"]["syscall"] == syscall);
        assert_has(&call["call"], json!({"target": written, "resolved_target": target}));
        let change = daemon.wait_for(kind, |event| event["mount"]["target"] == target);
        assert_has(&change, json!({"call_id": call["call"]["id"], "process": call["process"]}));
    }
}

#[test]
fn a_table_that_lags_gives_a_call_no_wrong_type() {
    with_each_source(|sandbox, daemon| {
        let source = sandbox.dir("source");
        let target = sandbox.dir("a");
        mount("src", &target, "ramfs", MountFlags::empty(), None).unwrap();
        daemon.assert_table_is_exact();
        daemon.signal(Signal::SIGSTOP);
        mounts::bind(&source, &target);
        mounts::unmount(&target);
        daemon.signal(Signal::SIGCONT);
        let calls = all_calls(daemon);
        assert_eq!(calls.len(), 3);
        for call in &calls[1..] {
            assert!(call["fstype"].is_null() || call["fstype"] == "tmpfs", "{call}");
        }
    });
}

#[test]
fn strings_in_untouched_pages_are_read() {
    let sandbox = Sandbox::enter();
    let daemon = Daemon::start(&sandbox, &[]);
    let target = sandbox.dir("a");
    sys::mount_from_untouched_pages(["src", &target, "tmpfs", "size=1m"]).unwrap();
    assert_calls(
        daemon,
        json!([{"source": "src", "target": target, "fstype": "tmpfs", "options": ["size=1m"]}]),
    );
}

#[test]
fn the_longest_path_is_whole() {
    let sandbox = Sandbox::enter();
    let daemon = Daemon::start(&sandbox, &[]);
    let mut target = sandbox.path(&format!("{}/", "d".repeat(99)).repeat(42));
    target.truncate(4094);
    target.push('e');
    mounts::tmpfs(&target);
    assert_eq!(daemon.check(&target)["mounted"], true);
    daemon.assert_table_is_exact();
    assert_calls(daemon, json!([{"target": target, "resolved_target": target}]));
}

mod recent_kernel {
    use super::{Daemon, Sandbox, assert_calls, json, mounts, sys};

    #[scenario(Needs(RecentKernel))]
    fn open_tree_attr_is_decoded_and_can_change_a_live_mount() {
        let sandbox = Sandbox::enter();
        let target = sandbox.path("a");
        mounts::tmpfs(&target);
        let daemon = Daemon::start(&sandbox, &[]);
        let flags = libc::OPEN_TREE_CLOEXEC;
        let attributes = [libc::MOUNT_ATTR_NODEV, 0, 0, 0];
        let _tree = sys::open_tree_attr(&target, flags, attributes).unwrap();
        assert!(mounts::lines_at(&target)[0].contains("nodev"));
        daemon.assert_table_is_exact();
        sys::open_tree_attr(&sandbox.path("absent"), flags, attributes).unwrap_err();
        assert_calls(
            daemon,
            json!([
                {"syscall": "open_tree_attr", "source": target,
                    "flags": ["OPEN_TREE_CLOEXEC", "MOUNT_ATTR_NODEV"]},
                {"syscall": "open_tree_attr", "error": "ENOENT"},
            ]),
        );
    }
}
