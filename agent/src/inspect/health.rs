//! Asks a filesystem's server for a sign of life. A superblock has one probe at a time.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use serde::{Deserialize, Serialize};
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};

use crate::{
    engine::Handle,
    event::Text,
    sys::clock,
    table::Dev,
    worker::{
        Pool, WorkerError,
        protocol::{Job, JobError},
    },
};

/// A probe that has gone unanswered for this long means `unresponsive`.
const PATIENCE: Duration = Duration::from_millis(1400);
const MOST_PROBES: usize = 64;
const MOUNT_CHECK_PERIOD: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, Debug, Eq, PartialEq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Health {
    Ok,
    Unresponsive,
    Disconnected,
    Stale,
    Unknown,
}

#[derive(Clone)]
struct Pending {
    /// On the monotonic clock.
    sent: u64,
    answer: watch::Receiver<Option<Health>>,
}

#[derive(Clone)]
pub struct Prober {
    engine: Handle,
    workers: Pool,
    pending: Arc<Mutex<HashMap<Dev, Pending>>>,
}

impl Prober {
    pub fn new(engine: Handle, workers: Pool) -> Self {
        Self { engine, workers, pending: Arc::default() }
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<Dev, Pending>> {
        self.pending.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn probing_since(&self, dev: Dev) -> Option<u64> {
        self.lock().get(&dev).map(|pending| pending.sent)
    }

    pub async fn health(&self, dev: Dev) -> Health {
        self.start(dev);
        let Some(Pending { sent, mut answer }) = self.lock().get(&dev).cloned() else {
            return Health::Unknown;
        };
        let left = PATIENCE.saturating_sub(Duration::from_nanos(clock::monotonic() - sent));
        timeout(left, answer.wait_for(Option::is_some))
            .await
            .map_or(Health::Unresponsive, |answer| {
                answer.ok().and_then(|health| *health).unwrap_or(Health::Unknown)
            })
    }

    /// Does nothing if a probe is out already, or if no mount of the superblock can be reached.
    pub fn start(&self, dev: Dev) {
        let mut pending = self.lock();
        if pending.contains_key(&dev) || pending.len() >= MOST_PROBES {
            return;
        }
        let Some(target) = self.reachable_target(dev) else { return };
        let (tell, answer) = watch::channel(None);
        pending.insert(dev, Pending { sent: clock::monotonic(), answer });
        let prober = self.clone();
        tokio::spawn(async move {
            // A probe keeps its superblock alive, so it must not outlast the last mount.
            let unmounted = async {
                while prober.engine.lock().table().of_dev(dev).next().is_some() {
                    sleep(MOUNT_CHECK_PERIOD).await;
                }
            };
            let job = Job::Probe(target);
            let health = tokio::select! {
                result = prober.workers.run(&job, None, std::future::pending()) => interpret(result.map(drop)),
                () = unmounted => Health::Unknown,
            };
            prober.lock().remove(&dev);
            tell.send_replace(Some(health));
        });
    }

    fn reachable_target(&self, dev: Dev) -> Option<Text> {
        let engine = self.engine.lock();
        let table = engine.table();
        let mut mounts = table.of_dev(dev).filter_map(|uid| table.get(uid));
        mounts
            .find(|mount| {
                table.visible_at(&mount.target).is_some_and(|top| top.mount.uid == mount.uid)
            })
            .map(|mount| mount.target.clone())
    }
}

fn interpret(result: Result<(), WorkerError>) -> Health {
    match result {
        Ok(()) => Health::Ok,
        Err(WorkerError::Job(JobError::Refused { code, .. })) => match &*code {
            "ENOTCONN" | "ECONNABORTED" => Health::Disconnected,
            "ESTALE" => Health::Stale,
            "ETIMEDOUT" | "EIO" | "EHOSTDOWN" | "ECONNREFUSED" => Health::Unresponsive,
            // The server lacks statfs, and said so.
            "ENOSYS" => Health::Ok,
            _ => Health::Unknown,
        },
        Err(_) => Health::Unknown,
    }
}
