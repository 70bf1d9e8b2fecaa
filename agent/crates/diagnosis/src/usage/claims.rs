//! What has happened on each claim that is mounted here, for its metrics.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use foldhash::HashMap;
use mountscope_engine::metrics::ClaimUse;
use mountscope_model::{
    event::Claim,
    table::{Dev, Mount},
};
use mountscope_sys::sysfs;

use crate::{
    Diagnosis,
    evidence::filesystems::{Backing, UsedMount},
    judges::describe_task,
};

impl Diagnosis {
    /// `mounted` has each mount of a claim in the home namespace.
    pub fn use_of_claims(&self, mounted: &[(Claim, Arc<Mount>)]) -> BTreeMap<Claim, ClaimUse> {
        let filesystems = self.filesystems.lock();
        let symptoms = self.symptoms.lock();
        let mut waits = HashMap::<Dev, Vec<(UsedMount, Duration)>>::default();
        for waiting in symptoms.waits.listed() {
            let (task, used) = describe_task(waiting, &self.engine, &filesystems.containers);
            waits
                .entry(waiting.place.dev)
                .or_default()
                .push((used, Duration::from_nanos(task.age_ns)));
        }
        let describe = |mount: &Mount| {
            let meter = symptoms.meters.get(mount.dev).filter(|_| symptoms.meters.sees_latency());
            let own_waits = waits
                .get(&mount.dev)
                .into_iter()
                .flatten()
                .filter(|(used, _)| used.overlaps(mount));
            let disk = match filesystems.backings.get(&mount.dev) {
                Some(Backing::Disks(disks)) => disks.first(),
                _ => None,
            };
            ClaimUse {
                volume: self
                    .engine
                    .names()
                    .workload_of(&mount.target, None)
                    .volume
                    .unwrap_or_default(),
                fstype: mount.fstype.to_string(),
                device: disk.and_then(|disk| sysfs::link_name(&format!("dev/block/{disk}")).ok()),
                waits: symptoms.sees_waits().then(|| own_waits.map(|(_, age)| *age).collect()),
                errors: self
                    .charger
                    .is_some()
                    .then(|| symptoms.errors.tally(mount, |tally| tally.total)),
                operations: meter.map(|meter| (meter.total.operations, meter.total.time)),
                bytes: meter.filter(|meter| meter.is_counted()).map(|meter| meter.total.bytes),
            }
        };
        let mut uses = BTreeMap::new();
        // A staging mount can be of a whole filesystem, of which the claim has only a directory.
        let mut deepest_first: Vec<&(Claim, Arc<Mount>)> = mounted.iter().collect();
        deepest_first.sort_by_cached_key(|(_, mount)| std::cmp::Reverse(mount.directory().len()));
        for (claim, mount) in deepest_first {
            uses.entry(Claim { uid: None, ..claim.clone() }).or_insert_with(|| describe(mount));
        }
        uses
    }
}
