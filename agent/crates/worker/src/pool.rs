//! Lends out workers, reuses those that finish, and disposes of those that do not.

use std::{collections::HashSet, future::pending, io, sync::Arc, time::Duration};

use mountscope_model::event::Text;
use mountscope_sys::{process, procfs::Procfs};
use parking_lot::{Mutex, MutexGuard};
use rustix::process::{WaitId, WaitIdOptions, waitid};
use serde::de::DeserializeOwned;
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::watch,
    time::{Instant, sleep, timeout, timeout_at},
};

use super::{
    cgroup::Placement,
    leftover_workers::LeftoverWorkers,
    process::{CgroupChoice, Worker},
    protocol::{AnyJob, Follow, Job, JobError, Message, ProgressMessage},
};

/// The most idle workers that are kept after a burst. Starting a worker costs as much as a dozen
/// requests, so they are kept for [`SPARE_LIFETIME`], and then cut down to [`IDLE_AT_REST`].
const MAX_IDLE: usize = 32;
const SPARE_LIFETIME: Duration = Duration::from_secs(5);
const IDLE_AT_REST: usize = 4;
/// How long a worker may go on with the teardown after a lazy unmount before it is killed. NFS
/// gives up on a dead server after six minutes.
const TEARDOWN_TIMEOUT: Duration = Duration::from_secs(600);

#[derive(Debug, thiserror::Error)]
pub enum WorkerError {
    #[error("cannot start a worker process: {0}")]
    Spawn(#[from] io::Error),
    #[error("the worker process died")]
    Died,
    #[error("there was no answer in time: a filesystem on that path may be hung")]
    Stopped,
    #[error("the worker was left to finish by itself")]
    Left,
    #[error(transparent)]
    Job(#[from] JobError),
}

impl WorkerError {
    /// The reason in words that suit a job which was given no path.
    pub fn reason(&self) -> String {
        if let Self::Stopped = self { "the time ran out".to_owned() } else { self.to_string() }
    }

    /// The kernel's reason, if it was the kernel that refused the job.
    pub fn errno(&self) -> Option<rustix::io::Errno> {
        if let Self::Job(error) = self { error.errno() } else { None }
    }
}

/// How a running job is watched.
pub struct Supervision<'a, Stop, Leave, Progress> {
    /// Once this resolves the worker is killed, and the job ends when the worker has gone.
    pub stop: Stop,
    /// Once this resolves the job ends at once, and the worker is left to finish by itself.
    pub leave: Leave,
    /// Receives the progress messages that the worker sends during the job, however the job ends.
    pub progress: &'a mut Progress,
}

#[derive(Default)]
struct State {
    idle: Vec<Worker>,
    /// Whether a task is waiting to end the idle workers that a burst has left.
    is_trim_due: bool,
    /// The pids of the workers. Each is reaped by its own [`Worker`], so `reap_orphans` must leave
    /// them alone.
    owned: HashSet<i32>,
}

#[derive(Clone)]
pub struct Pool {
    procfs: Procfs,
    state: Arc<Mutex<State>>,
    observer: Option<Observer>,
    /// If workers are to leave this process's cgroup, how that went for the latest.
    placement: Option<watch::Sender<Placement>>,
}

/// Whether a worker has a job. One that is killed, or left to finish by itself, is never free again.
#[derive(Clone, Copy, Eq, PartialEq)]
pub enum WorkerState {
    Busy,
    Free,
}

/// Is told a worker's pid when that begins a job, and when it is free for another.
type Observer = Arc<dyn Fn(u32, WorkerState) + Send + Sync>;

/// A worker on loan. If the borrower goes away, the worker is still killed and reaped.
struct Loan {
    worker: Option<Worker>,
    pool: Pool,
}

impl Drop for Loan {
    fn drop(&mut self) {
        if let (Some(worker), Ok(runtime)) =
            (self.worker.take(), tokio::runtime::Handle::try_current())
        {
            let pool = self.pool.clone();
            runtime.spawn(async move { pool.dispose_of(worker).await });
        }
    }
}

impl Pool {
    pub fn new(procfs: Procfs) -> Self {
        if let Err(error) = process::keep_child_statuses() {
            tracing::warn!("cannot reset SIGCHLD: {error}");
        }
        Self { procfs, state: Arc::default(), observer: None, placement: None }
    }

    /// Has each worker leave this process's cgroup, and tells how that goes. One worker is started at once,
    /// so that a failure is known before any work depends on it. Call this before the pool is cloned.
    pub fn move_workers_out(&mut self) -> watch::Receiver<Placement> {
        let (sender, receiver) = watch::channel(Placement::NothingToLeave);
        self.placement = Some(sender);
        let pool = self.clone();
        tokio::spawn(async move {
            if let Ok(Loan { worker: Some(worker), .. }) = &mut pool.borrow()
                && let Ok(Message::Placed(placement)) = worker.receive::<()>().await
            {
                pool.record(placement);
            }
        });
        receiver
    }

    fn record(&self, placement: Placement) {
        if let Some(sender) = &self.placement {
            sender.send_replace(placement);
        }
    }

    /// The same pool, with an observer for the jobs that are run through the result.
    pub fn with_observer(
        &self,
        observer: impl Fn(u32, WorkerState) + Send + Sync + 'static,
    ) -> Self {
        Self { observer: Some(Arc::new(observer)), ..self.clone() }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    /// Makes this process a subreaper, and reaps the processes that workers and helpers leave
    /// behind. As PID 1 of a container, the daemon would have to do that anyway.
    pub fn adopt_orphans(&self) -> io::Result<()> {
        nix::sys::prctl::set_child_subreaper(true)?;
        let pool = self.clone();
        let mut exits = signal(SignalKind::child())?;
        tokio::spawn(async move {
            while exits.recv().await.is_some() {
                pool.reap_orphans();
            }
        });
        Ok(())
    }

    fn reap_orphans(&self) {
        // Look at which child has exited before reaping it. Reaping a worker here would steal the
        // exit status from its owner.
        while let Some(pid) = process::exited_child() {
            let mut state = self.lock();
            if let Some(index) = state.idle.iter().position(|worker| worker.pid == pid) {
                drop(Loan { worker: Some(state.idle.swap_remove(index)), pool: self.clone() });
            }
            if state.owned.contains(&pid.as_raw_pid())
                || waitid(WaitId::Pid(pid), WaitIdOptions::EXITED | WaitIdOptions::NOHANG).is_err()
            {
                return;
            }
        }
    }

    /// Finds the workers of an earlier daemon that are still unmounting. This scans all processes,
    /// so call it once, before any job is run.
    pub fn leftover_workers(&self) -> LeftoverWorkers {
        LeftoverWorkers::find(&self.procfs)
    }

    /// Runs a job. Once `stop` resolves the worker is killed, and this returns when it has gone.
    pub async fn run<J: Job>(
        &self,
        job: J,
        stop: impl Future<Output = ()>,
    ) -> Result<J::Answer, WorkerError> {
        self.supervise(job, Supervision { stop, leave: pending(), progress: &mut Vec::new() }).await
    }

    /// Runs a job, and gives up on it in time even if its worker cannot be killed.
    pub async fn run_for<J: Job>(
        &self,
        job: J,
        timeout: Duration,
    ) -> Result<J::Answer, WorkerError> {
        self.run_until(job, Instant::now() + timeout).await
    }

    /// As [`Self::run_for`], with a time instead of a duration.
    pub async fn run_until<J: Job>(
        &self,
        job: J,
        deadline: Instant,
    ) -> Result<J::Answer, WorkerError> {
        self.gather(job, deadline, &mut Vec::new()).await
    }

    /// As [`Self::run_until`]. The progress messages that the worker has sent by then are kept, however it ends.
    pub async fn gather<J: Job>(
        &self,
        job: J,
        deadline: Instant,
        progress: &mut Vec<ProgressMessage>,
    ) -> Result<J::Answer, WorkerError> {
        let job = self.supervise(job, Supervision { stop: pending(), leave: pending(), progress });
        timeout_at(deadline, job).await.unwrap_or(Err(WorkerError::Stopped))
    }

    pub async fn supervise<J: Job>(
        &self,
        job: J,
        Supervision { stop, leave, progress }: Supervision<
            '_,
            impl Future<Output = ()>,
            impl Future<Output = ()>,
            impl Extend<ProgressMessage>,
        >,
    ) -> Result<J::Answer, WorkerError> {
        let mut loan = self.borrow()?;
        let Some(worker) = &mut loan.worker else { return Err(WorkerError::Died) };
        let pid = worker.pid.as_raw_pid().unsigned_abs();
        let tell = |state| self.observer.iter().for_each(|observer| observer(pid, state));
        tell(WorkerState::Busy);
        let error = tokio::select! {
            biased;
            () = stop => WorkerError::Stopped,
            finished = exchange(self, worker, job.into(), progress) => match finished {
                Ok(result) => {
                    tell(WorkerState::Free);
                    self.take_back(loan);
                    return Ok(result?);
                }
                Err(_) => WorkerError::Died,
            },
            () = leave => {
                tokio::spawn(async move {
                    if let Some(worker) = &mut loan.worker {
                        let _ = timeout(TEARDOWN_TIMEOUT, worker.receive::<()>()).await;
                    }
                    drop(loan);
                });
                return Err(WorkerError::Left);
            }
        };
        // Whatever killed this worker may have killed the idle ones too. Drop them, or each would
        // use up one of the caller's retries.
        if matches!(error, WorkerError::Died) {
            self.keep_idle(0);
        }
        if let Some(worker) = loan.worker.take() {
            progress.extend(self.dispose_of(worker).await);
        }
        Err(error)
    }

    /// Resolves the symlinks and `..` in an absolute path.
    pub async fn follow(&self, path: Text, timeout: Duration) -> Result<Text, WorkerError> {
        self.run_for(Follow(path), timeout).await
    }

    fn take_back(&self, mut loan: Loan) {
        let mut state = self.lock();
        if state.idle.len() < MAX_IDLE {
            state.idle.extend(loan.worker.take());
        }
        if state.idle.len() > IDLE_AT_REST && !std::mem::replace(&mut state.is_trim_due, true) {
            let pool = self.clone();
            tokio::spawn(async move {
                sleep(SPARE_LIFETIME).await;
                pool.lock().is_trim_due = false;
                pool.keep_idle(IDLE_AT_REST);
            });
        }
    }

    /// Ends the workers that have been idle longest, until `count` are left.
    fn keep_idle(&self, count: usize) {
        let mut state = self.lock();
        let surplus = state.idle.len().saturating_sub(count);
        for worker in state.idle.drain(..surplus) {
            drop(Loan { worker: Some(worker), pool: self.clone() });
        }
    }

    fn borrow(&self) -> io::Result<Loan> {
        let mut state = self.lock();
        let cgroup =
            if self.placement.is_some() { CgroupChoice::Leave } else { CgroupChoice::Stay };
        let spawn = || Worker::spawn(&self.procfs, cgroup);
        let worker = state.idle.pop().map_or_else(spawn, Ok)?;
        state.owned.insert(worker.pid.as_raw_pid());
        Ok(Loan { worker: Some(worker), pool: self.clone() })
    }

    /// Kills a worker and its helper, and waits until they have gone. Returns the progress messages that the
    /// worker had sent and that were still unread.
    async fn dispose_of(&self, mut worker: Worker) -> Vec<ProgressMessage> {
        worker.kill();
        worker.reap().await;
        self.lock().owned.remove(&worker.pid.as_raw_pid());
        let mut unread = Vec::new();
        while let Ok(Ok(message)) =
            timeout(Duration::from_millis(100), worker.receive::<()>()).await
        {
            // The worker may have reported a helper just before it died, which must be killed too.
            worker.kill();
            if let Message::Progress(progress) = message {
                unread.push(progress);
            }
        }
        self.reap_orphans();
        worker.helper_gone().await;
        unread
    }
}

async fn exchange<Answer: DeserializeOwned>(
    pool: &Pool,
    worker: &mut Worker,
    job: AnyJob,
    progress: &mut impl Extend<ProgressMessage>,
) -> io::Result<Result<Answer, JobError>> {
    worker.send(&job).await?;
    loop {
        match worker.receive().await? {
            Message::Finished(result) => return Ok(result),
            Message::Progress(message) => progress.extend([message]),
            Message::Placed(placement) => pool.record(placement),
            Message::ProgramStarted(_) => {}
        }
    }
}
