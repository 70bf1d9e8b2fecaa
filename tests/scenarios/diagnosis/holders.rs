//! `why`: what holds a mount, and where else it is mounted.

use std::{
    fs::{self, File},
    os::unix::fs::MetadataExt,
    process::{self, Command},
    thread,
};

use mountscope_tests::{
    Daemon, Sandbox, disk::Disk, fuse::Fuse, host, mounts, run, sys, wait_until,
};
use nix::sched::{CloneFlags, unshare};
use rustix::{
    io::Errno,
    mount::{MountPropagationFlags, UnmountFlags, mount_change, unmount},
};
use serde_json::{Value, json};

use super::support::{Running, Undo, list, why, why_route};

fn sleeper() -> Command {
    let mut command = Command::new("sleep");
    command.arg("600");
    command
}

/// A process that sleeps in `directory`, in a copy of this mount namespace.
fn sleeper_elsewhere(propagation: &str, directory: &str) -> Running {
    let mut command = Command::new("unshare");
    command.args(["--mount", "--propagation", propagation, "--wd", directory, "sleep", "600"]);
    let process = Running::start(&mut command);
    let comm = format!("/proc/{}/comm", process.pid());
    wait_until("the namespace", || fs::read(&comm).unwrap() == b"sleep\n");
    process
}

/// Each as its kind, pid and path.
fn holders(why: &Value) -> Vec<Value> {
    list(&why["holders"])
        .iter()
        .map(|holder| json!([holder["kind"], holder["pid"], holder["path"]]))
        .collect()
}

#[test]
fn every_kind_of_holder_is_named_and_no_bystander() {
    let sandbox = Sandbox::enter();
    let daemon = Daemon::with_executor(&sandbox);
    let disk = Disk::ext4(16);
    let target = sandbox.dir("a volume");
    let inside = |name: &str| format!("{target}/{name}");
    let beneath = Running::start(sleeper().current_dir(&target));
    disk.mount(&target);
    mounts::bind(&target, sandbox.dir("a volume too"));
    let in_bind = Running::start(sleeper().current_dir(sandbox.path("a volume too")));

    let free = why(&daemon, &target);
    assert_eq!((&free["holders"], &free["health"]), (&json!([]), &json!("ok")));
    assert_eq!(free["mounted_by"]["pid"], process::id());
    assert!(free["mounted_by"]["time"].is_string());

    for name in ["open", "mapped", "image", "swap"] {
        fs::write(inside(name), vec![0; 1 << 20]).unwrap();
    }
    run(&["cp", "/bin/sleep", &inside("sleep")]);
    let cwd = Running::start(sleeper().current_dir(&target));
    let fd = Running::start(sleeper().stdin(File::open(inside("open")).unwrap()));
    fs::remove_file(inside("open")).unwrap();
    let exe = Running::start(Command::new(inside("sleep")).arg("600"));
    mounts::tmpfs(inside("child"));
    let device = run(&["losetup", "--find", "--show", &inside("image")]);
    let _detach = Undo::with("losetup", &["--detach", &device]);
    let mut expected = vec![
        json!(["cwd", cwd.pid(), target]),
        json!(["fd", fd.pid(), inside("open (deleted)")]),
        json!(["exe", exe.pid(), inside("sleep")]),
        json!(["root", process::id(), target]),
        json!(["mmap", process::id(), inside("mapped")]),
        json!(["child_mount", null, inside("child")]),
        json!(["loop", null, inside("image")]),
    ];
    // Swap belongs to the whole machine.
    let _swap_off = host::is_guest().then(|| {
        run(&["mkswap", &inside("swap")]);
        run(&["swapon", &inside("swap")]);
        expected.push(json!(["swap", null, inside("swap")]));
        Undo::with("swapoff", &[&inside("swap")])
    });
    let ask_from_a_chroot = || {
        let mut api = daemon.api();
        unshare(CloneFlags::CLONE_FS).unwrap();
        rustix::process::chroot(&target).unwrap();
        mountscope_tests::eventually("a complete answer", || {
            Some(api.get(&why_route(&target)).expect(200)).filter(|why| why["complete"] == true)
        })
    };
    let found = holders(&sys::while_mapped(&inside("mapped"), || {
        thread::scope(|scope| scope.spawn(ask_from_a_chroot).join().unwrap())
    }));
    for holder in expected {
        assert!(found.contains(&holder), "no {holder} in {found:?}");
    }
    assert!(
        !found.iter().any(|holder| holder[1] == beneath.pid() || holder[1] == in_bind.pid()),
        "{found:?}"
    );

    let refusal = daemon.post("/v1/unmount", &json!({"target": target})).expect(422);
    assert!(refusal["error"]["message"].as_str().unwrap().contains("mountscope why"), "{refusal}");
    wait_until("the text to name the loop device", || {
        sandbox.stdout(&["why", &target]).contains(&device)
    });
}

#[test]
fn holders_are_found_without_asking_the_filesystem_and_without_a_daemon() {
    let sandbox = Sandbox::enter();
    let target = sandbox.path("fuse");
    let server = Fuse::mount(&target);
    let mut command = sleeper();
    command.current_dir(format!("{target}/dir"));
    let holder = Running::start(command.stdin(File::open(format!("{target}/file")).unwrap()));
    drop(command);
    server.stop_reading();

    let expected = [("cwd", "dir"), ("fd", "file")]
        .map(|(kind, name)| json!([kind, holder.pid(), format!("{target}/{name}")]));
    wait_until("both holders", || {
        let answer = sandbox.stdout(&["why", "--no-probe", "--json", &target]);
        holders(&serde_json::from_str(&answer).unwrap()) == expected
    });
    assert!(!server.has_unread());
}

#[test]
fn other_namespaces_keep_a_device_in_use_or_a_shared_mount_busy() {
    let sandbox = Sandbox::enter();
    let daemon = Daemon::start(&sandbox, &[]);
    let disk = Disk::ext4(16);
    let target = sandbox.dir("disk");
    mount_change(sandbox.root(), MountPropagationFlags::SHARED).unwrap();
    disk.mount(&target);
    let private = sleeper_elsewhere("private", &target);
    let slave = sleeper_elsewhere("slave", &target);

    // The unmount would propagate to the slave's copy, so only that one's holder counts.
    assert_eq!(unmount(&target, UnmountFlags::empty()), Err(Errno::BUSY));
    assert_eq!(holders(&why(&daemon, &target)), [json!(["cwd", slave.pid(), target])]);
    drop(slave);
    mounts::unmount(&target);

    let mnt_ns = fs::metadata(format!("/proc/{}/ns/mnt", private.pid())).unwrap().ino();
    for question in [&disk.device, &target] {
        let answer = why(&daemon, question);
        assert!(answer["mount"].is_null() || answer["mount"]["target"] != target, "{answer}");
        let copies = list(&answer["elsewhere"]).iter();
        let copies: Vec<_> =
            copies.map(|copy| json!([copy["mnt_ns"], copy["pid"], copy["target"]])).collect();
        assert_eq!(copies, [json!([mnt_ns, private.pid(), target])], "{question}");
    }
    drop(private);
    assert_eq!(why(&daemon, &disk.device)["elsewhere"], json!([]));
}
