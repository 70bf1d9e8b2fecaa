//! Whoever unmounts a disk will detach it next. So the unmount of a disk's last mount flushes it,
//! and says whether something else still keeps its filesystem alive.

use foldhash::HashSet;

use super::{Attempt, Halt};
use crate::{
    table::{Mount, Table, Uid},
    worker::protocol::{IsInUse, Site, Superblock},
};

/// A reachable mount of each disk that will have no mount left once `going` and `also_going` have gone.
pub(super) fn to_flush(going: &[&Mount], also_going: &[Uid], table: &Table) -> Vec<Site> {
    let mut disks = going.iter().filter(|mount| mount.is_on_disk()).peekable();
    if disks.peek().is_none() {
        return Vec::new();
    }
    let copies = going.iter().flat_map(|mount| table.copies_of(mount)).map(|copy| copy.uid);
    let leaving: HashSet<Uid> = copies.chain(also_going.iter().copied()).collect();
    let is_reachable = |mount: &Mount| {
        // The way to it must not lead through a server, which may be dead.
        let mut above = std::iter::successors(table.parent_of(mount), |it| table.parent_of(it))
            .take(going.len() - 1);
        table.visible_at(&mount.target).is_some_and(|top| top.mount.uid == mount.uid)
            && !above.any(Mount::is_served)
    };
    let mut seen = HashSet::default();
    disks
        .filter(|mount| is_reachable(mount) && seen.insert(mount.dev))
        .filter(|mount| table.of_dev(mount.dev).all(|uid| leaving.contains(&uid)))
        .map(|mount| Site::of(mount))
        .collect()
}

/// A disk that this attempt has unmounted.
pub(super) struct Unmounted {
    pub disk: Superblock,
    /// Why its data may not all be on the disk, if it was not flushed.
    pub doubt: Option<String>,
}

impl Attempt {
    /// Sets `in_use`. It also covers the disks that were still in use after an earlier unmount of this
    /// target, so that a caller can repeat the request until it is safe to detach them.
    pub(super) async fn report_on_disks(&mut self) -> Result<(), Halt> {
        let earlier = self.executor.memory().lingering_at(&self.target);
        let mut disks = std::mem::take(&mut self.unmounted);
        disks.extend(earlier.into_iter().map(|disk| Unmounted { disk, doubt: None }));
        if disks.is_empty() {
            return Ok(());
        }
        let is_gone = |table: &Table, it: &Unmounted| table.of_dev(it.disk.dev).next().is_none();
        let gone: Vec<bool> =
            self.look(|table| disks.iter().map(|it| is_gone(table, it)).collect()).await?;
        let (mut lingering, mut seen) = (Vec::new(), HashSet::default());
        let last_mounts =
            disks.into_iter().zip(gone).filter(|(it, gone)| *gone && seen.insert(it.disk.dev));
        for (Unmounted { disk, doubt }, _) in last_mounts {
            let in_use = self.send_anyway(IsInUse(disk.clone())).await.unwrap_or_else(|halt| {
                let cause = if let Halt::Failed(failure) = halt {
                    format!(": {}", failure.error.message)
                } else {
                    String::new()
                };
                self.warn(format!(
                    "{} is taken to be in use, because that could not be checked{cause}",
                    disk.source
                ));
                true
            });
            self.effect.in_use = Some(in_use || self.effect.in_use == Some(true));
            // If it is not in use, its teardown has written out all that could be.
            if in_use {
                doubt.into_iter().for_each(|doubt| {
                    self.warn(format!("{} may not be flushed: {doubt}", disk.source))
                });
                lingering.push(disk);
            }
        }
        self.executor.memory().set_lingering(&self.target, lingering);
        Ok(())
    }
}
