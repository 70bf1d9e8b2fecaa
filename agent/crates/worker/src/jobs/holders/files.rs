//! Finds the processes that hold a mount or a device, from procfs. No server and no disk is asked
//! anything. Each holder is sent as a progress message at once, so that it counts even if the search is cut off.

use std::{
    collections::{BTreeSet, HashMap},
    fs,
};

use mountscope_model::{
    answers::holders::{Holder, HolderKind},
    event::{Text, unescape},
    table::{Dev, path},
};
use mountscope_sys::{process::share_descriptors, procfs::Procfs};
use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags, ResolveFlags, StatxFlags, statx};

use crate::{
    findings::{HolderQuery, MAX_FOUND},
    jobs::{
        channel::Channel,
        lookup::{identity, places},
        processes,
    },
    protocol::ProgressMessage,
};

type Held = BTreeSet<(HolderKind, Text)>;

/// Runs `search` on each process, with its threads that are alive, and reports what it finds. Gives the
/// processes that may not be looked at, and that have one of the mounts in their namespace.
fn search_all(
    query: &HolderQuery,
    procfs: &Procfs,
    channel: &Channel,
    mut search: impl FnMut(&[u32]) -> Held,
) -> Vec<u32> {
    let mut denied = Vec::new();
    let mut found = 0;
    for (pid, mut threads) in processes::all(procfs) {
        // A kernel thread has no program, and neither has a main thread that has exited.
        let mut is_denied = false;
        let first_alive = threads.iter().position(|thread| {
            let program = fs::read_link(format!("{thread}/exe"));
            is_denied |= program.as_ref().is_err_and(processes::is_denied);
            program.is_ok()
        });
        let has_mount = || {
            processes::mount_ids(pid).is_none_or(|mut ids| ids.any(|id| query.ids.contains(&id)))
        };
        if is_denied && rustix::process::geteuid().is_root() && has_mount() {
            denied.push(pid);
        }
        let Some(first_alive) = first_alive else { continue };
        threads.drain(..first_alive);
        for (kind, path) in search(&threads) {
            let name = processes::comm(pid);
            let cgroup = processes::cgroup(pid);
            channel.report_progress(ProgressMessage::Holder(Holder {
                kind,
                pid: Some(pid),
                name,
                path,
                cgroup,
            }));
            found += 1;
            if found >= MAX_FOUND {
                return denied;
            }
        }
    }
    denied
}

/// What a link in procfs leads to.
enum Linked {
    Sought,
    Socket(u64),
    /// A file of the kernel's own, such as an io_uring.
    Anonymous,
    Other,
}

/// Following a link holds its mount for a moment, but only while the process holds it anyway.
fn follow(link: &str, query: &HolderQuery) -> Linked {
    // With no field asked for, even another user's FUSE mount answers.
    let quietly = AtFlags::STATX_DONT_SYNC | AtFlags::NO_AUTOMOUNT;
    let Ok(status) = statx(CWD, link, quietly, StatxFlags::empty()) else {
        // An XFS that has shut down refuses statx.
        let handle = rustix::fs::open(link, OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
        let id = handle.and_then(identity::mount_id_from_procfs);
        return if id.is_ok_and(|id| query.ids.contains(&id)) {
            Linked::Sought
        } else {
            Linked::Other
        };
    };
    let on = Dev { major: status.stx_dev_major, minor: status.stx_dev_minor };
    let node = Dev { major: status.stx_rdev_major, minor: status.stx_rdev_minor };
    match FileType::from_raw_mode(status.stx_mode.into()) {
        _ if query.ids.contains(&(status.stx_mnt_id as u32)) => Linked::Sought,
        _ if query.devices.contains(&on) => Linked::Sought,
        FileType::BlockDevice if query.devices.contains(&node) => Linked::Sought,
        FileType::Socket => Linked::Socket(status.stx_ino),
        FileType::Unknown => Linked::Anonymous,
        _ => Linked::Other,
    }
}

fn held_by_link(kind: HolderKind, link: &str, query: &HolderQuery) -> Option<(HolderKind, Text)> {
    match follow(link, query) {
        Linked::Sought => Some((kind, processes::link(link).ok()?)),
        _ => None,
    }
}

/// Whether a path that procfs gives only as text is on one of the mounts. The path of something that is
/// held is in the kernel's cache, so the walk is allowed to use nothing else. If a filesystem on the way
/// would have to be asked all the same, the text is believed.
fn is_on_sought_mount(thread: u32, path: &[u8], query: &HolderQuery) -> bool {
    query.targets.iter().any(|target| path::is_at_or_under(path, target))
        && places::open_as_seen_by(thread, path, ResolveFlags::CACHED)
            .and_then(identity::mount_id)
            .map_or_else(|errno| errno == rustix::io::Errno::AGAIN, |id| query.ids.contains(&id))
}

/// The paths that Unix sockets are bound to, by their inodes, in a thread's network namespace.
fn bound_sockets(thread: u32) -> HashMap<u64, Text> {
    let socket = |line: &[u8]| {
        let (columns, path) = line.split_at(line.iter().position(|byte| *byte == b'/')?);
        let inode = str::from_utf8(columns).ok()?.split_whitespace().nth(6)?.parse().ok()?;
        Some((inode, Text::copy(path)))
    };
    let table = fs::read(format!("{thread}/net/unix")).unwrap_or_default();
    table.split(|byte| *byte == b'\n').filter_map(socket).collect()
}

/// The files that are registered with an io_uring. Its fdinfo lists them as `INDEX: PATH`.
fn registered_files(thread: u32, descriptor: u32) -> Vec<Text> {
    let is_ring = processes::link(&format!("{thread}/fd/{descriptor}"))
        .is_ok_and(|link| *link == *b"anon_inode:[io_uring]");
    let info = is_ring.then(|| fs::read(format!("{thread}/fdinfo/{descriptor}")).ok()).flatten();
    let path = |line: &[u8]| {
        let start = line.iter().position(|byte| *byte == b'/')?;
        Some(Text::copy(&unescape(&line[start..])))
    };
    info.unwrap_or_default().split(|byte| *byte == b'\n').filter_map(path).collect()
}

pub fn open_files(query: &HolderQuery, procfs: &Procfs, channel: &Channel) -> Vec<u32> {
    let mut sockets: HashMap<Option<u32>, HashMap<u64, Text>> = HashMap::new();
    search_all(query, procfs, channel, |threads| {
        let mut held = Held::new();
        held.extend(held_by_link(HolderKind::Exe, &format!("{}/exe", threads[0]), query));
        for &thread in threads {
            held.extend(held_by_link(HolderKind::Cwd, &format!("{thread}/cwd"), query));
            held.extend(held_by_link(HolderKind::Root, &format!("{thread}/root"), query));
            if thread != threads[0] && share_descriptors(threads[0], thread) {
                continue;
            }
            let is_on_mount = |path: &Text| is_on_sought_mount(thread, path, query);
            let mut network = None;
            for descriptor in procfs.numbers_in(&format!("{thread}/fd")) {
                let link = format!("{thread}/fd/{descriptor}");
                match follow(&link, query) {
                    Linked::Sought => {
                        held.extend(processes::link(&link).map(|path| (HolderKind::Fd, path)))
                    }
                    Linked::Socket(inode) => {
                        let network =
                            *network.get_or_insert_with(|| procfs.namespace(thread, "net").ok());
                        let bound = sockets.entry(network).or_insert_with(|| bound_sockets(thread));
                        let path = bound.get(&inode).cloned().filter(is_on_mount);
                        held.extend(path.map(|path| (HolderKind::Socket, path)));
                    }
                    Linked::Anonymous => {
                        let files =
                            registered_files(thread, descriptor).into_iter().filter(is_on_mount);
                        held.extend(files.map(|path| (HolderKind::IoUring, path)));
                    }
                    Linked::Other => {}
                }
            }
        }
        held
    })
}

/// Finds the processes that have a file of these mounts mapped. This is a job of its own, apart
/// from [`open_files`], because a process that is stuck in a page fault can block it.
pub fn mapped_files(query: &HolderQuery, procfs: &Procfs, channel: &Channel) -> Vec<u32> {
    search_all(query, procfs, channel, |threads| {
        let maps = fs::read(format!("{}/maps", threads[0])).unwrap_or_default();
        let mut seen = BTreeSet::new();
        let held_by_line = |line: &[u8]| {
            let (columns, file) = line.split_at(line.iter().position(|byte| *byte == b'/')?);
            let columns: Vec<&str> = str::from_utf8(columns).ok()?.split_whitespace().collect();
            let number = |digits| u64::from_str_radix(digits, 16).ok();
            let (start, end) = columns.first()?.split_once('-')?;
            let (major, minor) = columns.get(3)?.split_once(':')?;
            let dev = Dev { major: number(major)? as u32, minor: number(minor)? as u32 };
            let is_candidate = query.filesystems.contains(&dev)
                || query.targets.iter().any(|target| path::is_at_or_under(&unescape(file), target));
            let link = format!("{}/map_files/{:x}-{:x}", threads[0], number(start)?, number(end)?);
            if !is_candidate || !seen.insert(file.to_vec()) {
                return None;
            }
            held_by_link(HolderKind::Mmap, &link, query)
        };
        maps.split(|byte| *byte == b'\n').filter_map(held_by_line).collect()
    })
}

/// The machine's loop devices and swap areas, each with the path of its file or device. That path is
/// all that the kernel tells, so the daemon matches it against its table.
pub fn loops_and_swaps() -> Vec<Holder> {
    let holder = |kind, name, path| Holder { kind, pid: None, name, path, cgroup: None };
    let loops = mountscope_sys::sysfs::names("block").into_iter().filter_map(|name| {
        let file = mountscope_sys::sysfs::read(&format!("block/{name}/loop/backing_file")).ok()?;
        let file = Text::copy(file.trim_ascii_end());
        Some(holder(HolderKind::Loop, Some(format!("/dev/{name}").into()), file))
    });
    let swaps = fs::read("swaps").unwrap_or_default();
    let swaps = swaps.split(|byte| *byte == b'\n').filter(|line| line.starts_with(b"/"));
    let swaps = swaps.filter_map(|line| line.split(u8::is_ascii_whitespace).next());
    loops
        .chain(swaps.map(|file| holder(HolderKind::Swap, None, Text::copy(&unescape(file)))))
        .collect()
}
