//! Keeps a verdict on each claim that is mounted on this node, so that a scrape never waits for one.
//!
//! `ok` needs evidence, and an idle mount gives none. So each claim's filesystem is checked as `doctor`
//! would, when it is mounted and then once a minute. An open alert overrides that verdict at once.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use mountscope_diagnosis::health::{CheckOptions, FilesystemToCheck, HealthChecker};
use mountscope_engine::{Fields, Handle, View, workload::Claim};
use mountscope_model::{
    event::{Health, Text},
    table::{Dev, Table, Uid},
};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout_at};

const HEALTHY_INTERVAL: Duration = Duration::from_secs(60);
const UNHEALTHY_INTERVAL: Duration = Duration::from_secs(10);
const TIMEOUT: Duration = Duration::from_secs(5);
/// Finding the claims' mounts goes through the whole table, so changes gather for this long first.
const BATCH_DELAY: Duration = Duration::from_secs(1);
/// A dead server holds each check's worker. It has an alert after a few rounds, and then gets no more.
const MAX_CONCURRENT_CHECKS: usize = 4;

/// A claim with one of its filesystems, and for NFS the directory, which can be stale by itself.
type Key = (Claim, Dev, Option<Text>);

struct Watched {
    /// The mount through which it is checked.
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
    pub fn start(engine: &Handle, checker: &HealthChecker) -> Self {
        let health = Self { engine: engine.clone(), watched: Arc::default() };
        tokio::spawn(health.clone().keep_checking(checker.clone()));
        health
    }

    /// The worst health among the mounts of each claim.
    pub fn of_each_claim(&self) -> Vec<(Claim, Health)> {
        let mut worst = BTreeMap::new();
        for ((claim, ..), watched) in &*self.watched.lock() {
            let health = self.engine.alerts().health_of(watched.mount).unwrap_or(watched.health);
            // A claim that was deleted and made again is one series, so its uid must not tell them apart.
            let known = worst.entry(Claim { uid: None, ..claim.clone() }).or_insert(health);
            *known = health.min(*known);
        }
        Vec::from_iter(worst)
    }

    async fn keep_checking(self, checker: HealthChecker) {
        loop {
            let due = self.watched.lock().values().map(|watched| watched.due).min();
            let due = due.unwrap_or_else(|| Instant::now() + 60 * HEALTHY_INTERVAL);
            if timeout_at(due, self.engine.names().claims_changed()).await.is_ok() {
                sleep(BATCH_DELAY).await;
                self.find_mounts();
            }
            // However busy the table is, a round gets as much time as the wait for it took.
            let began = Instant::now();
            while self.check_some(&checker).await && began.elapsed() < BATCH_DELAY {}
        }
    }

    fn find_mounts(&self) {
        let now = Instant::now();
        let mut watched = self.watched.lock();
        let before = std::mem::take(&mut *watched);
        for (claim, entry) in self.engine.volumes().mounts_of_claims() {
            let mount = entry.mount;
            let key = (claim, mount.dev, mount.is_nfs().then(|| mount.directory()));
            // The number of a filesystem is used again, so a verdict lasts only as long as its mount.
            let earlier = before.get(&key).filter(|earlier| earlier.mount == mount.uid);
            let (health, due) =
                earlier.map_or((Health::Unknown, now), |earlier| (earlier.health, earlier.due));
            let candidate =
                Watched { mount: mount.uid, is_writable: mount.is_writable(), health, due };
            // Only a writable mount can show that its filesystem is full.
            let rank = |watched: &Watched| (!watched.is_writable, watched.mount);
            if watched.get(&key).is_none_or(|chosen| rank(&candidate) < rank(chosen)) {
                watched.insert(key, candidate);
            }
        }
    }

    /// Checks a few of the filesystems that are due, and says whether there were any.
    async fn check_some(&self, checker: &HealthChecker) -> bool {
        let now = Instant::now();
        let mut due: Vec<(Instant, Key, Uid)> = {
            let watched = self.watched.lock();
            let due = watched.iter().filter(|(_, watched)| watched.due <= now);
            due.map(|(key, watched)| (watched.due, key.clone(), watched.mount)).collect()
        };
        due.sort_by_key(|(due, ..)| *due);
        let checks = due.iter().take(MAX_CONCURRENT_CHECKS).map(async |(_, key, mount)| {
            let health = self.check(*mount, checker).await;
            let pause = if health == Health::Ok { HEALTHY_INTERVAL } else { UNHEALTHY_INTERVAL };
            if let Some(watched) = self.watched.lock().get_mut(key) {
                watched.health = health;
                watched.due = now + pause;
            }
        });
        !futures_util::future::join_all(checks).await.is_empty()
    }

    async fn check(&self, mount: Uid, checker: &HealthChecker) -> Health {
        // The alert speaks for the mount while it is open, and nothing is known once it has been cleared.
        if self.engine.alerts().health_of(mount).is_some() {
            return Health::Unknown;
        }
        // Only its own options tell whether a FUSE server can be asked.
        let lacks_options = |table: &Table| {
            table.get(mount).is_some_and(|mount| mount.is_fuse() && !mount.is_complete())
        };
        let fields =
            if self.engine.last_table(lacks_options) { Fields::Complete } else { Fields::Known };
        let find = |View { table, .. }: &View<'_>| {
            let entry = table.entries_of([mount].into_iter()).pop()?;
            Some(FilesystemToCheck::with_those_above(&entry, table, None))
        };
        let filesystems = self.engine.current_table(fields, find).await.unwrap_or_default();
        let options = CheckOptions { deadline: Instant::now() + TIMEOUT, may_ask: true };
        let verdicts = checker.examine(&filesystems, options).await;
        verdicts.first().map_or(Health::Unknown, |verdict| verdict.health)
    }
}
