//! Tells the caller of an unmount whether a disk is safe to detach from the machine.
//!
//! A caller that unmounts a disk is likely to detach it next. So the unmount of a disk's last mount
//! flushes it, and reports whether something else still keeps its filesystem alive.

use foldhash::HashSet;
use mountscope_model::{
    event::Text,
    table::{Mount, Table, Uid, path},
};
use mountscope_worker::protocol::{ExpectedTarget, FlushFailure, IsInUse, Superblock};

use super::{Attempt, Halt};
use crate::{records::Released, request::UnmountSpec};

/// Chooses the mounts through which the worker flushes disks: one reachable mount of each disk that
/// is about to lose its last mount. `going` are the mounts that this call removes, and `also_going`
/// are those that all running unmounts are removing.
pub(super) fn to_flush(going: &[&Mount], also_going: &[Uid], table: &Table) -> Vec<ExpectedTarget> {
    let mut disks = going.iter().filter(|mount| mount.is_on_disk()).peekable();
    if disks.peek().is_none() {
        return Vec::new();
    }
    let copies = going.iter().flat_map(|mount| table.copies_of(mount)).map(|copy| copy.uid);
    let leaving: HashSet<Uid> = copies.chain(also_going.iter().copied()).collect();
    let is_reachable = |mount: &Mount| {
        // The path to the mount must not lead through a filesystem whose server may be dead.
        let mut above =
            std::iter::successors(table.parent_of(mount), |child| table.parent_of(child))
                .take(going.len() - 1);
        table.visible_at(&mount.target).is_some_and(|top| top.mount.uid == mount.uid)
            && !above.any(Mount::is_remote)
    };
    let mut seen = HashSet::default();
    disks
        .filter(|mount| is_reachable(mount) && seen.insert(mount.dev))
        .filter(|mount| table.of_dev(mount.dev).all(|uid| leaving.contains(&uid)))
        .map(|mount| ExpectedTarget::of(mount))
        .collect()
}

impl Attempt {
    /// Remembers those of the `removed` mounts that were the last of their disks. `flushed` are the
    /// mounts that the worker was to flush, and `failures` its answer, if it lived to give one.
    pub(super) fn note_released(
        &self,
        removed: &[Mount],
        flushed: &[ExpectedTarget],
        failures: Option<&[FlushFailure]>,
    ) {
        let is_last = |mount: &&Mount| {
            let has_no_mount = |table: &Table| table.of_dev(mount.dev).next().is_none();
            mount.is_on_disk() && self.engine().last_table(has_no_mount)
        };
        let last_mounts: Vec<&Mount> = removed.iter().filter(is_last).collect();
        let mut records = self.executor.records();
        removed.iter().for_each(|mount| records.forget_free_at(&mount.target));
        for mount in last_mounts {
            let mut of_disk = removed.iter().filter(|other| other.dev == mount.dev);
            let through =
                of_disk.find(|other| flushed.iter().any(|expected| expected.path == other.target));
            let why_unflushed = match through.zip(failures) {
                Some((through, failures)) => failures
                    .iter()
                    .find(|failure| failure.target == through.target)
                    .map(|failure| failure.cause.clone()),
                None => Some("the flush was not made, or was cut short".to_owned()),
            };
            let target = mount.target.clone();
            let disk = Superblock::of(mount);
            records.note_released(Released { target, disk, why_unflushed, is_free: false });
        }
    }

    /// Checks whether the unmounted disks are still in use, and puts the answer in the result's
    /// `in_use`. It also covers the disks of earlier unmounts of this target, so that a caller can
    /// repeat the request until it is safe to detach them.
    pub(super) async fn report_on_disks(&mut self, spec: UnmountSpec) {
        let is_covered = |target: &Text| {
            *target == self.target
                || (spec.recursive || spec.how.lazy) && path::is_at_or_under(target, &self.target)
        };
        let mut released = self.executor.records().released_from(is_covered);
        released.sort_by_key(|released| (released.disk.dev, released.is_free));
        released.dedup_by_key(|released| released.disk.dev);
        for Released { disk, why_unflushed, is_free, .. } in released {
            let in_use = !is_free && self.is_in_use(&disk).await;
            self.effect.in_use = Some(in_use || self.effect.in_use == Some(true));
            if !in_use {
                // The kernel has shut the filesystem down, and wrote out all that it could in doing
                // so. A failed flush therefore needs no warning.
                self.executor.records().note_free(disk.dev);
            } else if let Some(why_unflushed) = why_unflushed {
                self.warn(format!("{} may not be flushed: {why_unflushed}", disk.source));
            }
        }
    }

    async fn is_in_use(&mut self, disk: &Superblock) -> bool {
        let cause = match self.send_anyway(IsInUse(disk.clone())).await {
            Ok(in_use) => return in_use,
            Err(Halt::Failed(failure)) => failure.error.message,
            Err(_) => "its worker died".to_owned(),
        };
        self.warn(format!(
            "{} is taken to be in use, because that could not be checked: {cause}",
            disk.source
        ));
        true
    }
}
