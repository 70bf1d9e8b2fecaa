//! Asks a filesystem's server for a sign of life, by having a worker call `statfs` on a mount of it.
//!
//! A worker that is stuck on a dead server may be impossible to kill. So a filesystem has one probe at
//! a time, and everyone who asks meanwhile waits for that one.

use std::{collections::HashMap, future::pending, sync::Arc, time::Duration};

use futures_util::future::{BoxFuture, FutureExt};
use parking_lot::Mutex;
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};

use super::verdict::{Health, Reply};
use crate::{
    engine::Handle,
    event::Text,
    sys::clock,
    table::{Dev, Mount, Table, Uid, split_options},
    worker::{Pool, protocol::Probe},
};

/// A server that has left a probe unanswered for this long is called `unresponsive`.
const PATIENCE: Duration = Duration::from_millis(1400);
/// While this many probes wait, none is started that has no deadline.
const MOST_PROBES: usize = 64;
/// How often a waiting probe checks that its filesystem is still mounted.
const MOUNT_CHECK_PERIOD: Duration = Duration::from_millis(250);

/// A future that resolves when a probe's worker is to be killed.
type Deadline = BoxFuture<'static, ()>;

/// A probe that has been sent and has not ended.
#[derive(Clone)]
struct Pending {
    /// When it was sent, on the monotonic clock.
    sent: u64,
    /// The mount through which it asks.
    through: Uid,
    reply: watch::Receiver<Option<Reply>>,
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

    /// The health of a mount, within two seconds. Without `may_probe`, only open alerts are consulted.
    pub async fn health(&self, mount: &Mount, may_probe: bool) -> Health {
        if !mount.is_served() {
            return Health::Ok;
        }
        let mut health = Health::Unknown;
        if may_probe {
            // A probe that was sent earlier has used up a part of the patience already.
            let waited = self.probing_since(mount.dev).map_or(0, |sent| clock::monotonic() - sent);
            let patience = PATIENCE.saturating_sub(Duration::from_nanos(waited));
            let reply = timeout(patience, self.ask(mount, || None)).await;
            health = reply.map_or(Health::Unresponsive, |reply| reply.health());
        }
        let has_alert = health == Health::Unknown && self.engine.is_unresponsive(mount);
        if has_alert { Health::Unresponsive } else { health }
    }

    /// Waits for a reply from a mount's server until the future that `deadline` makes has resolved.
    ///
    /// A probe that this starts is killed at the deadline. It can therefore be allowed to hold an
    /// unbindable mount, which other probes leave alone.
    pub async fn ask_until<F>(&self, mount: &Mount, deadline: impl Fn() -> F) -> Reply
    where
        F: Future<Output = ()> + Send + 'static,
    {
        tokio::select! {
            biased;
            () = deadline() => Reply::TooLate,
            reply = self.ask(mount, || Some(deadline().boxed())) => reply,
        }
    }

    async fn ask(&self, mount: &Mount, deadline: impl Fn() -> Option<Deadline>) -> Reply {
        loop {
            let is_ours = self.start(mount.dev, Some(mount.uid), deadline());
            let probe = self.pending.lock().get(&mount.dev).cloned();
            let Some(Pending { through, mut reply, .. }) = probe else {
                return Reply::Inconclusive;
            };
            let reply = reply.wait_for(Option::is_some).await.ok().and_then(|reply| reply.clone());
            let reply = reply.unwrap_or(Reply::Inconclusive);
            let holds_for_this_mount = match reply {
                // A server is dead for all its mounts, but a directory that has gone from it makes
                // only the mounts of that directory stale.
                Reply::Alive | Reply::Dead(Health::Stale, _) => through == mount.uid,
                Reply::Dead(..) => true,
                _ => false,
            };
            if is_ours || holds_for_this_mount {
                return reply;
            }
        }
    }

    /// When the probe of this filesystem was sent, if one is still unanswered.
    pub(super) fn probing_since(&self, dev: Dev) -> Option<u64> {
        self.pending.lock().get(&dev).map(|pending| pending.sent)
    }

    /// Sends a probe whose reply nobody waits for. It gives the detectors a request to watch.
    pub(super) fn nudge(&self, dev: Dev) {
        self.start(dev, None, None);
    }

    /// Starts a probe, through the `preferred` mount if that can be probed. Returns false if the
    /// filesystem has a probe already, or if none of its mounts can be probed.
    fn start(&self, dev: Dev, preferred: Option<Uid>, deadline: Option<Deadline>) -> bool {
        let (mut probes, has_deadline) = (self.pending.lock(), deadline.is_some());
        if probes.contains_key(&dev) || !has_deadline && probes.len() >= MOST_PROBES {
            return false;
        }
        let way_in = self.engine.last_table(|table| way_in(table, dev, preferred, has_deadline));
        let Some((through, target)) = way_in else { return false };
        let (tell, reply) = watch::channel(None);
        probes.insert(dev, Pending { sent: clock::monotonic(), through, reply });
        let (prober, deadline) = (self.clone(), deadline.unwrap_or_else(|| pending().boxed()));
        tokio::spawn(async move {
            // A probe keeps its filesystem alive, so it is killed when the last mount has gone.
            let unmounted = async {
                while prober.engine.last_table(|table| table.of_dev(dev).next().is_some()) {
                    sleep(MOUNT_CHECK_PERIOD).await;
                }
            };
            let reply = tokio::select! {
                result = prober.workers.run(Probe(target), deadline) => Reply::of(result),
                () = unmounted => Reply::Inconclusive,
            };
            prober.pending.lock().remove(&dev);
            tell.send_replace(Some(reply));
        });
        true
    }
}

/// Chooses the mount through which a filesystem is probed, and gives its uid and its target.
fn way_in(table: &Table, dev: Dev, preferred: Option<Uid>, may_hold: bool) -> Option<(Uid, Text)> {
    let can_be_probed = |mount: &&Mount| {
        // The kernel itself answers for another user's FUSE mount, whatever state its server is in.
        let is_private = mount.is_fuse()
            && mount.super_options.as_ref().is_some_and(|options| {
                !split_options(options).any(|it| matches!(it, b"allow_other" | b"user_id=0"))
            });
        // A probe asks through a clone of the mount. An unbindable mount cannot be cloned, so its probe
        // holds the mount itself, and other programs cannot unmount it meanwhile.
        let would_be_held = mount.propagation.ends_with(b"unbindable");
        let is_visible =
            table.visible_at(&mount.target).is_some_and(|it| it.mount.uid == mount.uid);
        !is_private && (may_hold || !would_be_held) && is_visible
    };
    let mut mounts =
        preferred.into_iter().chain(table.of_dev(dev)).filter_map(|uid| table.get(uid));
    mounts.find(can_be_probed).map(|mount| (mount.uid, mount.target.clone()))
}
