//! Workers of an earlier daemon that are still in an unmount's teardown.
//!
//! No signal ends a flush, so such a worker outlives its daemon, with its mount already out of the
//! table. The next daemon must not call that unmount done. A worker therefore names its target in
//! a descriptor, which procfs shows for exactly as long as the teardown lasts.

use std::os::fd::OwnedFd;

use nix::{
    dir::Dir,
    fcntl::{AtFlags, OFlag},
    sys::stat::{Mode, fstatat},
};
use rustix::fs::{MemfdFlags, memfd_create};

use super::protocol::WORKER_NAME;
use crate::sys::procfs::Procfs;

const PREFIX: &[u8] = b"unmounting ";
/// How much of the end of a target goes into the memfd's name, which is limited to 249 bytes. If
/// two targets end alike, the only harm is that the unmount of one waits for the other.
const MOST_TARGET_BYTES: usize = 200;

/// Creates the *sign*: the descriptor that names `target`. A worker holds it while it unmounts.
pub fn sign(target: &[u8]) -> Option<OwnedFd> {
    memfd_create(name(target), MemfdFlags::CLOEXEC).ok()
}

fn name(target: &[u8]) -> Vec<u8> {
    [PREFIX, &target[target.len().saturating_sub(MOST_TARGET_BYTES)..]].concat()
}

pub struct Predecessors {
    procfs: Procfs,
    /// Each sign's path in procfs.
    signs: Vec<String>,
}

impl Predecessors {
    pub(super) fn find(procfs: &Procfs) -> Self {
        // Any process can give itself a worker's name, so only those of our own user are trusted to
        // hold up an unmount.
        let is_worker = |pid: &String| {
            procfs
                .line(&format!("{pid}/comm"))
                .is_ok_and(|comm| comm.as_bytes() == WORKER_NAME.to_bytes())
                && fstatat(&*procfs.directory(), &**pid, AtFlags::empty())
                    .is_ok_and(|directory| directory.st_uid == nix::unistd::geteuid().as_raw())
        };
        let descriptors = |pid: String| {
            let numbers = numbers_in(procfs, &format!("{pid}/fd"));
            numbers.into_iter().map(move |number| format!("{pid}/fd/{number}"))
        };
        let signs = numbers_in(procfs, ".")
            .into_iter()
            .filter(is_worker)
            .flat_map(descriptors)
            .filter(|path| read_sign(procfs, path).is_some())
            .collect();
        Self { procfs: procfs.clone(), signs }
    }

    pub fn are_unmounting(&self, target: &[u8]) -> bool {
        self.signs.iter().any(|path| read_sign(&self.procfs, path) == Some(name(target)))
    }
}

fn read_sign(procfs: &Procfs, path: &str) -> Option<Vec<u8>> {
    let link = procfs.link(path).ok()?;
    let name = link.strip_prefix(b"/memfd:")?.strip_suffix(b" (deleted)")?;
    name.starts_with(PREFIX).then(|| name.to_vec())
}

fn numbers_in(procfs: &Procfs, directory: &str) -> Vec<String> {
    let flags = OFlag::O_RDONLY | OFlag::O_DIRECTORY | OFlag::O_CLOEXEC;
    let entries = Dir::openat(&*procfs.directory(), directory, flags, Mode::empty());
    entries
        .into_iter()
        .flatten()
        .map_while(Result::ok)
        .map(|entry| entry.file_name().to_string_lossy().into_owned())
        .filter(|name| name.bytes().all(|byte| byte.is_ascii_digit()))
        .collect()
}
