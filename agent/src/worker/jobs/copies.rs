//! Finds a filesystem's mounts in other mount namespaces.

use std::{
    collections::{BTreeSet, HashMap},
    fs,
};

use super::{channel::Channel, processes};
use crate::{
    sys::procfs::Procfs,
    table::{Mount, mountinfo, path},
    worker::{
        findings::{MOST_FOUND, MountElsewhere, Namespaces, Wanted},
        protocol::Note,
    },
};

/// Sends each of the `wanted` mounts as a note, and gives the namespaces that it has looked in.
pub fn find(wanted: &Wanted, procfs: &Procfs, channel: &Channel) -> Namespaces {
    let (namespaces, mut reported) = (processes::namespaces(procfs), BTreeSet::new());
    for from in &namespaces.viewpoints {
        let lines = fs::read(format!("{}/mountinfo", from.thread)).unwrap_or_default();
        let lines = lines.split(|byte| *byte == b'\n');
        let mounts: Vec<Mount> =
            lines.filter_map(|line| mountinfo::parse_line(line).ok()).collect();
        let by_id: HashMap<u32, &Mount> = mounts.iter().map(|mount| (mount.id, mount)).collect();
        for mount in mounts.iter().filter(|mount| wanted.matches(mount)) {
            if reported.len() < MOST_FOUND && reported.insert(mount.id) {
                channel.note(Note::Copy(MountElsewhere {
                    mnt_ns: from.mnt_ns,
                    pid: from.pid,
                    name: from.name.clone(),
                    target: path::join(&from.root, path::components(&mount.target)),
                    id: mount.id,
                    propagated: wanted.is_propagated(mount, by_id.get(&mount.parent).copied()),
                    cgroup: from.cgroup.clone(),
                }));
            }
        }
    }
    namespaces
}
