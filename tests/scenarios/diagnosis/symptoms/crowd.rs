//! Among a thousand threads, a hundred wait on five hung mounts in ten kinds of call.
//!
//! They run in a process of their own, which is this program once more. Each has used another of the mounts before, so
//! that its stack has misleading pointers.

use std::{
    collections::BTreeMap,
    env,
    fs::{self, File},
    io::{self, BufRead, BufReader, Read, Write},
    os::unix::fs::{FileExt, PermissionsExt},
    process::{Command, Stdio},
    sync::Barrier,
    thread,
    time::Duration,
};

use mountscope_tests::{
    Sandbox, eventually,
    faults::{self, Frozen},
    fuse::{Fuse, LOG},
    sys,
};
use rustix::fs::{self as raw, FlockOperation};

use super::answer;
use crate::diagnosis::support::{Running, list};

const ROOT: &str = "SCENARIO_CROWD_ROOT";
const FUSE_MOUNTS: [&str; 3] = ["fuse0", "fuse1", "fuse2"];
const DISKS: [&str; 2] = ["ext4", "xfs"];
const ON_FUSE: [&str; 10] =
    ["stat", "statfs", "open", "read", "write", "getdents", "fstat", "close", "fault", "readlink"];
const ON_DISKS: [&str; 10] = [
    "create", "write", "mkdir", "chmod", "unlink", "rename", "truncate", "fault", "symlink",
    "utimes",
];
const IDLE_THREADS: usize = 900;

#[scenario(Needs(Symptoms), Matrix)]
fn each_waiting_thread_is_named_with_its_mount_and_no_idle_one_is() {
    if let Ok(root) = env::var(ROOT) {
        return be_the_crowd(&root);
    }
    let sandbox = Sandbox::enter();
    let _disks = DISKS.map(|fstype| faults::mounted(fstype, &sandbox.path(fstype), "defaults"));
    let servers = FUSE_MOUNTS.map(|name| Fuse::mount(sandbox.path(name)));
    let own_name =
        std::any::type_name_of_val(&each_waiting_thread_is_named_with_its_mount_and_no_idle_one_is);
    let mut command = Command::new(env::current_exe().unwrap());
    command
        .args(["--exact", "--nocapture", own_name.split_once("::").unwrap().1])
        .env(ROOT, sandbox.root());
    let mut crowd = Running(
        command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap(),
    );
    // These are dropped in reverse, and the servers must end before the crowd is waited for.
    let servers = Vec::from(servers);
    let mut expected = BTreeMap::<u64, String>::new();
    for line in BufReader::new(crowd.0.stderr.take().unwrap()).lines().take(100) {
        let line = line.unwrap();
        let (tid, what) = line.split_once(' ').unwrap_or_else(|| panic!("{line}"));
        expected.insert(tid.parse().unwrap_or_else(|_| panic!("{line}")), what.to_owned());
    }
    let _frozen = DISKS.map(|name| Frozen::new(&sandbox.path(name)));
    servers.iter().for_each(Fuse::withhold_answers);
    crowd.0.stdin.as_mut().unwrap().write_all(b"\n").unwrap();

    let of_crowd = |longer: &str| {
        let blocked = answer(&sandbox, &["blocked", "--longer", longer]);
        println!(
            "{} threads are listed, with {} unchecked",
            list(&blocked["tasks"]).len(),
            blocked["unchecked"]
        );
        Vec::from_iter(
            list(&blocked["tasks"])
                .iter()
                .filter(|task| task["process"]["pid"] == crowd.pid())
                .cloned(),
        )
    };
    eventually("the waits to have lasted", || (of_crowd("3s").len() >= 50).then_some(()));
    let mut named = 0;
    for task in of_crowd("1s") {
        let what = expected.remove(&task["process"]["tid"].as_u64().unwrap());
        let what = what.unwrap_or_else(|| panic!("an idle thread is blamed: {task}"));
        let is_right = task["target"] == sandbox.path(what.split(' ').next().unwrap());
        assert!(is_right || task["certain"] == false, "{what}: {task}");
        named += usize::from(is_right);
    }
    let _ = writeln!(io::stderr(), "{named} of 100 waiting threads are named rightly");
    assert!(named >= 95, "only {named} are named rightly, and these not at all: {expected:?}");
}

/// Prints the id, the mount and the call of each thread that is to wait, and lets them go at the first input.
fn be_the_crowd(root: &str) {
    let go = Barrier::new(101);
    let lock = File::create(format!("{root}/ext4/lock")).unwrap();
    raw::flock(&lock, FlockOperation::LockExclusive).unwrap();
    let fifo = format!("{root}/ext4/fifo");
    raw::mkfifoat(raw::CWD, &fifo, raw::Mode::RWXU).unwrap();
    let (pipe, _writer) = io::pipe().unwrap();
    let mounts = [&FUSE_MOUNTS[..], &DISKS].concat();
    thread::scope(|scope| {
        for index in 0..IDLE_THREADS {
            let (mounts, fifo, mut pipe) = (&mounts, &fifo, &pipe);
            let idle = move || {
                raw::statfs(format!("{root}/{}", mounts[index % mounts.len()])).unwrap();
                match index % 9 {
                    0 => _ = File::open(fifo),
                    1 => {
                        _ = raw::flock(
                            File::open(format!("{root}/ext4/lock")).unwrap(),
                            FlockOperation::LockExclusive,
                        )
                    }
                    2 | 3 => _ = pipe.read(&mut [0]),
                    4 | 5 => thread::sleep(Duration::MAX),
                    _ => loop {
                        thread::park();
                    },
                }
            };
            thread::Builder::new().stack_size(128 << 10).spawn_scoped(scope, idle).unwrap();
        }
        for index in 0..100 {
            let (mounts, go) = (&mounts, &go);
            scope.spawn(move || {
                let mount = mounts[index % 5];
                let call = if DISKS.contains(&mount) { ON_DISKS } else { ON_FUSE }[index / 10];
                let ready = || {
                    raw::statfs(format!("{root}/{}", mounts[(index + 1) % 5])).unwrap();
                    eprintln!("{} {mount} {call}", rustix::thread::gettid().as_raw_nonzero());
                    go.wait();
                };
                if DISKS.contains(&mount) {
                    wait_on_disk(&format!("{root}/{mount}/{index}"), call, ready);
                } else {
                    wait_on_fuse(&format!("{root}/{mount}"), call, ready);
                }
            });
        }
        io::stdin().read_exact(&mut [0]).unwrap();
        go.wait();
    });
}

fn wait_on_fuse(mount: &str, call: &str, ready: impl FnOnce()) {
    let path = format!("{mount}/file");
    let mut file = match call {
        "write" | "close" => File::options().write(true).open(format!("{mount}/{LOG}")).unwrap(),
        "getdents" => File::open(mount).unwrap(),
        _ => File::open(&path).unwrap(),
    };
    if call == "fault" {
        return sys::fault_in(&file, false, ready);
    }
    ready();
    match call {
        "stat" => _ = fs::metadata(&path),
        "statfs" => _ = raw::statfs(mount),
        "open" => _ = File::open(format!("{mount}/dir/inner")),
        "read" => _ = file.read_at(&mut [0], 0),
        "write" => _ = file.write(b"x"),
        "getdents" => {
            _ = raw::RawDir::new(&file, &mut [std::mem::MaybeUninit::uninit(); 512]).next()
        }
        "fstat" => _ = file.metadata(),
        "readlink" => _ = fs::read_link(format!("{mount}/link")),
        _ => drop(file),
    }
}

fn wait_on_disk(path: &str, call: &str, ready: impl FnOnce()) {
    fs::write(path, "data").unwrap();
    let mut file = File::options().read(true).write(true).open(path).unwrap();
    let new = format!("{path}.new");
    if call == "fault" {
        return sys::fault_in(&file, true, ready);
    }
    ready();
    match call {
        "create" => _ = File::create(new),
        "write" => _ = file.write(b"x"),
        "mkdir" => _ = fs::create_dir(new),
        "chmod" => _ = fs::set_permissions(path, fs::Permissions::from_mode(0o600)),
        "unlink" => _ = fs::remove_file(path),
        "rename" => _ = fs::rename(path, new),
        "truncate" => _ = file.set_len(0),
        "symlink" => _ = std::os::unix::fs::symlink("x", new),
        _ => _ = file.set_modified(std::time::UNIX_EPOCH),
    }
}
