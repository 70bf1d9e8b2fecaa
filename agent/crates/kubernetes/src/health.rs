//! Keeps the list of the claims that are mounted on this node, so that a scrape never goes through the table.
//!
//! `ok` needs evidence, and an idle mount gives none. So a claim's filesystem is checked as soon as it is mounted.

use std::{sync::Arc, time::Duration};

use mountscope_diagnosis::Diagnosis;
use mountscope_engine::{
    Handle,
    metrics::{ClusterReadings, EventCounts},
    workload::Claim,
};
use mountscope_model::table::Mount;
use parking_lot::Mutex;
use tokio::time::sleep;

/// Finding the claims' mounts goes through the whole table, so changes gather for this long first.
const BATCH_DELAY: Duration = Duration::from_secs(1);

type Mounted = Vec<(Claim, Arc<Mount>)>;

#[derive(Clone)]
pub struct ClaimHealth {
    engine: Handle,
    diagnosis: Arc<Diagnosis>,
    mounted: Arc<Mutex<Mounted>>,
}

impl ClaimHealth {
    pub fn start(engine: &Handle, diagnosis: &Arc<Diagnosis>) -> Self {
        let health =
            Self { engine: engine.clone(), diagnosis: diagnosis.clone(), mounted: Arc::default() };
        tokio::spawn(health.clone().follow_mounts());
        health
    }

    pub fn readings(&self, events: EventCounts) -> ClusterReadings {
        // The list can be a second old, and what only the table's own copy has may have been read since.
        let current = |(claim, mount): &(Claim, Arc<Mount>)| {
            let entry =
                self.engine.last_table(|table| table.entries_of([mount.uid].into_iter()).pop())?;
            Some((claim.clone(), entry.mount))
        };
        let mounted: Mounted = self.mounted.lock().iter().filter_map(current).collect();
        let claims = self.diagnosis.health_of_claims(&mounted);
        ClusterReadings { claims, uses: self.diagnosis.use_of_claims(&mounted), events }
    }

    async fn follow_mounts(self) {
        loop {
            self.engine.names().claims_changed().await;
            sleep(BATCH_DELAY).await;
            let now: Mounted = self
                .engine
                .volumes()
                .mounts_of_claims()
                .into_iter()
                .map(|(claim, entry)| (claim, entry.mount))
                .collect();
            let before = std::mem::replace(&mut *self.mounted.lock(), now.clone());
            let known: foldhash::HashSet<_> = before.iter().map(|(_, mount)| mount.uid).collect();
            let new: foldhash::HashSet<_> = now
                .iter()
                .filter(|(_, mount)| !known.contains(&mount.uid))
                .map(|(_, mount)| mount.dev)
                .collect();
            new.into_iter().for_each(|dev| self.diagnosis.check_soon(dev));
        }
    }
}
