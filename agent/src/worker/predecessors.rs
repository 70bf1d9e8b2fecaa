//! Workers of an earlier daemon that are still in an unmount's teardown.
//!
//! No signal ends a flush, so such a worker outlives its daemon, with its mount already out of the
//! table. The next daemon must not call that unmount done. A worker therefore names its target in
//! a sign, which procfs shows for exactly as long as the teardown lasts.

use std::os::fd::OwnedFd;

use super::signs;
use crate::sys::procfs::Procfs;

const PREFIX: &[u8] = b"unmounting ";
/// How much of the end of a target goes into the sign, which is limited to 249 bytes. If two targets
/// end alike, the only harm is that the unmount of one waits for the other.
const MOST_TARGET_BYTES: usize = 200;

/// Creates the sign that names `target`. A worker holds it while it unmounts.
pub fn sign(target: &[u8]) -> Option<OwnedFd> {
    signs::hold_up(&text(target))
}

fn text(target: &[u8]) -> Vec<u8> {
    [PREFIX, &target[target.len().saturating_sub(MOST_TARGET_BYTES)..]].concat()
}

pub struct Predecessors {
    procfs: Procfs,
    workers: Vec<u32>,
}

impl Predecessors {
    pub(super) fn find(procfs: &Procfs) -> Self {
        let mut workers = signs::workers(procfs);
        workers.retain(|pid| signs::of(procfs, *pid).iter().any(|it| it.starts_with(PREFIX)));
        Self { procfs: procfs.clone(), workers }
    }

    pub fn are_unmounting(&self, target: &[u8]) -> bool {
        self.workers.iter().any(|pid| signs::of(&self.procfs, *pid).contains(&text(target)))
    }
}
