//! Sends health checks: a worker calls `statfs` on a mount, which its filesystem has to answer.
//!
//! A worker that is stuck on a dead server may be impossible to kill. So a filesystem has one check at
//! a time, and everyone who asks meanwhile waits for that one.

use std::{collections::HashMap, future::pending, sync::Arc, time::Duration};

use futures_util::future::{BoxFuture, FutureExt};
use mountscope_engine::{Handle, detect::CheckState};
use mountscope_model::{
    event::Health,
    table::{Dev, Mount, Table},
};
use mountscope_sys::{clock, procfs::Procfs};
use mountscope_worker::{
    Pool, Supervision,
    findings::Place,
    markers,
    protocol::{HealthCheck, ProgressMessage},
};
use parking_lot::Mutex;
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};

use super::reply::Reply;

/// A caller gives up on a check that has not even called `statfs` in this time.
const START_TIMEOUT: Duration = Duration::from_secs(3);
/// While this many checks wait, only the executor can start another. Each is a process.
const MAX_PENDING_CHECKS: usize = 128;
/// How often a waiting check confirms that its filesystem is still mounted.
const MOUNT_CHECK_PERIOD: Duration = Duration::from_millis(250);
/// How often a caller looks at how long the check has been waiting.
const SILENCE_CHECK_PERIOD: Duration = Duration::from_millis(20);
/// A check of a filesystem that only another namespace has is killed after this long, since no table says
/// when its mount goes.
const FOREIGN_CHECK_TIMEOUT: Duration = Duration::from_secs(5);

/// A future that resolves when a check's worker is to be killed.
type Deadline = BoxFuture<'static, ()>;

/// A check that has been sent and has not ended.
struct Pending {
    /// The id of the mount through which it asks.
    through: u32,
    /// Once `statfs` has been called: the pid of the worker that waits, and since when.
    asking: Option<(u32, clock::Monotonic)>,
    reply: watch::Receiver<Option<Reply>>,
}

#[derive(Default)]
struct State {
    pending: HashMap<Dev, Pending>,
    /// How the latest check ended of each filesystem that the detectors watch.
    outcomes: HashMap<Dev, Reply>,
}

#[derive(Clone)]
pub struct StatfsCaller {
    engine: Handle,
    workers: Pool,
    procfs: Procfs,
    state: Arc<Mutex<State>>,
}

/// Takes the progress messages of a check's worker.
struct ProgressListener<'a>(&'a StatfsCaller, Dev);

impl Extend<ProgressMessage> for ProgressListener<'_> {
    fn extend<Messages: IntoIterator<Item = ProgressMessage>>(&mut self, messages: Messages) {
        for message in messages {
            if let (ProgressMessage::Asking { worker, since }, Some(pending)) =
                (message, self.0.state.lock().pending.get_mut(&self.1))
            {
                pending.asking = Some((worker, since));
            }
        }
    }
}

impl StatfsCaller {
    pub fn new(engine: Handle, workers: Pool, procfs: Procfs) -> Self {
        Self { engine, workers, procfs, state: Arc::default() }
    }

    /// Waits for a filesystem's reply, until it has been silent for `timeout` or `deadline` has come.
    ///
    /// Only the time counts in which the question was really with the filesystem. On an overloaded node
    /// it can take seconds to start a worker, and that says nothing about a server.
    pub async fn ask(&self, check: HealthCheck, timeout: Duration, deadline: Instant) -> Reply {
        let dev = check.dev;
        let began = Instant::now();
        let silence = async {
            loop {
                match self.waiting_since(dev, timeout) {
                    Some(_) => return Reply::Silent,
                    None if Instant::now() >= deadline => return Reply::TooLate,
                    None if began.elapsed() >= START_TIMEOUT && !self.has_called_statfs(dev) => {
                        return Reply::TooLate;
                    }
                    None => sleep(SILENCE_CHECK_PERIOD).await,
                }
            }
        };
        tokio::select! {
            biased;
            reply = self.await_reply(&check, || None) => reply,
            reply = silence => reply,
        }
    }

    /// Waits for a reply from a mount's server until the future that `deadline` makes has resolved.
    ///
    /// A check normally waits on a clone of the mount, and an unbindable mount cannot be cloned. A check that
    /// this starts is killed at the deadline, so it can be allowed to hold such a mount itself.
    pub async fn ask_until<F>(&self, mount: &Mount, deadline: impl Fn() -> F) -> Reply
    where
        F: Future<Output = ()> + Send + 'static,
    {
        if let Some(reason) = obstacle_to_check(mount, Holding::Allowed) {
            return Reply::Inconclusive(reason.to_owned());
        }
        let check = HealthCheck { place: Place::of(mount, None), dev: mount.dev, may_hold: true };
        tokio::select! {
            biased;
            () = deadline() => Reply::TooLate,
            reply = self.await_reply(&check, || Some(deadline().boxed())) => reply,
        }
    }

    async fn await_reply(
        &self,
        check: &HealthCheck,
        deadline: impl Fn() -> Option<Deadline>,
    ) -> Reply {
        loop {
            let is_ours = match self.start(check, deadline()) {
                Ok(is_ours) => is_ours,
                Err(refusal) => return refusal,
            };
            let running = self
                .state
                .lock()
                .pending
                .get(&check.dev)
                .map(|running| (running.through, running.reply.clone()));
            let Some((through, mut reply)) = running else { continue };
            let reply = reply.wait_for(Option::is_some).await.ok().and_then(|reply| reply.clone());
            let reply = reply.unwrap_or(Reply::WorkerDied);
            let holds_for_this_mount = match reply {
                // A server is dead for all its mounts, but a directory that has gone from it makes
                // only the mounts of that directory stale.
                Reply::Alive(_) | Reply::Dead(Health::Stale, _) => through == check.place.id,
                Reply::Dead(..) => true,
                _ => false,
            };
            if is_ours || holds_for_this_mount {
                return reply;
            }
        }
    }

    fn has_called_statfs(&self, dev: Dev) -> bool {
        self.state.lock().pending.get(&dev).is_some_and(|pending| pending.asking.is_some())
    }

    /// When a filesystem was asked, if that is at least `timeout` ago and it has still not answered. A
    /// worker that has its answer, and only waits for a CPU, does not count.
    pub(super) fn waiting_since(&self, dev: Dev, timeout: Duration) -> Option<clock::Monotonic> {
        let (worker, since) = self.state.lock().pending.get(&dev)?.asking?;
        let is_waiting = clock::monotonic() - since >= timeout
            && self.procfs.is_asleep(worker)
            && markers::asking_since(&self.procfs, worker) == Some(since);
        is_waiting.then_some(since)
    }

    /// How the health check of a filesystem stands, for the detectors.
    pub(super) fn check_state(&self, dev: Dev) -> CheckState {
        if let Some(since) = self.waiting_since(dev, Duration::ZERO) {
            return CheckState::Waiting { since };
        }
        let state = self.state.lock();
        match state.outcomes.get(&dev) {
            _ if state.pending.contains_key(&dev) => CheckState::Starting,
            Some(Reply::Dead(Health::Unresponsive, _)) => CheckState::Failed,
            _ => CheckState::Idle,
        }
    }

    /// Why the latest check of a filesystem could not be sent, if it could not.
    pub(super) fn obstacle(&self, dev: Dev) -> Option<String> {
        match self.state.lock().outcomes.get(&dev)? {
            Reply::Inconclusive(reason) | Reply::NoWorker(reason) => Some(reason.clone()),
            _ => None,
        }
    }

    pub(super) fn forget_unmounted(&self, is_mounted: impl Fn(&Dev) -> bool) {
        self.state.lock().outcomes.retain(|dev, _| is_mounted(dev));
    }

    /// Sends a check whose reply nobody waits for. It gives the detectors a request to watch.
    pub(super) fn check_in_background(&self, dev: Dev) {
        let started = self
            .engine
            .last_table(|table| mount_to_check(table, dev))
            .and_then(|place| self.start(&HealthCheck { place, dev, may_hold: false }, None));
        let mut state = self.state.lock();
        match started {
            Err(refusal) => drop(state.outcomes.insert(dev, refusal)),
            // An entry makes each later check of this filesystem leave its outcome here. Until then it holds
            // a value that means nothing to the detectors.
            Ok(_) => drop(state.outcomes.entry(dev).or_insert(Reply::TooLate)),
        }
    }

    /// Starts a check, or gives false if the filesystem has one already. Only the executor gives a deadline.
    fn start(&self, check: &HealthCheck, deadline: Option<Deadline>) -> Result<bool, Reply> {
        let mut state = self.state.lock();
        let dev = check.dev;
        if state.pending.contains_key(&dev) {
            return Ok(false);
        }
        if deadline.is_none() && state.pending.len() >= MAX_PENDING_CHECKS {
            let reason = format!(
                "{MAX_PENDING_CHECKS} other filesystems have a health check that is unanswered"
            );
            return Err(Reply::Inconclusive(reason));
        }
        let (sender, reply) = watch::channel(None);
        state.pending.insert(dev, Pending { through: check.place.id, asking: None, reply });
        let statfs = self.clone();
        let check = check.clone();
        tokio::spawn(async move {
            let reply = statfs.run(check, deadline.unwrap_or_else(|| pending().boxed())).await;
            let mut state = statfs.state.lock();
            state.pending.remove(&dev);
            state.outcomes.entry(dev).and_modify(|outcome| *outcome = reply.clone());
            sender.send_replace(Some(reply));
        });
        Ok(true)
    }

    async fn run(&self, check: HealthCheck, stop: Deadline) -> Reply {
        let dev = check.dev;
        let is_foreign = check.place.thread.is_some();
        // A check keeps its filesystem alive, so it is killed when the last mount has gone.
        let unwanted = async {
            if is_foreign {
                sleep(FOREIGN_CHECK_TIMEOUT).await;
            }
            while self.engine.last_table(|table| table.of_dev(dev).next().is_some()) {
                sleep(MOUNT_CHECK_PERIOD).await;
            }
        };
        let supervision =
            Supervision { stop, leave: pending(), progress: &mut ProgressListener(self, dev) };
        tokio::select! {
            result = self.workers.supervise(check, supervision) => Reply::of(result),
            () = unwanted => Reply::Inconclusive("it was unmounted, or it did not answer in time".to_owned()),
        }
    }
}

/// Whether a health check may open a mount that cannot be cloned. Nobody can unmount it meanwhile.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Holding {
    Allowed,
    Forbidden,
}

/// Why a remote mount cannot be checked, if it cannot.
pub fn obstacle_to_check(mount: &Mount, holding: Holding) -> Option<&'static str> {
    // The kernel itself answers for another user's FUSE mount, whatever state its server is in.
    let is_private = mount.is_fuse()
        && mount.has_super_option(b"allow_other") == Some(false)
        && mount.has_super_option(b"user_id=0") == Some(false);
    if is_private {
        return Some(
            "it is another user's FUSE mount without allow_other, whose server only that user can ask",
        );
    }
    (holding == Holding::Forbidden && mount.propagation.ends_with(b"unbindable"))
        .then_some("it is unbindable, so asking its server could make somebody's unmount fail")
}

/// Chooses the mount through which a filesystem is checked.
fn mount_to_check(table: &Table, dev: Dev) -> Result<Place, Reply> {
    let mut reason = "other mounts cover all of its mounts";
    for mount in table.of_dev(dev).filter_map(|uid| table.get(uid)) {
        if table.visible_at(&mount.target).is_some_and(|top| top.mount.uid == mount.uid) {
            match obstacle_to_check(mount, Holding::Forbidden) {
                None => return Ok(Place::of(mount, None)),
                Some(obstacle) => reason = obstacle,
            }
        }
    }
    Err(Reply::Inconclusive(reason.to_owned()))
}

#[cfg(test)]
mod tests {
    use super::{Reply, mount_to_check};
    use crate::fixtures::{assert_says, dev, table};

    #[test]
    fn a_background_check_goes_through_a_mount_that_it_can_reach_and_clone() {
        let first = "2 1 0:50 / /first rw - nfs4 server:/export rw";
        let unbindable = "2 1 0:50 / /first rw unbindable - nfs4 server:/export rw";
        let second = "3 1 0:50 / /second rw - nfs4 server:/export rw";
        let cover = "4 2 0:60 / /first rw - tmpfs tmpfs rw";
        #[rustfmt::skip]
        let cases: &[(&[&str], &str)] = &[
            (&[first, second], "/first"),
            (&[first, second, cover], "/second"),
            (&[unbindable, second], "/second"),
            (&[first, cover], "cover all of its mounts"),
            (&[unbindable], "it is unbindable"),
        ];
        for (mounts, expected) in cases {
            match mount_to_check(&table(mounts), dev("0:50")) {
                Ok(place) => assert_eq!(place.target.to_string(), *expected),
                Err(Reply::Inconclusive(reason)) => assert_says(&reason, expected),
                Err(_) => panic!("{mounts:?} gave a conclusive reply without a check"),
            }
        }
    }
}
