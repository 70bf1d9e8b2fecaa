//! Finds out which filesystems need another look: from the changes to the tables, from the answers to health
//! checks, and from what has changed in the kernel's memory.

use std::sync::Arc;

use foldhash::HashSet;
use mountscope_engine::workload::kubelet_root_of;
use mountscope_model::{
    fstype::Class,
    table::{Dev, Mount},
};
use mountscope_sys::{
    clock::{self, Monotonic},
    procfs::Procfs,
};

use super::{Filesystems, Record};
use crate::{
    evidence::containers::Containers,
    health::{Fault, SILENCE_TIMEOUT},
};

/// How many of the mounts that have left the home namespace are remembered for one filesystem.
const MAX_FORMER_MOUNTS: usize = 64;

/// How often a filesystem's watch is compared.
#[derive(Clone, Copy, Default, Eq, PartialEq)]
pub enum Pace {
    /// Disks, and filesystems with servers.
    Often,
    /// Filesystems in memory and overlays. There are many, and what befalls them is less urgent.
    #[default]
    Seldom,
}

impl Filesystems {
    /// Takes in what has changed since `since`, which is when this was last called.
    pub fn take_in_changes(&mut self, containers: Arc<Containers>, since: Monotonic) {
        let changes = self.engine.take_table_changes();
        let mut changed = Vec::from_iter(changes.filesystems);
        if changes.has_overflowed {
            changed.extend(
                self.records
                    .keys()
                    .copied()
                    .chain(self.engine.last_table(|table| Vec::from_iter(table.filesystems()))),
            );
        }
        if !Arc::ptr_eq(&containers, &self.containers) {
            changed.extend(containers.differences(&self.containers));
            self.containers = containers;
            self.news.of_health = true;
            self.note_unanswered_checks();
        }
        for mount in changes.removed {
            self.note_removed(mount);
        }
        for departed in self.engine.departures_since(since) {
            let is_back =
                self.engine.last_table(|table| table.of_dev(departed.dev).next().is_some());
            // The kernel may have given its number to a new filesystem.
            if is_back
                && !self.containers.has(departed.dev)
                && !self.checker.statfs.is_pending(departed.dev)
            {
                self.checker.statfs.forget(departed.dev);
                self.gone.push(departed.dev);
            }
        }
        self.news.of_mounts |= !changed.is_empty();
        for dev in changed {
            self.note_change_of_mounts(dev);
        }
        self.ask_replaced(&changes.added_remote);
        self.outdated.extend(self.checker.statfs.take_news());
        let silent_servers = self.checker.silent_servers();
        if silent_servers != self.silent_servers {
            self.silent_servers = silent_servers;
            self.news.of_health = true;
            let is_nfs = |record: &Record| {
                record
                    .details
                    .as_ref()
                    .and_then(|details| details.last_mount.as_ref())
                    .is_some_and(|mount| mount.is_nfs())
            };
            self.outdated.extend(
                self.records.iter().filter(|(_, record)| is_nfs(record)).map(|(dev, _)| *dev),
            );
        }
        self.outdated.extend(self.undecided.iter().copied());
    }

    /// Compares the watches of the filesystems that have this pace.
    pub fn poll(&mut self, pace: Pace, procfs: &Procfs) {
        let mut watched = Vec::new();
        let mut watches = Vec::new();
        let mut activity = None;
        for (dev, record) in self.records.iter().filter(|(_, record)| record.pace == pace) {
            let details = record.details.as_deref();
            let disks = details.map_or(&[][..], |details| &details.disks);
            let has_gone = || {
                details.is_some_and(|details| {
                    details
                        .unwell
                        .iter()
                        .any(|unwell| unwell.verdict.faults.contains(&Fault::DeviceGone))
                })
            };
            let mut needs_look = |disk: &Dev| {
                let activity =
                    activity.get_or_insert_with(|| self.checker.passive.disk_activity(procfs));
                activity
                    .as_ref()
                    .and_then(|activity| activity.get(disk).copied())
                    .unwrap_or_else(|| !has_gone())
            };
            match &record.watch {
                _ if disks.iter().any(&mut needs_look)
                    || details.is_some_and(|details| details.unmounted_since.is_some()) =>
                {
                    self.outdated.insert(*dev);
                }
                Some(watch) => {
                    watched.push(*dev);
                    watches.push(watch);
                }
                None if pace == Pace::Often => drop(self.outdated.insert(*dev)),
                None => {}
            }
        }
        let have_changed =
            self.engine.kernel().map(|kernel| kernel.have_changed(&watches)).unwrap_or_default();
        self.outdated.extend(
            watched
                .into_iter()
                .zip(have_changed)
                .filter_map(|(dev, has_changed)| has_changed.then_some(dev)),
        );
        if pace == Pace::Seldom {
            self.outdated.extend(self.put_off.drain());
        }
    }

    /// Has every disk looked at again, for the little that no watch shows, such as a new project.
    pub fn sweep(&mut self) {
        let has_disk = |record: &Record| {
            record.details.as_ref().is_some_and(|details| !details.disks.is_empty())
        };
        self.outdated.extend(
            self.records.iter().filter(|(_, record)| has_disk(record)).map(|(dev, _)| *dev),
        );
    }

    fn note_change_of_mounts(&mut self, dev: Dev) {
        if self.sick.contains(&dev) {
            self.news.of_health = true;
            // Its latest answer may have come through a mount that has gone.
            if let Some(schedule) = self.schedule_of(dev) {
                schedule.ask_now(tokio::time::Instant::now());
            }
        } else {
            let is_in_memory = |mount: &Mount| mount.fs_type().class == Class::Memory;
            let at_home = self.engine.last_table(|table| {
                table.entries_of_dev(dev).next().map(|entry| is_in_memory(&entry.mount))
            });
            // Finding a new superblock takes a search of all, so those that come by the dozen share one.
            if at_home == Some(true) {
                self.put_off.insert(dev);
                self.records.entry(dev).or_default().was_at_home = true;
                return;
            }
        }
        self.outdated.insert(dev);
    }

    fn note_removed(&mut self, mount: Arc<Mount>) {
        let is_of_pod = kubelet_root_of(&mount.target).is_some();
        self.news.has_pod_lost_mount |= is_of_pod;
        let Some(record) = self.records.get_mut(&mount.dev) else { return };
        if is_of_pod || mount.fs_type().class != Class::Memory {
            let former = &mut record.details.get_or_insert_default().former_mounts;
            if former.len() == MAX_FORMER_MOUNTS {
                former.remove(0);
            }
            former.push(mount);
        }
    }

    /// A volume is mounted afresh because something was wrong with it, and containers keep the mount that it replaces.
    /// That gives no sign of being stale, so its server is asked at once. The end of a FUSE server shows by itself.
    fn ask_replaced(&mut self, added: &[Arc<Mount>]) {
        if added.is_empty() {
            return;
        }
        let targets: HashSet<_> = added.iter().map(|mount| &mount.target).collect();
        let details = self.records.values().filter_map(|record| record.details.as_ref());
        let replaced: HashSet<Dev> = details
            .flat_map(|details| &details.former_mounts)
            .filter(|old| old.is_remote() && !old.is_fuse() && targets.contains(&old.target))
            .map(|old| old.dev)
            .filter(|dev| self.containers.has(*dev))
            .collect();
        replaced.into_iter().for_each(|dev| self.hurry(dev));
    }

    /// A worker that cannot be killed keeps a hung filesystem alive after its last unmount, also when the process
    /// that has started it has gone.
    fn note_unanswered_checks(&mut self) {
        for (dev, since) in self.containers.unanswered_checks.clone() {
            let is_mounted = self.containers.has(dev)
                || self.engine.last_table(|table| table.of_dev(dev).next().is_some());
            if !is_mounted && clock::monotonic() - since >= SILENCE_TIMEOUT {
                self.checker.statfs.record_silence(dev, since);
                self.records.entry(dev).or_default();
                self.outdated.insert(dev);
            }
        }
    }
}
