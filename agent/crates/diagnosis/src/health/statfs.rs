//! Sends health checks, and remembers how they have ended. In a check, a worker calls `statfs` on a mount, which its
//! filesystem has to answer.
//!
//! A worker that is stuck on a dead server may be impossible to kill. So a filesystem has one check at
//! a time, and everyone who asks meanwhile waits for that one.

use std::{future::pending, sync::Arc, time::Duration};

use foldhash::{HashMap, HashSet};
use futures_util::future::{BoxFuture, FutureExt};
use mountscope_model::{backoff::Backoff, table::Dev};
use mountscope_sys::{
    clock::{self, Monotonic},
    procfs::Procfs,
};
use mountscope_worker::{
    Pool, Supervision,
    findings::Checked,
    markers,
    protocol::{HealthCheck, ProgressMessage},
};
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, watch},
    time::{Instant, sleep},
};

use super::{
    Fault, Part, Progress,
    reply::{NO_ROOT, Reply},
};

/// A caller gives up on a check that has not even called `statfs` in this time.
const START_TIMEOUT: Duration = Duration::from_secs(3);
/// While this many checks wait, only the executor and the CSI plugin can start another. Each is a process.
const MAX_PENDING_CHECKS: usize = 1024;
/// How often a caller looks at how long the check has been waiting.
const SILENCE_CHECK_PERIOD: Duration = Duration::from_millis(20);
/// A check through another namespace is not abandoned before this, since that namespace may not have been read yet.
const FOREIGN_CHECK_TIMEOUT: Duration = Duration::from_secs(5);

/// A future that resolves when a check's worker is to be killed.
pub type Deadline = BoxFuture<'static, ()>;

/// A question to one part of a filesystem.
#[derive(Clone)]
pub struct Question {
    pub check: HealthCheck,
    pub part: Part,
    /// Whether a request of kubelet or of the executor waits for it, so that it is sent however many others hang.
    pub is_for_request: bool,
}

/// What one part of a filesystem has answered so far.
#[derive(Default)]
pub struct Answers {
    /// The latest reply that said something of it.
    pub reply: Option<Reply>,
    /// Why the latest check told nothing, if it did not.
    pub obstacle: Option<String>,
    /// Since when its server has been silent, once that has lasted long enough to count.
    pub silent_since: Option<Monotonic>,
}

/// A check that has been sent and has not ended.
struct Pending {
    /// The id of the mount through which it asks.
    through: u32,
    /// Once `statfs` has been called: the pid of the worker that waits, and since when.
    asking: Option<(u32, Monotonic)>,
    reply: watch::Receiver<Option<Reply>>,
    may_be_abandoned_from: Instant,
    abandon: Arc<Notify>,
}

#[derive(Default)]
struct History {
    /// The latest conclusive reply of each part, and the obstacle that a later check has met.
    parts: HashMap<Part, (Option<Reply>, Option<String>)>,
    silent_since: Option<Monotonic>,
    answered: Monotonic,
}

#[derive(Default)]
struct State {
    pending: HashMap<Dev, Pending>,
    histories: HashMap<Dev, History>,
    /// The filesystems of which a check has begun or ended since this was last taken.
    have_news: HashSet<Dev>,
}

#[derive(Clone)]
pub struct StatfsCaller {
    progress: Progress,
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

/// What the checks have found.
impl StatfsCaller {
    pub fn new(progress: Progress, workers: Pool, procfs: Procfs) -> Self {
        Self { progress, workers, procfs, state: Arc::default() }
    }

    pub fn answers(&self, dev: Dev, part: &Part) -> Answers {
        let state = self.state.lock();
        let Some(history) = state.histories.get(&dev) else { return Answers::default() };
        let (reply, obstacle) = history.parts.get(part).cloned().unwrap_or_default();
        Answers { reply, obstacle, silent_since: history.silent_since }
    }

    /// When a filesystem last answered a check.
    pub fn answered(&self, dev: Dev) -> Option<Monotonic> {
        Some(self.state.lock().histories.get(&dev)?.answered)
    }

    pub fn is_pending(&self, dev: Dev) -> bool {
        self.state.lock().pending.contains_key(&dev)
    }

    pub fn take_news(&self) -> HashSet<Dev> {
        std::mem::take(&mut self.state.lock().have_news)
    }

    pub fn record(&self, dev: Dev, part: &Part, reply: &Reply) {
        let state = &mut *self.state.lock();
        state.have_news.insert(dev);
        let history = state.histories.entry(dev).or_default();
        let (conclusive, obstacle) = history.parts.entry(part.clone()).or_default();
        *obstacle = reply.obstacle();
        if obstacle.is_none() {
            *conclusive = Some(reply.clone());
            history.silent_since = None;
            if !matches!(reply, Reply::Dead(Fault::ServerError(_), _)) {
                history.answered = clock::monotonic();
            }
        }
    }

    /// Takes note that a worker of some process has been waiting for this filesystem since then.
    pub fn record_silence(&self, dev: Dev, since: Monotonic) {
        self.state.lock().histories.entry(dev).or_default().silent_since.get_or_insert(since);
    }

    /// Decides whether a filesystem's server counts as silent, which it does once a check has waited for `timeout`.
    /// A server that completes other requests meanwhile is only busy, and one that is slow is given longer.
    pub fn settle_silence(&self, dev: Dev, timeout: Duration) -> Option<Monotonic> {
        let was_silent = self.state.lock().histories.get(&dev)?.silent_since;
        let since = was_silent.or_else(|| self.waiting_since(dev, timeout))?;
        self.progress.look_at_replies(dev);
        let since = since.max(self.progress.completed(dev).unwrap_or_default());
        let is_silent = was_silent == Some(since)
            || clock::monotonic() - since >= self.progress.timeout(dev, timeout);
        let state = &mut *self.state.lock();
        let history = state.histories.get_mut(&dev)?;
        history.silent_since = is_silent.then_some(since);
        if history.silent_since != was_silent {
            state.have_news.insert(dev);
        }
        history.silent_since
    }

    /// Kills the check of a filesystem that has no mount any more, since the check keeps it alive.
    pub fn abandon(&self, dev: Dev) {
        let state = self.state.lock();
        if let Some(pending) = state
            .pending
            .get(&dev)
            .filter(|pending| Instant::now() >= pending.may_be_abandoned_from)
        {
            pending.abandon.notify_one();
        }
    }

    /// Forgets a filesystem that has gone. The kernel gives its number to the next.
    pub fn forget(&self, dev: Dev) {
        self.state.lock().histories.remove(&dev);
        self.progress.forget(dev);
    }

    /// When a filesystem was asked, if that is at least `timeout` ago and it has still not answered. A
    /// worker that has its answer, and only waits for a CPU, does not count.
    pub fn waiting_since(&self, dev: Dev, timeout: Duration) -> Option<Monotonic> {
        let (worker, since) = self.state.lock().pending.get(&dev)?.asking?;
        let is_waiting = clock::monotonic() - since >= timeout
            && self.procfs.is_asleep(worker)
            && markers::asking_since(&self.procfs, worker) == Some(since);
        is_waiting.then_some(since)
    }
}

/// The sending of checks.
impl StatfsCaller {
    /// Waits for a filesystem's reply, until it has been silent for `timeout` or `deadline` has come.
    ///
    /// Only the time counts in which the question was really with the filesystem. On an overloaded node
    /// it can take seconds to start a worker, and that says nothing about a server.
    pub async fn ask(&self, question: &Question, timeout: Duration, deadline: Instant) -> Reply {
        let dev = question.check.dev;
        let began = Instant::now();
        let silence = async {
            loop {
                match self.waiting_since(dev, timeout) {
                    Some(_) => return Reply::Silent,
                    None if Instant::now() >= deadline => return Reply::TooLate,
                    None if began.elapsed() >= START_TIMEOUT && self.asking(dev).is_none() => {
                        return Reply::TooLate;
                    }
                    None => sleep(SILENCE_CHECK_PERIOD).await,
                }
            }
        };
        tokio::select! {
            biased;
            reply = self.await_reply(question, || pending().boxed()) => reply,
            reply = silence => reply,
        }
    }

    /// Waits for a filesystem's reply. A check that this starts is killed when the future of `deadline` resolves.
    pub async fn await_reply(&self, question: &Question, deadline: impl Fn() -> Deadline) -> Reply {
        let HealthCheck { place, dev, .. } = &question.check;
        loop {
            let is_ours = match self.start(question, deadline()) {
                Ok(is_ours) => is_ours,
                Err(refusal) => return refusal,
            };
            let running = self
                .state
                .lock()
                .pending
                .get(dev)
                .map(|running| (running.through, running.reply.clone()));
            let Some((through, mut reply)) = running else { continue };
            let reply = reply.wait_for(Option::is_some).await.ok().and_then(|reply| reply.clone());
            let reply = reply.unwrap_or(Reply::WorkerDied);
            let holds_for_this_mount = match reply {
                // A server is dead for all its mounts, but a directory that has gone from it makes
                // only the mounts of that directory stale.
                Reply::Alive(_) | Reply::Dead(Fault::Stale, _) => through == place.id,
                Reply::Dead(..) => true,
                _ => false,
            };
            if is_ours || holds_for_this_mount {
                return reply;
            }
        }
    }

    fn asking(&self, dev: Dev) -> Option<(u32, Monotonic)> {
        self.state.lock().pending.get(&dev)?.asking
    }

    /// Starts a check, or gives false if the filesystem has one already.
    fn start(&self, question: &Question, deadline: Deadline) -> Result<bool, Reply> {
        let mut state = self.state.lock();
        let HealthCheck { place, dev, .. } = &question.check;
        let dev = *dev;
        if state.pending.contains_key(&dev) {
            return Ok(false);
        }
        if !question.is_for_request && state.pending.len() >= MAX_PENDING_CHECKS {
            let reason = format!(
                "{MAX_PENDING_CHECKS} other filesystems have a health check that is unanswered"
            );
            return Err(Reply::Inconclusive(reason));
        }
        let (sender, reply) = watch::channel(None);
        let abandon = Arc::new(Notify::new());
        let grace = if place.thread.is_some() { FOREIGN_CHECK_TIMEOUT } else { Duration::ZERO };
        let may_be_abandoned_from = Instant::now() + grace;
        let pending = Pending {
            through: place.id,
            asking: None,
            reply,
            may_be_abandoned_from,
            abandon: abandon.clone(),
        };
        state.pending.insert(dev, pending);
        state.have_news.insert(dev);
        state.histories.entry(dev).or_default();
        self.progress.look_at_replies(dev);
        let statfs = self.clone();
        let Question { check, part, .. } = question.clone();
        tokio::spawn(async move {
            let reply = tokio::select! {
                reply = statfs.run(check, deadline) => reply,
                () = abandon.notified() => {
                    Reply::Inconclusive("it was unmounted, or it did not answer in time".to_owned())
                }
            };
            let asked = statfs.state.lock().pending.remove(&dev).and_then(|pending| pending.asking);
            if let (Reply::Alive(_), Some((_, since))) = (&reply, asked) {
                statfs.progress.note_answer(dev, clock::monotonic() - since);
            }
            statfs.record(dev, &part, &reply);
            sender.send_replace(Some(reply));
        });
        Ok(true)
    }

    async fn run(&self, check: HealthCheck, mut stop: Deadline) -> Reply {
        let dev = check.dev;
        loop {
            let supervision = Supervision {
                stop: &mut stop,
                leave: pending(),
                progress: &mut ProgressListener(self, dev),
            };
            match self.workers.supervise(check.clone(), supervision).await {
                Ok(Checked::Answered(space)) => return Reply::Alive(space),
                Ok(Checked::Refused) => {
                    return Reply::Dead(Fault::Refused, "Permission denied".to_owned());
                }
                Ok(Checked::HasNoRoot) => return Reply::Dead(Fault::Stale, NO_ROOT.to_owned()),
                Ok(Checked::ShutDown) => {
                    return Reply::Dead(Fault::ClientShutDown, "it has been shut down".to_owned());
                }
                Ok(Checked::LeftToAnother) => {}
                Err(error) => return Reply::of(Err(error)),
            }
            // The other worker's wait is as good as ours. It may be that of an earlier daemon, and last for days.
            let mut backoff = Backoff::new(SILENCE_CHECK_PERIOD, Duration::from_secs(3));
            let is_waiting =
                |(worker, since)| markers::asking_since(&self.procfs, worker) == Some(since);
            while self.asking(dev).is_some_and(is_waiting) {
                tokio::select! {
                    () = &mut stop => return Reply::TooLate,
                    () = sleep(backoff.next_delay()) => {}
                }
            }
        }
    }
}
