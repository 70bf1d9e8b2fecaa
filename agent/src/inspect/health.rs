//! Asks a filesystem's server for a sign of life. A superblock has one probe at a time.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};

use crate::{
    engine::Handle,
    event::Text,
    sys::clock,
    table::{Dev, Mount, Uid, split_options},
    worker::{Pool, WorkerError, protocol::Probe},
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
    through: Uid,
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

    /// A server is dead for all its mounts, but a directory that has gone is stale for its own.
    pub async fn health(&self, mount: &Mount) -> Health {
        let ask = async {
            loop {
                let is_ours = self.start(mount.dev, Some(mount.uid));
                let Some(Pending { sent, through, mut answer }) =
                    self.lock().get(&mount.dev).cloned()
                else {
                    return Health::Unknown;
                };
                let left = PATIENCE.saturating_sub(Duration::from_nanos(clock::monotonic() - sent));
                let Ok(answer) = timeout(left, answer.wait_for(Option::is_some)).await else {
                    return Health::Unresponsive;
                };
                let health = answer.ok().and_then(|health| *health).unwrap_or(Health::Unknown);
                if is_ours || through == mount.uid || !matches!(health, Health::Ok | Health::Stale)
                {
                    return health;
                }
            }
        };
        timeout(PATIENCE, ask).await.unwrap_or(Health::Unresponsive)
    }

    /// False if a probe is out already, or if no mount of the superblock can be asked.
    pub fn start(&self, dev: Dev, preferred: Option<Uid>) -> bool {
        let mut pending = self.lock();
        if pending.contains_key(&dev) || pending.len() >= MOST_PROBES {
            return false;
        }
        let Some((through, target)) = self.reachable_mount(dev, preferred) else { return false };
        let (tell, answer) = watch::channel(None);
        pending.insert(dev, Pending { sent: clock::monotonic(), through, answer });
        let prober = self.clone();
        tokio::spawn(async move {
            // A probe keeps its superblock alive, so it must not outlast the last mount.
            let unmounted = async {
                while prober.engine.lock().table().of_dev(dev).next().is_some() {
                    sleep(MOUNT_CHECK_PERIOD).await;
                }
            };
            let health = tokio::select! {
                result = prober.workers.run(Probe(target), std::future::pending()) => interpret(result),
                () = unmounted => Health::Unknown,
            };
            prober.lock().remove(&dev);
            tell.send_replace(Some(health));
        });
        true
    }

    fn reachable_mount(&self, dev: Dev, preferred: Option<Uid>) -> Option<(Uid, Text)> {
        let engine = self.engine.lock();
        let table = engine.table();
        let mut mounts =
            preferred.into_iter().chain(table.of_dev(dev)).filter_map(|uid| table.get(uid));
        mounts
            .find(|mount| {
                can_be_asked(mount)
                    && table.visible_at(&mount.target).is_some_and(|top| top.mount.uid == mount.uid)
            })
            .map(|mount| (mount.uid, mount.target.clone()))
    }
}

fn can_be_asked(mount: &Mount) -> bool {
    // The kernel answers for another user's FUSE server, whatever state that is in.
    let is_private = mount.is_fuse()
        && mount.super_options.as_ref().is_some_and(|options| {
            !split_options(options).any(|option| matches!(option, b"allow_other" | b"user_id=0"))
        });
    // An unbindable mount cannot be cloned, and a probe on the mount itself would keep it busy.
    !is_private && !mount.propagation.ends_with(b"unbindable")
}

fn interpret(result: Result<(), WorkerError>) -> Health {
    match result.map_err(|error| error.errno()) {
        // With ENOSYS, the server has answered that it lacks statfs.
        Ok(()) | Err(Some(Errno::NOSYS)) => Health::Ok,
        Err(Some(Errno::NOTCONN | Errno::CONNABORTED)) => Health::Disconnected,
        Err(Some(Errno::STALE)) => Health::Stale,
        Err(Some(Errno::TIMEDOUT | Errno::IO | Errno::HOSTDOWN | Errno::CONNREFUSED)) => {
            Health::Unresponsive
        }
        Err(_) => Health::Unknown,
    }
}
