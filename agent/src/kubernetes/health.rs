//! Keeps a verdict on each claim that is mounted on this node, so that a scrape never waits for one.
//!
//! `ok` needs evidence, and an idle mount gives none. So each claim's filesystem is examined as `doctor`
//! would, when it is mounted and then once a minute. An open alert overrides that verdict at once.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout_at};

use crate::{
    engine::{Fields, Handle, View},
    event::{Health, Text},
    health::{Patient, Prober, Terms},
    table::{Dev, Table, Uid},
    workload::Claim,
};

const WHILE_HEALTHY: Duration = Duration::from_secs(60);
const WHILE_SICK: Duration = Duration::from_secs(10);
const PATIENCE: Duration = Duration::from_secs(5);
/// Finding the claims' mounts goes through the whole table, so changes gather for this long first.
const SETTLING_TIME: Duration = Duration::from_secs(1);
/// A dead server holds each probe's worker. It has an alert after a few rounds, and then gets no more.
const AT_ONCE: usize = 4;

/// A claim with one of its filesystems, and for NFS the directory, which can be stale by itself.
type Key = (Claim, Dev, Option<Text>);

struct Watched {
    /// The mount through which it is examined.
    mount: Uid,
    is_writable: bool,
    health: Health,
    due: Instant,
}

#[derive(Clone)]
pub struct ClaimHealth {
    engine: Handle,
    watched: Arc<Mutex<BTreeMap<Key, Watched>>>,
}

impl ClaimHealth {
    pub fn start(engine: &Handle, prober: &Prober) -> Self {
        let health = Self { engine: engine.clone(), watched: Arc::default() };
        tokio::spawn(health.clone().keep_examining(prober.clone()));
        health
    }

    /// The worst health among the mounts of each claim.
    pub fn of_each_claim(&self) -> Vec<(Claim, Health)> {
        let mut worst = BTreeMap::new();
        for ((claim, ..), it) in &*self.watched.lock() {
            let health = self.engine.health_by_alerts(it.mount).unwrap_or(it.health);
            // A claim that was deleted and made again is one series, so its uid must not tell them apart.
            let known = worst.entry(Claim { uid: None, ..claim.clone() }).or_insert(health);
            *known = health.min(*known);
        }
        Vec::from_iter(worst)
    }

    async fn keep_examining(self, prober: Prober) {
        loop {
            let due = self.watched.lock().values().map(|it| it.due).min();
            let due = due.unwrap_or_else(|| Instant::now() + 60 * WHILE_HEALTHY);
            if timeout_at(due, self.engine.claims_changed()).await.is_ok() {
                sleep(SETTLING_TIME).await;
                self.find_mounts();
            }
            // However busy the table is, a round gets as much time as the wait for it took.
            let began = Instant::now();
            while self.examine_some(&prober).await && began.elapsed() < SETTLING_TIME {}
        }
    }

    fn find_mounts(&self) {
        let (now, mut watched) = (Instant::now(), self.watched.lock());
        let before = std::mem::take(&mut *watched);
        for (claim, entry) in self.engine.mounts_of_claims() {
            let mount = entry.mount;
            let key = (claim, mount.dev, mount.is_nfs().then(|| mount.directory()));
            // The number of a filesystem is used again, so a verdict lasts only as long as its mount.
            let earlier = before.get(&key).filter(|it| it.mount == mount.uid);
            let (health, due) = earlier.map_or((Health::Unknown, now), |it| (it.health, it.due));
            let candidate =
                Watched { mount: mount.uid, is_writable: mount.is_writable(), health, due };
            // Only a writable mount can show that its filesystem is full.
            let rank = |it: &Watched| (!it.is_writable, it.mount);
            if watched.get(&key).is_none_or(|chosen| rank(&candidate) < rank(chosen)) {
                watched.insert(key, candidate);
            }
        }
    }

    /// Examines a few of the filesystems that are due, and says whether there were any.
    async fn examine_some(&self, prober: &Prober) -> bool {
        let now = Instant::now();
        let mut due: Vec<(Instant, Key, Uid)> = {
            let watched = self.watched.lock();
            let due = watched.iter().filter(|(_, it)| it.due <= now);
            due.map(|(key, it)| (it.due, key.clone(), it.mount)).collect()
        };
        due.sort_by_key(|(due, ..)| *due);
        let examinations = due.iter().take(AT_ONCE).map(async |(_, key, mount)| {
            let health = self.examine(*mount, prober).await;
            let pause = if health == Health::Ok { WHILE_HEALTHY } else { WHILE_SICK };
            if let Some(watched) = self.watched.lock().get_mut(key) {
                (watched.health, watched.due) = (health, now + pause);
            }
        });
        !futures_util::future::join_all(examinations).await.is_empty()
    }

    async fn examine(&self, mount: Uid, prober: &Prober) -> Health {
        // The alert speaks for the mount while it is open, and nothing is known once it has been cleared.
        if self.engine.health_by_alerts(mount).is_some() {
            return Health::Unknown;
        }
        // Only its own options tell whether a FUSE server can be asked.
        let lacks_options =
            |table: &Table| table.get(mount).is_some_and(|it| it.is_fuse() && !it.is_complete());
        let fields =
            if self.engine.last_table(lacks_options) { Fields::Complete } else { Fields::Known };
        let find = |View { table, .. }: &View<'_>| {
            let entry = table.entries_of([mount].into_iter()).pop()?;
            Some(Patient::with_those_above(&entry, table, None))
        };
        let patients = self.engine.current_table(fields, find).await.unwrap_or_default();
        let terms = Terms { deadline: Instant::now() + PATIENCE, may_probe: true };
        prober.examine(&patients, terms).await.first().map_or(Health::Unknown, |it| it.health)
    }
}
