//! Workers of an earlier daemon that are still in an unmount's teardown.
//!
//! No signal ends a flush, so such a worker outlives its daemon, with its mount already out of the
//! table. The next daemon must not call that unmount done. A worker therefore names its target in
//! a marker, which procfs shows for exactly as long as the teardown lasts.

use std::os::fd::OwnedFd;

use mountscope_sys::procfs::Procfs;
use rustix::process::{Signal, set_parent_process_death_signal};

use super::markers;

const PREFIX: &[u8] = b"unmounting ";
/// How much of the end of a target goes into the marker, which is limited to 249 bytes. If two targets
/// end alike, the only harm is that the unmount of one waits for the other.
const MAX_TARGET_BYTES: usize = 200;

/// The marker that names a target. A worker holds it while it unmounts.
pub struct Unmounting {
    marker: Option<OwnedFd>,
}

impl Unmounting {
    /// A process that is killed closes its descriptors first, and tears down what they held afterwards. That
    /// teardown would have no marker, so the worker does not die with its daemon until this is dropped.
    pub fn mark(target: &[u8]) -> Self {
        let _ = set_parent_process_death_signal(None);
        Self { marker: markers::create(&text(target)) }
    }
}

impl Drop for Unmounting {
    fn drop(&mut self) {
        self.marker = None;
        let _ = set_parent_process_death_signal(Some(Signal::KILL));
    }
}

fn text(target: &[u8]) -> Vec<u8> {
    [PREFIX, &target[target.len().saturating_sub(MAX_TARGET_BYTES)..]].concat()
}

pub struct LeftoverWorkers {
    procfs: Procfs,
    workers: Vec<u32>,
}

impl LeftoverWorkers {
    pub(super) fn find(procfs: &Procfs) -> Self {
        let mut workers = markers::workers(procfs);
        workers.retain(|pid| {
            markers::of(procfs, *pid).iter().any(|marker| marker.starts_with(PREFIX))
        });
        Self { procfs: procfs.clone(), workers }
    }

    pub fn are_unmounting(&self, target: &[u8]) -> bool {
        self.workers.iter().any(|pid| markers::of(&self.procfs, *pid).contains(&text(target)))
    }
}
