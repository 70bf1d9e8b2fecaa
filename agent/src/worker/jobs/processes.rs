//! Lists processes and their mount namespaces, from procfs alone.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    io::{self, BufRead, BufReader, Read},
    os::unix::{ffi::OsStringExt, fs::FileExt},
};

use crate::{
    event::{Process, Syscall, Text},
    sys::procfs::Procfs,
    table::path::PATH_MAX,
    worker::{
        findings::{Namespaces, SleepingCall, Viewpoint},
        protocol::WORKER_NAME,
    },
};

/// The most mountinfo that one answer carries. A message from a worker can be twice that.
const MOST_MOUNTINFO_BYTES: usize = 7 << 20;

/// Lists every other process, with the ids of its threads. procfs has a top-level directory for
/// each thread, although it does not list them.
pub fn all(procfs: &Procfs) -> impl Iterator<Item = (u32, Vec<u32>)> {
    let own = procfs.own_pid();
    let others = procfs.numbers_in(".").into_iter().filter(move |pid| Some(*pid) != own);
    others.map(|pid| (pid, procfs.numbers_in(&format!("{pid}/task"))))
}

fn threads(procfs: &Procfs) -> impl Iterator<Item = (u32, u32)> {
    all(procfs).flat_map(|(pid, threads)| threads.into_iter().map(move |thread| (pid, thread)))
}

pub fn comm(pid: u32) -> Option<Text> {
    fs::read(format!("{pid}/comm")).ok().map(|comm| Text::copy(comm.trim_ascii_end()))
}

/// The process's cgroup. With several hierarchies it is the longest path, which names the most.
pub fn cgroup(pid: u32) -> Option<Text> {
    let lines = fs::read(format!("{pid}/cgroup")).ok()?;
    let paths = lines
        .split(|byte| *byte == b'\n')
        .filter_map(|line| line.splitn(3, |it| *it == b':').nth(2));
    paths.max_by_key(|path| path.len()).map(Text::copy)
}

pub fn link(path: &str) -> io::Result<Text> {
    Ok(fs::read_link(path)?.into_os_string().into_vec().into())
}

pub fn is_denied(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::PermissionDenied
}

/// Finds a thread in each of the other mount namespaces. mountinfo shows only the mounts below a
/// thread's root, so there is one for each root in a namespace.
pub fn namespaces(procfs: &Procfs) -> Namespaces {
    let home = procfs.namespace("self", "mnt").ok();
    let (mut seen, mut denied, mut viewpoints) = (BTreeSet::new(), BTreeSet::new(), Vec::new());
    for (pid, thread) in threads(procfs) {
        let mnt_ns = procfs.namespace(thread, "mnt");
        denied.extend(mnt_ns.as_ref().err().filter(|error| is_denied(error)).map(|_| pid));
        let Some(mnt_ns) = mnt_ns.ok().filter(|ns| Some(*ns) != home) else { continue };
        let Ok(root) = link(&format!("{thread}/root")) else { continue };
        // A kernel thread has no program. It is no container, and its root may show no mount at all.
        let key = (mnt_ns, root.clone());
        if !seen.contains(&key) && link(&format!("{thread}/exe")).is_ok() && seen.insert(key) {
            let ticks = procfs.stat_column(pid, 22).and_then(|ticks| ticks.parse::<u64>().ok());
            let started =
                ticks.map(|it| it * (1_000_000_000 / rustix::param::clock_ticks_per_second()));
            let (name, cgroup) = (comm(pid), cgroup(pid));
            viewpoints.push(Viewpoint {
                mnt_ns,
                pid,
                thread,
                root,
                name,
                cgroup,
                started,
                is_inits: false,
            });
        }
    }
    // Even root may not look at every process. Anyone may read its mountinfo though, and a mount's id is
    // unique. So the first id tells whether its namespace is one that is seen through another process.
    let first_id = |thread: u32| mount_ids(thread)?.next();
    let (inits, mut known) = (first_id(1), BTreeSet::from([procfs.own_pid().and_then(first_id)]));
    for viewpoint in &mut viewpoints {
        let id = first_id(viewpoint.thread);
        viewpoint.is_inits = id.is_some() && id == inits;
        known.insert(id);
    }
    denied.retain(|pid| first_id(*pid).is_none_or(|id| !known.contains(&Some(id))));
    Namespaces { viewpoints, denied: Vec::from_iter(denied) }
}

/// The ids of the mounts that a thread sees. The file is read only as far as they are taken.
pub fn mount_ids(thread: u32) -> Option<impl Iterator<Item = u32>> {
    let lines =
        BufReader::with_capacity(512, File::open(format!("{thread}/mountinfo")).ok()?).split(b'\n');
    let id =
        |line: Vec<u8>| str::from_utf8(line.split(|byte| *byte == b' ').next()?).ok()?.parse().ok();
    Some(lines.map_while(Result::ok).filter_map(id))
}

/// Reads the mountinfo of as many of the threads as fit in one answer, and always of the first. A thread
/// that has exited gives no lines, and one whose mountinfo cannot be had in full gives `None`.
pub fn mountinfo(threads: &[u32]) -> Vec<Option<Text>> {
    let (mut texts, mut total) = (Vec::new(), 0);
    for thread in threads {
        let mut text = Vec::with_capacity(8192);
        let file = File::open(format!("{thread}/mountinfo"));
        let read = file.and_then(|it| it.take(MOST_MOUNTINFO_BYTES as u64).read_to_end(&mut text));
        total += text.len();
        let is_whole = read.map_or_else(|error| !is_denied(&error), |it| it < MOST_MOUNTINFO_BYTES);
        texts.push(is_whole.then(|| text.into()));
        if total >= MOST_MOUNTINFO_BYTES / 4 {
            break;
        }
    }
    texts
}

/// Finds the threads that are asleep in a mount call, or in the teardown that follows one.
pub fn sleeping_calls(procfs: &Procfs) -> Vec<SleepingCall> {
    threads(procfs).filter_map(|(pid, thread)| sleeping_call(pid, thread, procfs)).collect()
}

fn sleeping_call(pid: u32, thread: u32, procfs: &Procfs) -> Option<SleepingCall> {
    // The line is `running`, or the syscall's number followed by its arguments in hexadecimal.
    let line = procfs.line(&format!("{thread}/syscall")).ok()?;
    let mut words = line.split(' ');
    let (syscall, target_argument) = match words.next()?.parse().ok()? {
        libc::SYS_mount => (Syscall::Mount, Some(1)),
        libc::SYS_umount2 => (Syscall::Umount2, Some(0)),
        libc::SYS_move_mount => (Syscall::MoveMount, Some(3)),
        libc::SYS_mount_setattr => (Syscall::MountSetattr, Some(1)),
        libc::SYS_open_tree => (Syscall::OpenTree, Some(1)),
        libc::SYS_pivot_root => (Syscall::PivotRoot, Some(0)),
        libc::SYS_fsconfig => (Syscall::Fsconfig, None),
        _ => return None,
    };
    let name = comm(pid);
    let is_our_probe =
        syscall == Syscall::OpenTree && name.as_deref() == Some(WORKER_NAME.to_bytes());
    // A thread that a debugger or a signal has stopped shows the syscall that it was in, too.
    if is_our_probe || !procfs.is_asleep(thread) {
        return None;
    }
    let status = procfs.line(&format!("{thread}/status")).ok()?;
    let sleeps = status.lines().find_map(|line| line.strip_prefix("voluntary_ctxt_switches:"));
    let address = target_argument.and_then(|index| words.nth(index)?.strip_prefix("0x"));
    let address = address.and_then(|digits| u64::from_str_radix(digits, 16).ok());
    Some(SleepingCall {
        process: Process {
            pid: Some(pid),
            tid: Some(thread),
            comm: name,
            cgroup: cgroup(pid),
            ..Process::default()
        },
        syscall,
        target: address.and_then(|address| string_at(thread, address)),
        mnt_ns: procfs.namespace(thread, "mnt").ok()?,
        sleeps: sleeps?.trim().parse().ok()?,
    })
}

fn string_at(thread: u32, address: u64) -> Option<Text> {
    let mut bytes = vec![0; PATH_MAX];
    let length = File::open(format!("{thread}/mem")).ok()?.read_at(&mut bytes, address).ok()?;
    let text = std::ffi::CStr::from_bytes_until_nul(&bytes[..length]).ok()?.to_bytes();
    (!text.is_empty()).then(|| Text::copy(text))
}

/// Whether any thread is asleep in an RPC, or on something that may itself wait for one.
pub fn any_waits_for_rpc(procfs: &Procfs) -> bool {
    let waits = |thread: u32| {
        fs::read_to_string(format!("{thread}/wchan")).is_ok_and(|function| {
            ["rpc_wait", "nfs", "folio_wait", "wait_on_page"]
                .iter()
                .any(|start| function.starts_with(start))
        })
    };
    threads(procfs).any(|(_, thread)| waits(thread))
}
