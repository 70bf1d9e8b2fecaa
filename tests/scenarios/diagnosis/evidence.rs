//! `why` gives no all-clear that it cannot back.

use std::{
    fs::{self, File},
    io::IoSlice,
    os::{
        fd::AsRawFd,
        unix::{
            fs::{OpenOptionsExt, symlink},
            net::{UnixDatagram, UnixListener},
        },
    },
    process::{self, Command},
    thread,
};

use mountscope_tests::{
    Daemon, Sandbox, binary,
    container::{Cgroup, Container, alone},
    disk::Disk,
    eventually, faults,
    fuse::Fuse,
    host, mounts, processes, run, sys, wait_until,
};
use nix::{
    sched::{CloneFlags, unshare},
    sys::socket::{ControlMessage, MsgFlags, sendmsg},
};
use rustix::{
    io::Errno,
    mount::{MountPropagationFlags, UnmountFlags, mount_change, unmount},
};
use serde_json::{Value, json};

use super::support::{POD, Running, Undo, list, name_the_pod, why, why_alone, why_route};

fn kinds(answer: &Value) -> Vec<&str> {
    list(&answer["holders"]).iter().map(|holder| holder["kind"].as_str().unwrap()).collect()
}

/// Compares the answer with the kernel's own, which is to refuse the unmount.
#[track_caller]
fn assert_held(daemon: &Daemon, target: &str, expected: &[&str]) {
    assert_eq!(unmount(target, UnmountFlags::empty()), Err(Errno::BUSY));
    let answer = daemon.get(&(why_route(target) + "&timeout=60s"));
    assert_eq!((kinds(&answer), &answer["busy"]), (expected.to_vec(), &json!(true)), "{answer}");
    assert_eq!(answer["complete"], !expected.is_empty(), "{answer}");
}

#[scenario(Needs(AllClear), Matrix)]
fn a_holder_that_procfs_hides_is_found_or_is_said_to_be_unseen() {
    alone(|| {
        let sandbox = Sandbox::enter();
        let daemon = Daemon::start(&sandbox, &[]);
        let target = sandbox.path("volume");
        let file = sandbox.path("volume/file");
        mounts::tmpfs(&target);
        fs::write(&file, "").unwrap();
        // This thread has a table of descriptors of its own, which procfs does not show for the process.
        let hold = || {
            unshare(CloneFlags::CLONE_FILES).unwrap();
            let open = File::open(&file).unwrap();
            assert_held(&daemon, &target, &["fd"]);

            let (sender, receiver) = UnixDatagram::pair().unwrap();
            let rights = [ControlMessage::ScmRights(&[open.as_raw_fd()])];
            sendmsg::<()>(
                sender.as_raw_fd(),
                &[IoSlice::new(b"x")],
                &rights,
                MsgFlags::empty(),
                None,
            )
            .unwrap();
            drop(open);
            assert_held(&daemon, &target, &[]);
            let text = sandbox.stdout(&["why", &target]);
            assert!(
                text.contains("Something unseen holds it") && !text.contains("Nothing holds"),
                "{text}"
            );
            receiver.recv(&mut [0]).unwrap();

            let listener = UnixListener::bind(format!("{target}/socket")).unwrap();
            assert_held(&daemon, &target, &["socket"]);
            drop(listener);

            let _ring = sys::register_with_io_uring(&File::open(&file).unwrap()).unwrap();
            // Older kernels name such a file without its directory, so there it stays unseen.
            let is_named = host::kernel_is_at_least(6, 13);
            assert_held(&daemon, &target, if is_named { &["io_uring"] } else { &[] });
        };
        thread::scope(|scope| scope.spawn(hold).join().unwrap());
        wait_until("the all-clear", || {
            sandbox.stdout(&["why", &target]).contains("Nothing holds it")
        });
        mounts::unmount(&target);
    });
}

#[test]
fn a_holder_behind_a_chain_of_slaves_is_named_with_its_pod() {
    let sandbox = Sandbox::enter();
    let logs = name_the_pod(&sandbox);
    let daemon = Daemon::start(&sandbox, &["--pod-logs", &logs]);
    let target = sandbox.path("volume");
    mount_change(sandbox.root(), MountPropagationFlags::SHARED).unwrap();
    mounts::tmpfs(&target);
    let root = sandbox.path("");
    let script = format!(
        "mount --make-shared {root}; unshare -m --propagation slave --wd {target} sleep 600 &"
    );
    let middle = Container::unshared("slave", &script);
    let holder = eventually("the holder", || {
        let children = processes::children(middle.pid);
        children.into_iter().find(|pid| processes::name(*pid).is_some_and(|name| name == "sleep"))
    });
    let cgroup = Cgroup::of_pod(POD);
    let _end = Undo::with("sh", &["-c", &format!("kill {holder}")]);
    cgroup.add(holder);
    assert_held(&daemon, &target, &["cwd"]);
    let answer = why(&daemon, &target);
    assert_eq!(
        (&answer["holders"][0]["pid"], &answer["holders"][0]["pod"]["name"]),
        (&json!(holder), &json!("db-0"))
    );
    assert!(
        list(&answer["elsewhere"])
            .iter()
            .any(|copy| copy["pod"]["uid"] == POD && copy["propagated"] == true)
    );
}

#[test]
fn a_device_is_in_use_for_as_long_as_the_kernel_says() {
    alone(|| {
        let sandbox = Sandbox::enter();
        let daemon = Daemon::start(&sandbox, &[]);
        let disk = Disk::ext4(16);
        let [first, second] = ["first", "second"].map(|name| sandbox.dir(name));
        let expect = |expected: &[&str]| {
            let answer = why(&daemon, &disk.device);
            assert_eq!(
                (kinds(&answer), &answer["in_use"]),
                (expected.to_vec(), &json!(!expected.is_empty())),
                "{answer}"
            );
            answer
        };
        expect(&[]);
        [&first, &second].into_iter().for_each(|target| disk.mount(target));
        let mounts: Vec<_> = list(&why(&daemon, &disk.device)["mounts"])
            .iter()
            .map(|holder| holder["target"].clone())
            .collect();
        assert_eq!(mounts, [json!(first), json!(second)]);

        let open = File::create(format!("{second}/file")).unwrap();
        [&first, &second]
            .into_iter()
            .for_each(|target| unmount(target, UnmountFlags::DETACH).unwrap());
        assert_eq!(expect(&["fd", "detached"])["holders"][0]["pid"], process::id());
        assert!(sandbox.stdout(&["why", &disk.device]).contains("still in use"));
        drop(open);
        expect(&[]);

        disk.mount(&first);
        let layers = format!("lowerdir={first}:{}", sandbox.dir("lower"));
        run(&["mount", "-t", "overlay", "-o", &layers, "x", &second]);
        mounts::unmount(&first);
        assert_eq!(expect(&["overlay"])["holders"][0]["path"], second);
        mounts::unmount(&second);

        disk.mount(&first);
        let container = Container::unshared("private", "");
        let namespace = File::open(format!("/proc/{}/ns/mnt", container.pid)).unwrap();
        drop(container);
        mounts::unmount(&first);
        expect(&["namespace"]);
        drop(namespace);

        let node = sandbox.path("node");
        fs::write(&node, "").unwrap();
        mounts::bind(&disk.device, &node);
        expect(&["device_bind"]);
        mounts::unmount(&node);

        let claim =
            File::options().read(true).custom_flags(libc::O_EXCL).open(&disk.device).unwrap();
        expect(&["fd"]);
        let (sender, receiver) = UnixDatagram::pair().unwrap();
        let rights = [ControlMessage::ScmRights(&[claim.as_raw_fd()])];
        sendmsg::<()>(sender.as_raw_fd(), &[IoSlice::new(b"x")], &rights, MsgFlags::empty(), None)
            .unwrap();
        drop(claim);
        let unseen = daemon.get(&why_route(&disk.device));
        assert_eq!(
            (&unseen["in_use"], &unseen["complete"]),
            (&json!(true), &json!(false)),
            "{unseen}"
        );
        receiver.recv(&mut [0]).unwrap();
        expect(&[]);
    });
}

#[test]
fn symlinks_are_followed_but_never_into_a_hung_filesystem() {
    let sandbox = Sandbox::enter();
    let daemon = Daemon::start(&sandbox, &[]);
    let [volume, hung] = ["data/kubelet/volume", "hung"].map(|name| sandbox.path(name));
    mounts::tmpfs(&volume);
    let server = Fuse::mount(&hung);
    let links = [
        ("../data/kubelet", "lib/kubelet"),
        ("lib/kubelet/../kubelet", "twice"),
        ("hung/dir", "in"),
        ("o", "o"),
    ];
    sandbox.dir("lib");
    links.iter().for_each(|(link, name)| symlink(link, sandbox.path(name)).unwrap());
    for path in ["lib/kubelet/volume", "twice/volume"] {
        let answer = why(&daemon, &sandbox.path(path));
        assert_eq!(
            (&answer["mount"]["target"], &answer["resolved"]),
            (&json!(volume), &json!(volume))
        );
    }
    assert_eq!(why(&daemon, &sandbox.path("in/inner"))["exists"], true);
    assert_eq!(daemon.get(&why_route(&sandbox.path("o")))["complete"], false);
    let text = sandbox.stdout(&["why", "/no/such/path"]);
    assert!(text.starts_with("/no/such/path does not exist.\n\nNo change to it is remembered."));

    server.withhold_answers();
    for _ in 0..3 {
        let answer = daemon.get(&why_route(&sandbox.path("in/inner")));
        assert_eq!(
            [&answer["mount"]["target"], &answer["health"]],
            [&json!(hung), &json!("unresponsive")]
        );
        assert_eq!([&answer["exists"], &answer["complete"]], [&json!(null), &json!(false)]);
    }
    assert_eq!(server.withheld(), 1);
}

#[test]
fn a_covered_mount_is_explained() {
    let sandbox = Sandbox::enter();
    let [outer, inner] = ["outer", "outer/inner"].map(|name| sandbox.path(name));
    [&inner, &outer, &outer].into_iter().for_each(mounts::tmpfs);
    for path in [&outer, &inner] {
        assert_eq!(why_alone(&sandbox, &[path])["covered"][0]["target"], **path);
        assert!(sandbox.stdout(&["why", path]).contains("Covered"));
    }
}

#[test]
fn at_its_deadline_it_gives_what_it_has_found() {
    let sandbox = Sandbox::enter();
    let daemon = Daemon::start(&sandbox, &[]);
    let nested = faults::Nested::new(sandbox.path("outer"), sandbox.path("inner"));
    let holder = Running::start(Command::new("sleep").arg("600").current_dir(&nested.inner));
    mounts::tmpfs(sandbox.path("inner/child"));
    let answer: Value =
        serde_json::from_str(&sandbox.stdout(&["why", "--json", "--timeout=1ms", &nested.inner]))
            .unwrap();
    assert_eq!(
        (&answer["complete"], &answer["holders"][0]["kind"]),
        (&json!(false), &json!("child_mount")),
        "{answer}"
    );
    assert!(answer["unchecked"].to_string().contains("ran out of time"), "{answer}");
    assert_eq!(why(&daemon, &nested.inner)["holders"][1]["pid"], holder.pid());
}

#[test]
fn a_plain_user_is_told_what_is_hidden_and_that_the_daemon_was_not_used() {
    let sandbox = Sandbox::enter();
    let _daemon = Daemon::start(&sandbox, &[]);
    let target = sandbox.path("volume");
    let program = sandbox.path("mountscope");
    mounts::tmpfs(&target);
    let _holder = Running::start(Command::new("sleep").arg("600").current_dir(&target));
    run(&["cp", binary().to_str().unwrap(), &program]);
    for (words, code) in [(&["why", &target][..], 0), (&["doctor"], 33)] {
        let mut command = Command::new("setpriv");
        command.args(["--reuid=65534", "--regid=65534", "--clear-groups", &program]).args(words);
        let output = command.env("MOUNTSCOPE_SOCKET", sandbox.socket()).output().unwrap();
        let [text, notes] =
            [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        assert!(text.contains("run this as root") && !text.contains("Nothing holds"), "{text}");
        assert!(notes.contains("working without it") && notes.contains("root"), "{notes}");
        assert_eq!(output.status.code(), Some(code), "{text}");
    }
}

#[test]
fn a_container_is_looked_into_by_its_pid_its_namespace_or_its_pod() {
    let sandbox = Sandbox::enter();
    let logs = name_the_pod(&sandbox);
    let _daemon = Daemon::start(&sandbox, &["--pod-logs", &logs]);
    let volume = sandbox.path(&format!("kubelet/pods/{POD}/volumes/kubernetes.io~csi/pvc-1/mount"));
    let mut server = Fuse::mount(&volume);
    let container = Container::runc(&sandbox, &[(&volume, "/data")]);
    let cgroup = Cgroup::of_pod(POD);
    cgroup.add(container.pid);
    let pid = container.pid.to_string();
    let namespace = format!("/proc/{}/ns/mnt", container.pid);
    let through_procfs = format!("/proc/{pid}/root/data");
    let ways =
        [&["--pid", &pid, "/data"][..], &["--mount-ns", &namespace, "/data"], &[&through_procfs]];
    for way in ways {
        let answer = why_alone(&sandbox, way);
        assert_eq!(
            [&answer["mount"]["target"], &answer["health"]],
            ["/data", "ok"],
            "{way:?}: {answer}"
        );
        assert!(list(&answer["elsewhere"]).iter().any(|copy| copy["target"] == volume), "{answer}");
    }
    assert!(sandbox.stdout(&["list", "--mount-ns", &namespace]).contains("/data"));

    server.die();
    drop(server);
    let _server = Fuse::mount(&volume);
    assert_eq!(why_alone(&sandbox, ways[0])["health"], "disconnected");
    let of_pod = why_alone(&sandbox, &["--pod", "shop/db-0"]);
    assert_eq!(
        [&of_pod["volumes"][0]["mount"]["target"], &of_pod["volumes"][0]["health"]],
        [&*volume, "ok"]
    );
    assert_eq!(of_pod["findings"][0]["kind"], "disconnected", "{of_pod}");
    for wrong in [&["why", "--pod", "shop/nobody"][..], &["why", "--pid", "4194304", "/"]] {
        assert_eq!(sandbox.run(wrong).status.code(), Some(1));
    }
}
