//! How a worker tells other processes what it is stuck in.
//!
//! A worker that cannot be killed outlives the daemon or the command that started it. So it holds a
//! *marker*: an empty memfd whose name says what it is doing. procfs shows that for exactly as long as the
//! worker is in its syscall, and no file is left behind.

use std::os::fd::OwnedFd;

use mountscope_model::table::Dev;
use mountscope_sys::{clock::Monotonic, procfs::Procfs};
use nix::{fcntl::AtFlags, sys::stat::fstatat};
use rustix::fs::{MemfdFlags, memfd_create};

use super::protocol::WORKER_NAME;

pub fn create(text: &[u8]) -> Option<OwnedFd> {
    memfd_create(text, MemfdFlags::CLOEXEC).ok()
}

/// The pids of all workers. Any process can give itself a worker's name, so only those of our own
/// user are believed.
pub fn workers(procfs: &Procfs) -> Vec<u32> {
    let is_worker = |pid: &u32| {
        procfs
            .line(&format!("{pid}/comm"))
            .is_ok_and(|comm| comm.as_bytes() == WORKER_NAME.to_bytes())
            && fstatat(&*procfs.directory(), &*pid.to_string(), AtFlags::empty())
                .is_ok_and(|directory| directory.st_uid == nix::unistd::geteuid().as_raw())
    };
    procfs.numbers_in(".").into_iter().filter(is_worker).collect()
}

/// The texts of the markers that a worker holds.
pub fn of(procfs: &Procfs, worker: u32) -> Vec<Vec<u8>> {
    let text = |number: u32| {
        let link = procfs.link(&format!("{worker}/fd/{number}")).ok()?;
        Some(link.strip_prefix(b"/memfd:")?.strip_suffix(b" (deleted)")?.to_vec())
    };
    procfs.numbers_in(&format!("{worker}/fd")).into_iter().filter_map(text).collect()
}

/// The text for the whole of a health check. Workers of other versions look for it, so it must not change.
pub fn checking(dev: Dev) -> String {
    format!("probing {dev}")
}

/// The text for the part of a health check in which it waits for the filesystem's answer. `since` is on
/// the monotonic clock.
pub fn asking(since: Monotonic) -> String {
    format!("asking since {}", since.as_nanos())
}

/// Since when a worker has been waiting for a filesystem's answer, if it still is.
pub fn asking_since(procfs: &Procfs, worker: u32) -> Option<Monotonic> {
    let time =
        |text: Vec<u8>| str::from_utf8(text.strip_prefix(b"asking since ")?).ok()?.parse().ok();
    of(procfs, worker).into_iter().find_map(time).map(Monotonic::from_nanos)
}

/// The filesystems for whose answer some worker is waiting, and since when.
pub fn unanswered_checks(procfs: &Procfs) -> Vec<(Dev, Monotonic)> {
    let dev = |text: Vec<u8>| Dev::parse(str::from_utf8(text.strip_prefix(b"probing ")?).ok()?);
    let check = |worker: u32| {
        Some((of(procfs, worker).into_iter().find_map(dev)?, asking_since(procfs, worker)?))
    };
    workers(procfs).into_iter().filter_map(check).collect()
}
