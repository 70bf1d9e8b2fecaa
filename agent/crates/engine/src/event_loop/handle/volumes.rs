//! Joins the table with the names of volumes and claims.

use mountscope_model::{kubelet::VolumeFile, table::Entry};

use super::Handle;
use crate::workload::{Claim, VolumeKey};

/// The mounts of kubelet's volumes. [`Handle::volumes`] gives them.
pub struct Volumes<'a>(pub(super) &'a Handle);

impl Volumes<'_> {
    /// Has the files read of the CSI volumes that are mounted already. A new mount asks for its own.
    pub fn ask_for_files(&self) {
        let engine = self.0.lock();
        let table = engine.keeper.table();
        for mount in table.uids().filter_map(|uid| table.get(uid)) {
            self.0.names.lock().ask_for_file(&mount.target);
        }
    }

    pub fn learn_files(&self, files: Vec<(VolumeKey, VolumeFile)>) {
        let engine = self.0.lock();
        self.0.names.lock().learn_files(files, engine.keeper.table());
    }

    /// Each visible mount of a claim's filesystem.
    pub fn mounts_of_claims(&self) -> Vec<(Claim, Entry)> {
        let engine = self.0.lock();
        let table = engine.keeper.table();
        let workloads = self.0.names.lock();
        let of_claim = |uid| {
            let claim = workloads.claim_on(&table.get(uid)?.target)?;
            Some((claim, table.entries_of([uid].into_iter()).pop().filter(|entry| !entry.covered)?))
        };
        table.uids().filter_map(of_claim).collect()
    }
}
