//! Finds the other mount namespaces, and reads the mountinfo of their threads.

use std::{
    collections::BTreeSet,
    fs::File,
    io::{BufRead, BufReader, Read},
};

use mountscope_model::event::Text;
use mountscope_sys::procfs::Procfs;

use super::{cgroup, comm, is_denied, link, threads};
use crate::{
    findings::{NamespaceView, Namespaces},
    markers,
};

/// The most mountinfo that one answer carries. A message from a worker can be twice that.
const MAX_MOUNTINFO_BYTES: usize = 7 << 20;

/// Finds a thread in each of the other mount namespaces. mountinfo shows only the mounts below a
/// thread's root, so there is one for each root in a namespace.
pub fn namespaces(procfs: &Procfs, among: Option<Vec<(u32, u32)>>) -> Namespaces {
    let home = procfs.namespace("self", "mnt").ok();
    let mut seen = BTreeSet::new();
    let mut denied = BTreeSet::new();
    let mut views = Vec::new();
    let unanswered_checks =
        if among.is_some() { Vec::new() } else { markers::unanswered_checks(procfs) };
    for (pid, thread) in among.unwrap_or_else(|| threads(procfs).collect()) {
        let mnt_ns = procfs.namespace(thread, "mnt");
        if mnt_ns.as_ref().is_err_and(is_denied) {
            denied.insert(pid);
        }
        let Some(mnt_ns) = mnt_ns.ok().filter(|ns| Some(*ns) != home) else { continue };
        let Ok(root) = link(&format!("{thread}/root")) else { continue };
        // A kernel thread is no container, and its root may show no mount at all.
        let key = (mnt_ns, root.clone());
        if !seen.contains(&key) && !is_kernel_thread(thread, procfs) && seen.insert(key) {
            let ticks = procfs.stat_column(pid, 22).and_then(|ticks| ticks.parse::<u64>().ok());
            let started = ticks
                .map(|ticks| ticks * (1_000_000_000 / rustix::param::clock_ticks_per_second()));
            let name = comm(pid);
            let cgroup = cgroup(pid);
            views.push(NamespaceView {
                mnt_ns,
                pid,
                thread,
                root,
                name,
                cgroup,
                started,
                is_like_init: false,
            });
        }
    }
    // Even root may not look at every process. Anyone may read its mountinfo though, and a mount's id is
    // unique. So the first id tells whether its namespace is one that is seen through another process.
    let first_id = |thread: u32| mount_ids(thread)?.next();
    let id_of_init = first_id(1);
    let mut known = BTreeSet::from([procfs.own_pid().and_then(first_id)]);
    for view in &mut views {
        let id = first_id(view.thread);
        view.is_like_init = id.is_some() && id == id_of_init;
        known.insert(id);
    }
    denied.retain(|pid| first_id(*pid).is_none_or(|id| !known.contains(&Some(id))));
    Namespaces { views, denied: Vec::from_iter(denied), unanswered_checks }
}

/// Having no program does not tell. A process that is exiting has none either, and may still wait for a mount.
fn is_kernel_thread(thread: u32, procfs: &Procfs) -> bool {
    const PF_KTHREAD: u32 = 0x20_0000;
    let flags = procfs.stat_column(thread, 9).and_then(|flags| flags.parse::<u32>().ok());
    flags.is_none_or(|flags| flags & PF_KTHREAD != 0)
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
    let mut texts = Vec::new();
    let mut total = 0;
    for thread in threads {
        let mut text = Vec::with_capacity(8192);
        let file = File::open(format!("{thread}/mountinfo"));
        let read =
            file.and_then(|file| file.take(MAX_MOUNTINFO_BYTES as u64).read_to_end(&mut text));
        total += text.len();
        let is_whole =
            read.map_or_else(|error| !is_denied(&error), |length| length < MAX_MOUNTINFO_BYTES);
        texts.push(is_whole.then(|| text.into()));
        if total >= MAX_MOUNTINFO_BYTES / 4 {
            break;
        }
    }
    texts
}
