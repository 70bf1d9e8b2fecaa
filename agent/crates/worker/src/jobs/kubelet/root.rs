//! Finds kubelet and its root directory.
//!
//! k3s and microk8s run kubelet inside another program, whose command line does not have its flags, and Talos runs
//! it in a container. So the root is taken from where the pods' volumes are mounted, once kubelet is seen to have
//! that very directory too.

use std::{collections::BTreeSet, fs};

use mountscope_model::{
    event::Text,
    table::{mountinfo, path},
};
use mountscope_sys::procfs::Procfs;
use rustix::fs::{AtFlags, ResolveFlags, StatxFlags, statx};

use super::pods::runs_as_root;
use crate::{
    findings::Kubelet,
    jobs::{
        lookup::{paths, places},
        processes,
    },
    protocol::FindKubelet,
};

const DEFAULT_ROOT: &[u8] = b"/var/lib/kubelet";
const NAMES: [&[u8]; 5] = [b"kubelet", b"kubelite", b"k3s", b"k3s-server", b"k3s-agent"];

pub fn find_kubelet(
    FindKubelet { roots: in_table, known_root }: &FindKubelet,
    procfs: &Procfs,
) -> Option<Kubelet> {
    let pids = procfs.numbers_in(".");
    let is_kubelet = |pid: &u32| {
        processes::comm(*pid).is_some_and(|name| NAMES.contains(&&*name)) && runs_as_root(*pid)
    };
    let kubelets: Vec<u32> = pids.iter().copied().filter(is_kubelet).collect();
    if kubelets.is_empty() && known_root.is_none() {
        return None;
    }
    let named = kubelets.iter().filter_map(|pid| Some((*pid, root_in_flags(*pid)?)));
    let others = in_table.iter().cloned().chain([Text::copy(DEFAULT_ROOT)]);
    let guessed = others.flat_map(|root| kubelets.iter().map(move |pid| (*pid, root.clone())));
    let root = named.chain(guessed).find(|(pid, root)| is_ours(*pid, root, in_table, procfs));
    let cgroups: BTreeSet<Text> = pids.iter().filter_map(|pid| processes::cgroup(*pid)).collect();
    Some(Kubelet {
        root: root.map(|(_, root)| root).or(known_root.clone()),
        cgroups: cgroups.into_iter().collect(),
    })
}

fn root_in_flags(pid: u32) -> Option<Text> {
    let line = fs::read(format!("{pid}/cmdline")).ok()?;
    let words: Vec<&[u8]> = line.split(|byte| matches!(byte, 0 | b'=')).collect();
    let flag = words.windows(2).rfind(|pair| matches!(pair[0], b"--root-dir" | b"root-dir"))?;
    Some(Text::copy(flag[1]))
}

/// Whether what this kubelet does under `root` shows in our namespace, at the same path.
fn is_ours(kubelet: u32, root: &Text, in_table: &[Text], procfs: &Procfs) -> bool {
    if procfs.namespace(kubelet, "mnt").ok() == procfs.namespace("self", "mnt").ok() {
        return true;
    }
    let Some(own) = procfs.own_pid() else { return false };
    let root = paths::follow(root).unwrap_or_else(|_| root.clone());
    let pods = path::join(&root, [&b"pods"[..]]);
    let identity = |pid: u32| {
        let directory = places::open_as_seen_by(pid, &pods, ResolveFlags::empty()).ok()?;
        let status =
            statx(directory, "", AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC, StatxFlags::INO)
                .ok()?;
        Some((status.stx_dev_major, status.stx_dev_minor, status.stx_ino))
    };
    // A kubelet that keeps its mounts to itself would make every volume look bare from here.
    let has_mounts_of_its_own = || {
        let lines = fs::read(format!("{kubelet}/mountinfo")).unwrap_or_default();
        let mut mounts =
            lines.split(|byte| *byte == b'\n').filter_map(|line| mountinfo::parse_line(line).ok());
        mounts.any(|mount| path::below(&mount.target, &pods).is_some_and(|below| !below.is_empty()))
    };
    identity(kubelet).is_some_and(|theirs| identity(own) == Some(theirs))
        && (in_table.contains(&root) || !has_mounts_of_its_own())
}
