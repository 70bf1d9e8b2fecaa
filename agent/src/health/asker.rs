//! Sends health probes: a worker calls `statfs` on a mount, which its filesystem has to answer.
//!
//! A worker that is stuck on a dead server may be impossible to kill. So a filesystem has one probe at
//! a time, and everyone who asks meanwhile waits for that one.

use std::{collections::HashMap, future::pending, sync::Arc, time::Duration};

use futures_util::future::{BoxFuture, FutureExt};
use parking_lot::Mutex;
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};

use super::reply::Reply;
use crate::{
    detect::ProbeState,
    engine::Handle,
    event::Health,
    sys::{clock, procfs::Procfs},
    table::{Dev, Mount, Table},
    worker::{
        Pool, Supervision,
        findings::Place,
        protocol::{Note, Probe},
        signs,
    },
};

/// An asker gives up on a probe that has not even put its question in this time.
const LONGEST_APPROACH: Duration = Duration::from_secs(3);
/// While this many probes wait, only the executor can start another. Each is a process.
const MOST_PROBES: usize = 128;
/// How often a waiting probe checks that its filesystem is still mounted.
const MOUNT_CHECK_PERIOD: Duration = Duration::from_millis(250);
/// How often an asker checks for how long the probe has been waiting.
const SILENCE_CHECK_PERIOD: Duration = Duration::from_millis(20);
/// A probe of a filesystem that only another namespace has is killed after this long, since no table says
/// when its mount goes.
const FOREIGN_PROBE_LASTS: Duration = Duration::from_secs(5);

/// A future that resolves when a probe's worker is to be killed.
type Deadline = BoxFuture<'static, ()>;

/// A probe that has been sent and has not ended.
struct Pending {
    /// The id of the mount through which it asks.
    through: u32,
    /// Once the question has been put: the pid of the worker that waits, and since when.
    asking: Option<(u32, u64)>,
    reply: watch::Receiver<Option<Reply>>,
}

#[derive(Default)]
struct State {
    pending: HashMap<Dev, Pending>,
    /// How the latest probe ended of each filesystem that the detectors watch.
    outcomes: HashMap<Dev, Reply>,
}

#[derive(Clone)]
pub struct Asker {
    engine: Handle,
    workers: Pool,
    procfs: Procfs,
    state: Arc<Mutex<State>>,
}

/// Takes the notes of a probe's worker.
struct Listener<'a>(&'a Asker, Dev);

impl Extend<Note> for Listener<'_> {
    fn extend<Notes: IntoIterator<Item = Note>>(&mut self, notes: Notes) {
        for note in notes {
            if let (Note::Asking { worker, since }, Some(pending)) =
                (note, self.0.state.lock().pending.get_mut(&self.1))
            {
                pending.asking = Some((worker, since));
            }
        }
    }
}

impl Asker {
    pub fn new(engine: Handle, workers: Pool, procfs: Procfs) -> Self {
        Self { engine, workers, procfs, state: Arc::default() }
    }

    /// Waits for a filesystem's reply, until it has been silent for `patience` or `deadline` has come.
    ///
    /// Only the time counts in which the question was really with the filesystem. On an overloaded node
    /// it can take seconds to start a worker, and that says nothing about a server.
    pub async fn ask(&self, probe: Probe, patience: Duration, deadline: Instant) -> Reply {
        let (dev, began) = (probe.dev, Instant::now());
        let silence = async {
            loop {
                match self.waiting_since(dev, patience) {
                    Some(_) => return Reply::Silent,
                    None if Instant::now() >= deadline => return Reply::TooLate,
                    None if began.elapsed() >= LONGEST_APPROACH && !self.is_asking(dev) => {
                        return Reply::TooLate;
                    }
                    None => sleep(SILENCE_CHECK_PERIOD).await,
                }
            }
        };
        tokio::select! {
            biased;
            reply = self.await_reply(&probe, || None) => reply,
            reply = silence => reply,
        }
    }

    /// Waits for a reply from a mount's server until the future that `deadline` makes has resolved.
    ///
    /// A probe normally waits on a clone of the mount, and an unbindable mount cannot be cloned. A probe that
    /// this starts is killed at the deadline, so it can be allowed to hold such a mount itself.
    pub async fn ask_until<F>(&self, mount: &Mount, deadline: impl Fn() -> F) -> Reply
    where
        F: Future<Output = ()> + Send + 'static,
    {
        if let Some(reason) = why_not_to_ask(mount, true) {
            return Reply::Inconclusive(reason.to_owned());
        }
        let probe = Probe { place: Place::of(mount, None), dev: mount.dev, may_hold: true };
        tokio::select! {
            biased;
            () = deadline() => Reply::TooLate,
            reply = self.await_reply(&probe, || Some(deadline().boxed())) => reply,
        }
    }

    async fn await_reply(&self, probe: &Probe, deadline: impl Fn() -> Option<Deadline>) -> Reply {
        loop {
            let is_ours = match self.start(probe, deadline()) {
                Ok(is_ours) => is_ours,
                Err(refusal) => return refusal,
            };
            let running =
                self.state.lock().pending.get(&probe.dev).map(|it| (it.through, it.reply.clone()));
            let Some((through, mut reply)) = running else { continue };
            let reply = reply.wait_for(Option::is_some).await.ok().and_then(|reply| reply.clone());
            let reply = reply.unwrap_or(Reply::WorkerDied);
            let holds_for_this_mount = match reply {
                // A server is dead for all its mounts, but a directory that has gone from it makes
                // only the mounts of that directory stale.
                Reply::Alive(_) | Reply::Dead(Health::Stale, _) => through == probe.place.id,
                Reply::Dead(..) => true,
                _ => false,
            };
            if is_ours || holds_for_this_mount {
                return reply;
            }
        }
    }

    fn is_asking(&self, dev: Dev) -> bool {
        self.state.lock().pending.get(&dev).is_some_and(|pending| pending.asking.is_some())
    }

    /// When a filesystem was asked, if that is at least `long` ago and it has still not answered. A
    /// worker that has its answer, and only waits for a CPU, does not count.
    pub(super) fn waiting_since(&self, dev: Dev, long: Duration) -> Option<u64> {
        let (worker, since) = self.state.lock().pending.get(&dev)?.asking?;
        let is_waiting = u128::from(clock::monotonic().saturating_sub(since)) >= long.as_nanos()
            && self.procfs.is_asleep(worker)
            && signs::asking_since(&self.procfs, worker) == Some(since);
        is_waiting.then_some(since)
    }

    /// How the probing of a filesystem stands, for the detectors.
    pub(super) fn probe_state(&self, dev: Dev) -> ProbeState {
        if let Some(since) = self.waiting_since(dev, Duration::ZERO) {
            return ProbeState::Waiting { since };
        }
        let state = self.state.lock();
        match state.outcomes.get(&dev) {
            _ if state.pending.contains_key(&dev) => ProbeState::Starting,
            Some(Reply::Dead(Health::Unresponsive, _)) => ProbeState::Failed,
            _ => ProbeState::Idle,
        }
    }

    /// Why the latest probe of a filesystem could not be sent, if it could not.
    pub(super) fn obstacle(&self, dev: Dev) -> Option<String> {
        match self.state.lock().outcomes.get(&dev)? {
            Reply::Inconclusive(reason) | Reply::NoWorker(reason) => Some(reason.clone()),
            _ => None,
        }
    }

    pub(super) fn forget_unmounted(&self, is_mounted: impl Fn(&Dev) -> bool) {
        self.state.lock().outcomes.retain(|dev, _| is_mounted(dev));
    }

    /// Sends a probe whose reply nobody waits for. It gives the detectors a request to watch.
    pub(super) fn nudge(&self, dev: Dev) {
        let started = self
            .engine
            .last_table(|table| way_in(table, dev))
            .and_then(|place| self.start(&Probe { place, dev, may_hold: false }, None));
        let mut state = self.state.lock();
        match started {
            Err(refusal) => drop(state.outcomes.insert(dev, refusal)),
            // An entry makes each later probe of this filesystem leave its outcome here. Until then it holds
            // a value that means nothing to the detectors.
            Ok(_) => drop(state.outcomes.entry(dev).or_insert(Reply::TooLate)),
        }
    }

    /// Starts a probe, or gives false if the filesystem has one already. Only the executor gives a deadline.
    fn start(&self, probe: &Probe, deadline: Option<Deadline>) -> Result<bool, Reply> {
        let (mut state, dev) = (self.state.lock(), probe.dev);
        if state.pending.contains_key(&dev) {
            return Ok(false);
        }
        if deadline.is_none() && state.pending.len() >= MOST_PROBES {
            let reason =
                format!("{MOST_PROBES} other filesystems have a health probe that is unanswered");
            return Err(Reply::Inconclusive(reason));
        }
        let (tell, reply) = watch::channel(None);
        state.pending.insert(dev, Pending { through: probe.place.id, asking: None, reply });
        let (asker, probe) = (self.clone(), probe.clone());
        tokio::spawn(async move {
            let reply = asker.run(probe, deadline.unwrap_or_else(|| pending().boxed())).await;
            let mut state = asker.state.lock();
            state.pending.remove(&dev);
            state.outcomes.entry(dev).and_modify(|outcome| *outcome = reply.clone());
            tell.send_replace(Some(reply));
        });
        Ok(true)
    }

    async fn run(&self, probe: Probe, stop: Deadline) -> Reply {
        let (dev, is_foreign) = (probe.dev, probe.place.thread.is_some());
        // A probe keeps its filesystem alive, so it is killed when the last mount has gone.
        let unwanted = async {
            if is_foreign {
                sleep(FOREIGN_PROBE_LASTS).await;
            }
            while self.engine.last_table(|table| table.of_dev(dev).next().is_some()) {
                sleep(MOUNT_CHECK_PERIOD).await;
            }
        };
        let supervision = Supervision { stop, leave: pending(), notes: &mut Listener(self, dev) };
        tokio::select! {
            result = self.workers.supervise(probe, supervision) => Reply::of(result),
            () = unwanted => Reply::Inconclusive("it was unmounted, or it did not answer in time".to_owned()),
        }
    }
}

/// Why a mount with a server cannot be probed, if it cannot. `may_hold` is as in [`Probe`].
pub fn why_not_to_ask(mount: &Mount, may_hold: bool) -> Option<&'static str> {
    // The kernel itself answers for another user's FUSE mount, whatever state its server is in.
    let is_private = mount.is_fuse()
        && mount.has_super_option(b"allow_other") == Some(false)
        && mount.has_super_option(b"user_id=0") == Some(false);
    if is_private {
        return Some(
            "it is another user's FUSE mount without allow_other, whose server only that user can ask",
        );
    }
    (!may_hold && mount.propagation.ends_with(b"unbindable"))
        .then_some("it is unbindable, so asking its server could make somebody's unmount fail")
}

/// Chooses the mount through which a filesystem is probed.
fn way_in(table: &Table, dev: Dev) -> Result<Place, Reply> {
    let mut reason = "other mounts cover all of its mounts";
    for mount in table.of_dev(dev).filter_map(|uid| table.get(uid)) {
        if table.visible_at(&mount.target).is_some_and(|it| it.mount.uid == mount.uid) {
            match why_not_to_ask(mount, false) {
                None => return Ok(Place::of(mount, None)),
                Some(obstacle) => reason = obstacle,
            }
        }
    }
    Err(Reply::Inconclusive(reason.to_owned()))
}
