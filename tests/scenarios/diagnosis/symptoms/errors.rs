//! `io.error`, and the findings that programs' errors make.

use std::{fs, io::Write, os::unix::fs::symlink, process::Command, time::Duration};

use mountscope_tests::{
    Daemon, Sandbox,
    container::{Cgroup, Container, alone},
    eventually, faults,
    fuse::{self, Fuse, LOG},
    mounts, processes, run, wait_until,
};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::{await_finding, holds_for, of_pod, shell, volume};
use crate::diagnosis::{
    findings::{assert_all_agree, start},
    support::{POD, assert_says, list, name_the_pod, why_alone},
};

const NOBODY: [&str; 4] = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"];

/// Runs a script, which may fail, so many times.
fn repeat(prefix: &[&str], times: usize, script: &str) {
    let script = format!("for _ in $(seq {times}); do {script}; done 2>/dev/null; true");
    run(&[prefix, &["sh", "-c", &script]].concat());
}

#[track_caller]
fn error_in(daemon: &mut Daemon, syscall: &[&str], error: &str) -> Value {
    daemon.wait_for("io.error", |event| {
        syscall.iter().any(|name| event["io_error"]["syscall"] == *name)
            && event["io_error"]["error"] == error
    })
}

fn findings(daemon: &Daemon) -> Value {
    daemon.get("/v1/findings")["findings"].clone()
}

#[scenario(Needs(Symptoms), Ci(Linux6_12), Matrix)]
fn an_error_is_charged_to_its_mount_whether_its_call_names_a_descriptor_or_a_path() {
    let sandbox = Sandbox::enter();
    let target = of_pod(&sandbox, "bucket");
    let server = Fuse::mount(&target);
    let mut daemon = Daemon::start(&sandbox, &["--pod-logs", &name_the_pod(&sandbox)]);
    let link = sandbox.path("link");
    symlink(format!("{target}/dir"), &link).unwrap();
    #[rustfmt::skip]
    let cases: [(_, _, _, _, &[&str], _); 4] = [
        (fuse::READ, libc::EIO, "EIO", format!("dd if={target}/file"), &["read"], format!("{target}/file")),
        (fuse::FLUSH, libc::EDQUOT, "EDQUOT", format!("dd count=0 conv=notrunc of={target}/{LOG}"),
            &["close"], format!("{target}/{LOG}")),
        (fuse::LOOKUP, libc::EUCLEAN, "EUCLEAN", format!("cd {target}; cat dir"), &["openat"], format!("{target}/dir")),
        (fuse::LOOKUP, libc::EBADMSG, "EBADMSG", format!("mkdir {link}/new"),
            &["mkdir", "mkdirat"], format!("{link}/new")),
    ];
    for (opcode, errno, name, script, syscall, path) in cases {
        server.fail(opcode, errno);
        repeat(&[], 1, &script);
        let event = error_in(&mut daemon, syscall, name);
        let facts = &event["io_error"];
        assert_eq!([&facts["target"], &facts["path"]], [&target, &path]);
        assert_eq!([&event["pod"]["name"], &event["volume"]["name"]], ["db-0", "bucket"]);
        assert!(script.contains(event["process"]["comm"].as_str().unwrap()), "{event}");
    }
    assert_eq!(findings(&daemon), json!([]), "a stray error is only an event");
    assert!(!daemon.log().contains("fexit failed"), "{}", daemon.log());
}

#[test]
fn a_volume_whose_reads_fail_has_io_errors_with_its_processes_in_every_view() {
    alone(|| {
        let sandbox = Sandbox::enter();
        name_the_pod(&sandbox);
        let target = of_pod(&sandbox, "bucket");
        let server = Fuse::mount(&target);
        let container = Container::runc(&sandbox, &[(&target, "/bucket")]);
        let cgroup = Cgroup::of_pod_in_events(POD);
        let mut daemon = start(&sandbox);
        server.fail(fuse::READ, libc::EIO);
        let script = "while :; do head /bucket/file; sleep 0.1; done";
        let mut reader =
            shell(&format!("read -r go; exec nsenter -t {} -m -r sh -c '{script}'", container.pid));
        cgroup.add(reader.pid());
        reader.0.stdin.as_mut().unwrap().write_all(b"\n").unwrap();

        let finding =
            assert_all_agree(&sandbox, &daemon, &json!([["io_errors", [target], ["/bucket"]]]))
                .remove(0);
        assert_says(&finding, "EIO");
        let program = &finding["errors"][0];
        assert_eq!(
            [&program["process"]["comm"], &program["pod"]["name"], &program["path"]],
            ["head", "db-0", "/bucket/file"]
        );
        for socket in [sandbox.socket().to_str().unwrap(), "/nowhere"] {
            assert_eq!(why_alone(&sandbox, &["--socket", socket, &target])["health"], "io_errors");
        }
        assert!(volume(&sandbox, &target)["errors"]["EIO"].as_u64() >= Some(5));

        server.fail(fuse::LOOKUP, libc::EUCLEAN);
        assert_eq!(error_in(&mut daemon, &["openat"], "EUCLEAN")["io_error"]["target"], target);
    });
}

#[test]
fn an_error_is_charged_without_a_lookup_in_a_failed_filesystem_unless_its_path_has_a_symlink() {
    let sandbox = Sandbox::enter();
    let [target, bucket] = ["disk", "bucket"].map(|name| sandbox.path(name));
    let server = Fuse::mount(&bucket);
    let disk = faults::mounted("ext4", &target, "rw");
    fs::create_dir(format!("{target}/dir")).unwrap();
    symlink(&bucket, format!("{target}/link")).unwrap();
    // After a new mount, the kernel has cached these two names, and not what is in the directory.
    mounts::unmount(&target);
    run(&["mount", "-o", "errors=remount-ro", &disk.device, &target]);
    run(&["stat", &format!("{target}/dir"), &format!("{target}/link")]);
    let mut daemon = Daemon::start(&sandbox, &[]);
    // ext4 logs each lookup that fails, with the name of its program.
    let origin = format!("(device {})", disk.device.trim_start_matches("/dev/"));
    let failed_lookups = || {
        ["comm cat", "comm mountscope"].map(|program| {
            let log = run(&["dmesg"]);
            log.lines().filter(|line| line.contains(&origin) && line.contains(program)).count()
        })
    };
    let [by_cat, by_daemon] = failed_lookups();
    let mut charged_for_reading = |name: &str| {
        let path = format!("{target}/{name}");
        repeat(&[], 1, &format!("cat {path}"));
        let event = daemon.wait_for("io.error", |event| event["io_error"]["path"] == path);
        event["io_error"]["target"].clone()
    };

    fs::write(disk.image(), "").unwrap();
    assert_eq!(charged_for_reading("dir/file"), target);
    let after = failed_lookups();
    assert!(after[0] > by_cat && after[1] <= by_daemon, "{after:?}");
    server.fail(fuse::LOOKUP, libc::EIO);
    assert_eq!(charged_for_reading("link/file"), bucket);
}

#[scenario(Needs(Symptoms), Matrix)]
fn the_errors_of_a_filesystem_that_has_gone_are_charged_neither_to_its_parent_nor_to_its_successor()
{
    let sandbox = Sandbox::enter();
    let parent = sandbox.path("parent");
    let _disk = faults::mounted("ext4", &parent, "rw");
    run(&["mount", "--make-shared", &parent]);
    let [gone, repaired] = ["gone", "repaired"].map(|name| format!("{parent}/{name}"));
    let disks = [&gone, &repaired].map(|target| faults::mounted("ext4", target, "rw"));
    let script = "touch $0/ready; exec sleep infinity";
    let follower =
        shell(&format!("exec unshare --mount --propagation slave sh -c '{script}' {parent}"));
    wait_until("its namespace", || fs::exists(format!("{parent}/ready")).unwrap());
    let mut daemon = Daemon::start(&sandbox, &[]);

    // The daemon then learns of the errors and of the changes together.
    processes::stop(daemon.pid());
    let mut file = fs::File::create(format!("{repaired}/file")).unwrap();
    for target in [&gone, &repaired] {
        faults::shut_down(target);
        let script = format!("touch {target}/new");
        repeat(&[], 5, &script);
        repeat(&["nsenter", "--mount", "--target", &follower.pid().to_string()], 5, &script);
    }
    (0..5).for_each(|_| assert!(file.write(b"more").is_err()));
    drop(file);
    [&gone, &repaired].into_iter().for_each(mounts::unmount);
    run(&["mount", &disks[1].device, &repaired]);
    let fresh = sandbox.dir("fresh");
    let server = Fuse::mount(&fresh);
    server.fail(fuse::LOOKUP, libc::EUCLEAN);
    repeat(&[], 1, &format!("cat {fresh}/file"));
    daemon.signal(Signal::SIGCONT);

    assert_eq!(error_in(&mut daemon, &["openat"], "EUCLEAN")["io_error"]["target"], fresh);
    let others = daemon.events_of("io.error").into_iter();
    let others = others.filter(|event| event["io_error"]["target"] != fresh);
    assert_eq!(Vec::from_iter(others), [] as [Value; 0]);
    assert_eq!(findings(&daemon), json!([]));
}

#[test]
fn a_server_is_not_blamed_for_the_place_that_one_of_its_symlinks_leads_to() {
    let sandbox = Sandbox::enter();
    let [source, served, read_only, bucket] =
        ["source", "served", "read-only", "bucket"].map(|name| sandbox.dir(name));
    run(&["mount", "-t", "tmpfs", "-o", "ro", "memory", &read_only]);
    let server = Fuse::mount(&bucket);
    server.fail(fuse::LOOKUP, libc::EIO);
    symlink(&read_only, format!("{source}/read-only")).unwrap();
    symlink(&bucket, format!("{source}/bucket")).unwrap();
    let mut daemon = Daemon::start(&sandbox, &[]);
    // After a refusal the server is asked for the symlink. After an I/O error the kernel's cache must have it.
    for (seconds, link, error) in [(0, "read-only", "EROFS"), (600, "bucket", "EIO")] {
        let options = format!("entry_timeout={seconds},attr_timeout={seconds}");
        run(&["bindfs", "-o", &options, &source, &served]);
        repeat(&[], 5, &format!("touch {served}/{link}/new"));
        let marker = format!("{bucket}/{error}");
        repeat(&[], 1, &format!("cat {marker}"));
        daemon.wait_for("io.error", |event| event["io_error"]["path"] == marker);
        run(&["umount", "--lazy", &served]);
    }
    let events = daemon.events_of("io.error");
    assert!(events.iter().all(|event| event["io_error"]["target"] == bucket), "{events:?}");
    assert!(events.iter().any(|event| event["process"]["comm"] == "touch"), "{events:?}");
}

#[test]
fn a_flood_is_counted_whole_in_a_few_events() {
    let sandbox = Sandbox::enter();
    let target = sandbox.path("bucket");
    let server = Fuse::mount(&target);
    let mut daemon = Daemon::start(&sandbox, &[]);
    server.fail(fuse::LOOKUP, libc::EIO);
    (0..20_000)
        .for_each(|number| assert!(fs::File::open(format!("{target}/{}", number % 5000)).is_err()));
    let counts = |daemon: &mut Daemon| {
        Vec::from_iter(
            daemon
                .events_of("io.error")
                .iter()
                .map(|event| event["io_error"]["count"].as_u64().unwrap()),
        )
    };
    wait_until("every error", || counts(&mut daemon).iter().sum::<u64>() >= 20_000);
    let counts = counts(&mut daemon);
    assert!(counts.iter().sum::<u64>() == 20_000 && counts.len() < 20, "{counts:?}");
}

#[test]
fn an_error_that_names_a_released_health_gives_that_one() {
    let sandbox = Sandbox::enter();
    let daemon = Daemon::start(&sandbox, &[]);
    for (errno, kind) in
        [(libc::ENOSPC, "full"), (libc::EDQUOT, "full"), (libc::EROFS, "read_only")]
    {
        let target = sandbox.path(&errno.to_string());
        let server = Fuse::mount(&target);
        server.fail(fuse::WRITE, errno);
        repeat(&[], 5, &format!("echo >>{target}/{LOG}"));
        await_finding(&daemon, kind, &target);
        drop(server);
        wait_until("the finding to go with its filesystem", || findings(&daemon) == json!([]));
    }
}

#[test]
fn a_subvolume_at_its_quota_is_full_and_its_neighbour_is_not() {
    let sandbox = Sandbox::enter();
    let top = sandbox.path("top");
    let _disk = faults::mounted("btrfs", &top, "defaults");
    run(&["btrfs", "quota", "enable", &top]);
    let [limited, free] = ["limited", "free"].map(|name| {
        run(&["btrfs", "subvolume", "create", &format!("{top}/{name}")]);
        let target = sandbox.dir(name);
        mounts::bind(format!("{top}/{name}"), &target);
        target
    });
    run(&["btrfs", "qgroup", "limit", "1M", &limited]);
    let daemon = Daemon::start(&sandbox, &[]);
    repeat(&[], 6, &format!("head -c 4M /dev/zero >{limited}/file"));
    let finding = await_finding(&daemon, "full", &limited);
    assert!(!list(&finding["targets"]).contains(&json!(free)), "{finding}");
}

#[test]
fn a_failed_writeback_is_charged_to_its_filesystem() {
    let sandbox = Sandbox::enter();
    let target = sandbox.path("disk");
    let disk = faults::mounted("ext4", &target, "errors=continue");
    let mut daemon = Daemon::start(&sandbox, &[]);
    fs::write(format!("{target}/file"), vec![1; 1 << 20]).unwrap();
    faults::truncate(&disk, &target);
    let event = daemon.wait_for("io.error", |event| event["io_error"]["syscall"].is_null());
    assert_eq!([&event["io_error"]["target"], &event["process"]], [&json!(target), &Value::Null]);
}

#[test]
fn ordinary_failures_are_silent_and_one_user_raises_nothing() {
    let sandbox = Sandbox::enter();
    run(&["chmod", "a+x", sandbox.root().parent().unwrap().to_str().unwrap(), &sandbox.path("")]);
    let [disk, read_only, bucket, last] =
        ["disk", "read-only", "bucket", "last"].map(|name| sandbox.dir(name));
    let _disk = faults::mounted("ext4", &disk, "defaults");
    run(&["chmod", "777", &disk]);
    run(&["mount", "--bind", "-o", "ro", &disk, &read_only]);
    symlink(&read_only, format!("{disk}/link")).unwrap();
    symlink("/dev/full", format!("{disk}/full")).unwrap();
    let [server, marker] = [&bucket, &last].map(Fuse::mount);
    let mut daemon = Daemon::start(&sandbox, &[]);
    let of_each = format!(
        "cd {disk}; echo >full; touch {read_only}/a link/b; cat absent /proc/self/mem; cat /etc/shadow/"
    );
    repeat(&[], 10, &of_each);
    repeat(&NOBODY, 10, &format!("{of_each}; cat /etc/shadow"));
    repeat(
        &["unshare", "--mount"],
        10,
        &format!("mount -o remount,bind,ro {disk}; touch {disk}/c"),
    );
    marker.fail(fuse::READ, libc::EIO);
    assert!(fs::read(format!("{last}/file")).is_err());
    error_in(&mut daemon, &["read"], "EIO");
    let others = daemon
        .events_of("io.error")
        .into_iter()
        .filter(|event| event["io_error"]["target"] != last);
    assert_eq!(Vec::from_iter(others), [] as [Value; 0]);

    repeat(&NOBODY, 10, &format!("fallocate -l 1G {disk}/huge; rm {disk}/huge"));
    server.fail(fuse::WRITE, libc::EDQUOT);
    repeat(&NOBODY, 10, &format!("echo >>{bucket}/{LOG}"));
    error_in(&mut daemon, &["write"], "EDQUOT");
    server.fail(fuse::READ, libc::ESTALE);
    (0..10).for_each(|_| {
        assert!(
            !Command::new("head").arg(format!("{bucket}/file")).output().unwrap().status.success()
        )
    });
    assert_eq!(error_in(&mut daemon, &["read"], "ESTALE")["level"], "info");
    holds_for(Duration::from_secs(3), || assert_eq!(daemon.status()["alerts"], json!([])));
    wait_until("no finding", || findings(&daemon) == json!([]));
}

#[test]
fn one_users_failing_writes_are_no_finding_but_nobody_is_told_that_all_is_well() {
    let sandbox = Sandbox::enter();
    run(&["chmod", "a+x", sandbox.root().parent().unwrap().to_str().unwrap(), &sandbox.path("")]);
    let bucket = sandbox.dir("bucket");
    let server = Fuse::mount(&bucket);
    let mut daemon = Daemon::start(&sandbox, &[]);
    server.fail(fuse::WRITE, libc::ENOSPC);
    repeat(&NOBODY, 10, &format!("echo >>{bucket}/{LOG}"));
    error_in(&mut daemon, &["write"], "ENOSPC");
    let why = daemon.get(&format!("/v1/why?path={bucket}"));
    assert_eq!([&why["health"], &why["complete"]], [&json!("ok"), &json!(false)], "{why}");
    assert!(
        why["unchecked"].to_string().contains("10 calls of one user have failed with ENOSPC"),
        "{why}"
    );
}

#[test]
fn the_latest_error_of_a_program_is_the_one_that_is_named() {
    let sandbox = Sandbox::enter();
    let target = sandbox.dir("memory");
    run(&["mount", "-t", "tmpfs", "-o", "size=4k", "memory", &target]);
    fs::write(format!("{target}/all"), [1; 4096]).unwrap();
    let daemon = Daemon::start(&sandbox, &[]);
    repeat(&[], 1, &format!("for n in $(seq 20); do dd if=/dev/zero of={target}/$n count=1; done"));
    let program = eventually("all the errors", || {
        Some(await_finding(&daemon, "full", &target)["errors"][0].clone())
            .filter(|program| program["count"] == 20)
    });
    assert_eq!(program["path"], format!("{target}/20"));
}
