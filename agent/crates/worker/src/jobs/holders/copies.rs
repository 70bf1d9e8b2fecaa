//! Finds a filesystem's mounts in other mount namespaces.

use std::{
    collections::{BTreeSet, HashMap},
    fs,
};

use mountscope_model::{
    answers::holders::MountElsewhere,
    table::{Mount, mountinfo, path},
};
use mountscope_sys::procfs::Procfs;

use crate::{
    findings::{MAX_FOUND, MountQuery, Namespaces},
    jobs::{channel::Channel, processes},
    protocol::ProgressMessage,
};

/// Sends each of the `wanted` mounts as a progress message, and gives the namespaces that it has looked in.
pub fn find(wanted: &MountQuery, procfs: &Procfs, channel: &Channel) -> Namespaces {
    let namespaces = processes::namespaces(procfs, None);
    let mut reported = BTreeSet::new();
    for from in &namespaces.views {
        let lines = fs::read(format!("{}/mountinfo", from.thread)).unwrap_or_default();
        let lines = lines.split(|byte| *byte == b'\n');
        let mounts: Vec<Mount> =
            lines.filter_map(|line| mountinfo::parse_line(line).ok()).collect();
        let by_id: HashMap<u32, &Mount> = mounts.iter().map(|mount| (mount.id, mount)).collect();
        for mount in mounts.iter().filter(|mount| wanted.matches(mount)) {
            if reported.len() < MAX_FOUND && reported.insert(mount.id) {
                channel.report_progress(ProgressMessage::Copy(MountElsewhere {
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
