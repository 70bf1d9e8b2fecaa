//! Unmounts what a pod that has gone left behind.

use mountscope_model::kubelet::ids;
use mountscope_sys::procfs::Procfs;

use super::{is_listed, own_mounts};
use crate::{
    jobs::{processes, unmounting},
    protocol::{Fixed, JobError, UnmountLeftover},
};

pub fn unmount(job: &UnmountLeftover, procfs: &Procfs) -> Result<Fixed, JobError> {
    let is_of_pod = |pid: &u32| {
        let pod = processes::cgroup(*pid).and_then(|cgroup| ids::in_cgroup(&cgroup).pod);
        pod.is_some_and(|pod| pod.uid == job.pod)
    };
    if let Some(pid) = procfs.numbers_in(".").into_iter().find(is_of_pod) {
        return Ok(Fixed::Refused(format!("its pod has a process again, {pid}")));
    }
    let mounts = own_mounts(procfs)?;
    if !is_listed(&job.mount, &mounts) {
        return Ok(Fixed::Needless);
    }
    if mounts.iter().any(|mount| mount.parent == job.mount.id) {
        return Ok(Fixed::Refused(format!(
            "something has been mounted on or in {} meanwhile",
            job.mount.target
        )));
    }
    unmounting::unmount::unmount(&job.unmount).map(|_| Fixed::Done)
}
