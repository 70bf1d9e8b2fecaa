//! Finds the pods that have a cgroup, with or without a process in it.

use std::{
    collections::{BTreeSet, VecDeque},
    fs,
    os::unix::ffi::OsStrExt,
    path::PathBuf,
};

use mountscope_model::{event::Text, kubelet::ids};

use crate::cgroup::MOUNT_POINT;

/// Gives their uids. kubelet's `--cgroup-root` can be anywhere, and which hierarchies it uses depends on
/// the node, so all are searched.
pub fn find() -> Vec<Text> {
    let mut uids = BTreeSet::new();
    let mut directories = VecDeque::from([PathBuf::from(MOUNT_POINT)]);
    while let Some(directory) = directories.pop_front() {
        let entries = fs::read_dir(directory).into_iter().flatten().flatten();
        for entry in entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())) {
            // What is below a pod's cgroup is that pod's own affair, and may be a whole nested cluster.
            match ids::in_cgroup(entry.file_name().as_bytes()).pod {
                Some(pod) => drop(uids.insert(Text::from(pod.uid))),
                None => directories.push_back(entry.path()),
            }
        }
    }
    uids.into_iter().collect()
}
