//! Finds what holds a mount, from procfs and sysfs alone. No filesystem is asked anything.

use std::{
    collections::{BTreeSet, HashMap},
    fs,
    os::unix::ffi::OsStringExt,
};

use rustix::fs::{AtFlags, CWD, StatxFlags, statx};

use crate::{
    event::{Text, unescape},
    table::{Mount, mountinfo, path},
    worker::findings::{Holder, HolderKind, MountElsewhere, Wanted},
};

const MOST_FOUND: usize = 1000;

fn numbered(directory: &str) -> impl Iterator<Item = u32> + use<> {
    fs::read_dir(directory)
        .into_iter()
        .flatten()
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
}

/// Lists every other process, with the ids of its threads. procfs has a top-level directory for
/// each thread, although it does not list them.
fn processes() -> impl Iterator<Item = (u32, Vec<u32>)> {
    let others = numbered(".").filter(|pid| *pid != std::process::id());
    others.map(|pid| (pid, numbered(&format!("{pid}/task")).collect()))
}

/// Picks a thread through which procfs shows the process's files and memory. The main thread no
/// longer does once it has exited.
fn live_thread(threads: &[u32]) -> Option<u32> {
    threads.iter().copied().find(|tid| fs::read_link(format!("{tid}/exe")).is_ok())
}

fn comm(pid: u32) -> Option<Text> {
    fs::read(format!("{pid}/comm")).ok().map(|comm| Text::copy(comm.trim_ascii_end()))
}

/// The text of a link in procfs, if it leads into one of the mounts.
///
/// Text alone cannot tell a mount from what it covers, so the link is then followed. That holds
/// the mount for a moment, but only if the process holds it anyway.
fn leads_into(link: &str, mounts: &[(u32, Text)]) -> Option<Text> {
    let text = fs::read_link(link).ok()?.into_os_string().into_vec();
    mounts.iter().find(|(_, target)| {
        path::is_at_or_under(text.strip_suffix(b" (deleted)").unwrap_or(&text), target)
    })?;
    let id =
        statx(CWD, link, AtFlags::STATX_DONT_SYNC | AtFlags::NO_AUTOMOUNT, StatxFlags::empty())
            .map(|status| status.stx_mnt_id);
    id.map_or(true, |id| mounts.iter().any(|(wanted, _)| u64::from(*wanted) == id))
        .then(|| text.into())
}

/// Finds the processes that have a link in procfs that leads into one of the mounts. `links_of` is
/// given a live thread of a process and all its threads, and lists the links to check. Links of one
/// kind to one path are reported once.
fn by_links(
    mounts: &[(u32, Text)],
    links_of: impl Fn(u32, &[u32]) -> Vec<(HolderKind, String)>,
) -> Vec<Holder> {
    let holders_in = |(pid, threads): (u32, Vec<u32>)| {
        let held: BTreeSet<(HolderKind, Text)> = live_thread(&threads)
            .into_iter()
            .flat_map(|live| links_of(live, &threads))
            .filter_map(|(kind, link)| Some((kind, leads_into(&link, mounts)?)))
            .collect();
        held.into_iter().map(move |(kind, path)| Holder {
            kind,
            pid: Some(pid),
            name: comm(pid),
            path,
        })
    };
    processes().flat_map(holders_in).take(MOST_FOUND).collect()
}

pub fn open_files(mounts: &[(u32, Text)]) -> Vec<Holder> {
    let mut holders = by_links(mounts, |pid, threads| {
        let directories = threads.iter().flat_map(|thread| {
            [
                (HolderKind::Cwd, format!("{thread}/cwd")),
                (HolderKind::Root, format!("{thread}/root")),
            ]
        });
        let files =
            numbered(&format!("{pid}/fd")).map(|fd| (HolderKind::Fd, format!("{pid}/fd/{fd}")));
        directories.chain([(HolderKind::Exe, format!("{pid}/exe"))]).chain(files).collect()
    });
    // Loop devices and swap files can be matched only by the text of their paths. The daemon checks
    // them against its table.
    let is_inside =
        |file: &Text| mounts.iter().any(|(_, target)| path::is_at_or_under(file, target));
    for device in fs::read_dir("/sys/block").into_iter().flatten().flatten() {
        let file = fs::read(device.path().join("loop/backing_file"))
            .ok()
            .map(|file| Text::copy(file.trim_ascii_end()))
            .filter(is_inside);
        let name = Text::from(format!("/dev/{}", device.file_name().display()));
        holders.extend(file.map(|file| Holder {
            kind: HolderKind::Loop,
            pid: None,
            name: Some(name),
            path: file,
        }));
    }
    let swaps = fs::read("swaps").unwrap_or_default();
    let files = swaps
        .split(|byte| *byte == b'\n')
        .skip(1)
        .filter_map(|line| line.split(u8::is_ascii_whitespace).next())
        .map(|file| Text::copy(&unescape(file)));
    holders.extend(files.filter(is_inside).map(|file| Holder {
        kind: HolderKind::Swap,
        pid: None,
        name: None,
        path: file,
    }));
    holders
}

/// Finds the processes that have a file of these mounts mapped. This is a job of its own, apart
/// from [`open_files`], because a process that is stuck in a page fault can block it.
pub fn mapped_files(mounts: &[(u32, Text)]) -> Vec<Holder> {
    by_links(mounts, |pid, _| {
        let (maps, mut seen) =
            (fs::read(format!("{pid}/maps")).unwrap_or_default(), BTreeSet::new());
        let link = |line: &[u8]| {
            let file = &line[line.iter().position(|byte| *byte == b'/')?..];
            let (start, end) =
                str::from_utf8(line.split(|byte| *byte == b' ').next()?).ok()?.split_once('-')?;
            let is_candidate =
                mounts.iter().any(|(_, target)| path::is_at_or_under(&unescape(file), target))
                    && seen.insert(file.to_vec());
            is_candidate.then(|| {
                (
                    HolderKind::Mmap,
                    format!(
                        "{pid}/map_files/{}-{}",
                        start.trim_start_matches('0'),
                        end.trim_start_matches('0')
                    ),
                )
            })
        };
        maps.split(|byte| *byte == b'\n').filter_map(link).collect()
    })
}

/// Finds the `wanted` mounts in all other mount namespaces that have a process.
pub fn copies(wanted: &Wanted) -> Vec<MountElsewhere> {
    let namespace = |directory: &str| {
        fs::read_link(format!("{directory}/ns/mnt"))
            .ok()?
            .to_str()?
            .split(['[', ']'])
            .nth(1)?
            .parse::<u32>()
            .ok()
    };
    let home = namespace("self");
    let (mut views, mut reported, mut copies) = (BTreeSet::new(), BTreeSet::new(), Vec::new());
    for (pid, thread) in
        processes().flat_map(|(pid, threads)| threads.into_iter().map(move |thread| (pid, thread)))
    {
        let Some(mnt_ns) = namespace(&thread.to_string()).filter(|ns| Some(*ns) != home) else {
            continue;
        };
        // mountinfo shows only the mounts below a process's root, so it is read once for each root
        // in a namespace.
        let Ok(root) = fs::read_link(format!("{thread}/root")) else { continue };
        let root = root.into_os_string().into_vec();
        if !views.insert((mnt_ns, root.clone())) {
            continue;
        }
        let lines = fs::read(format!("{thread}/mountinfo")).unwrap_or_default();
        let mounts: Vec<Mount> = lines
            .split(|byte| *byte == b'\n')
            .filter_map(|line| mountinfo::parse_line(line).ok())
            .collect();
        let by_id: HashMap<u32, &Mount> = mounts.iter().map(|mount| (mount.id, mount)).collect();
        let new = mounts.iter().filter(|mount| wanted.matches(mount) && reported.insert(mount.id));
        copies.extend(new.take(MOST_FOUND).map(|mount| MountElsewhere {
            mnt_ns,
            pid,
            name: comm(pid),
            target: path::join(&root, path::components(&mount.target)),
            id: mount.id,
            propagated: wanted.is_propagated(mount, by_id.get(&mount.parent).copied()),
        }));
    }
    copies.truncate(MOST_FOUND);
    copies
}

/// Whether any thread is asleep in an RPC, or on something that may itself wait for one.
pub fn any_waits_for_rpc() -> bool {
    let waits = |thread: u32| {
        fs::read_to_string(format!("{thread}/wchan")).is_ok_and(|function| {
            ["rpc_wait", "nfs", "folio_wait", "wait_on_page"]
                .iter()
                .any(|start| function.starts_with(start))
        })
    };
    processes().flat_map(|(_, threads)| threads).any(waits)
}
