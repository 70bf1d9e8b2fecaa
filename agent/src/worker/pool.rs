//! Lends out workers, reuses those that finish, and disposes of those that do not.

use std::{collections::HashSet, future::pending, io, sync::Arc, time::Duration};

use parking_lot::{Mutex, MutexGuard};
use rustix::process::{WaitId, WaitIdOptions, waitid};
use serde::de::DeserializeOwned;
use tokio::{
    signal::unix::{SignalKind, signal},
    time::{Instant, sleep, timeout, timeout_at},
};

use super::{
    predecessors::Predecessors,
    process::Worker,
    protocol::{AnyJob, Follow, Job, JobError, Message, Note},
};
use crate::{
    event::Text,
    sys::{process, procfs::Procfs},
};

/// The most idle workers that are kept after a burst. Starting a worker costs as much as a dozen
/// requests, so they are kept for [`SPARE_LIFETIME`], and then cut down to [`IDLE_AT_REST`].
const MOST_IDLE: usize = 32;
const SPARE_LIFETIME: Duration = Duration::from_secs(5);
const IDLE_AT_REST: usize = 4;
/// How long a worker may go on with the teardown after a lazy unmount before it is killed. NFS
/// gives up on a dead server after six minutes.
const LONGEST_TEARDOWN: Duration = Duration::from_secs(600);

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
pub struct Supervision<'a, Stop, Leave, Notes> {
    /// Once this resolves the worker is killed, and the job ends when the worker has gone.
    pub stop: Stop,
    /// Once this resolves the job ends at once, and the worker is left to finish by itself.
    pub leave: Leave,
    /// Receives the notes that the worker sends during the job, however the job ends.
    pub notes: &'a mut Notes,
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
    witness: Option<Witness>,
}

/// Is told a worker's pid with true when it begins a job, and with false when it is free for another.
type Witness = Arc<dyn Fn(u32, bool) + Send + Sync>;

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
        Self { procfs, state: Arc::default(), witness: None }
    }

    /// The same pool, with a witness for the jobs that are run through the result.
    pub fn with_witness(&self, witness: impl Fn(u32, bool) + Send + Sync + 'static) -> Self {
        Self { witness: Some(Arc::new(witness)), ..self.clone() }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    /// Makes this process a subreaper, and reaps the processes that workers and helpers leave
    /// behind. As PID 1 of a container, the daemon would have to do that anyway.
    pub fn adopt_orphans(&self) -> io::Result<()> {
        nix::sys::prctl::set_child_subreaper(true)?;
        let (pool, mut exits) = (self.clone(), signal(SignalKind::child())?);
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
    pub fn predecessors(&self) -> Predecessors {
        Predecessors::find(&self.procfs)
    }

    /// Runs a job. Once `stop` resolves the worker is killed, and this returns when it has gone.
    pub async fn run<J: Job>(
        &self,
        job: J,
        stop: impl Future<Output = ()>,
    ) -> Result<J::Answer, WorkerError> {
        self.supervise(job, Supervision { stop, leave: pending(), notes: &mut Vec::new() }).await
    }

    /// Runs a job, and gives up on it in time even if its worker cannot be killed.
    pub async fn run_for<J: Job>(
        &self,
        job: J,
        patience: Duration,
    ) -> Result<J::Answer, WorkerError> {
        self.run_until(job, Instant::now() + patience).await
    }

    /// As [`Self::run_for`], with a time instead of a duration.
    pub async fn run_until<J: Job>(
        &self,
        job: J,
        deadline: Instant,
    ) -> Result<J::Answer, WorkerError> {
        self.gather(job, deadline, &mut Vec::new()).await
    }

    /// As [`Self::run_until`]. The notes that the worker has sent by then are kept, however it ends.
    pub async fn gather<J: Job>(
        &self,
        job: J,
        deadline: Instant,
        notes: &mut Vec<Note>,
    ) -> Result<J::Answer, WorkerError> {
        let job = self.supervise(job, Supervision { stop: pending(), leave: pending(), notes });
        timeout_at(deadline, job).await.unwrap_or(Err(WorkerError::Stopped))
    }

    pub async fn supervise<J: Job>(
        &self,
        job: J,
        Supervision { stop, leave, notes }: Supervision<
            '_,
            impl Future<Output = ()>,
            impl Future<Output = ()>,
            impl Extend<Note>,
        >,
    ) -> Result<J::Answer, WorkerError> {
        let mut loan = self.borrow()?;
        let Some(worker) = &mut loan.worker else { return Err(WorkerError::Died) };
        let pid = worker.pid.as_raw_pid().unsigned_abs();
        let tell = |is_working| self.witness.iter().for_each(|witness| witness(pid, is_working));
        tell(true);
        let error = tokio::select! {
            biased;
            () = stop => WorkerError::Stopped,
            finished = exchange(worker, job.into(), notes) => match finished {
                Ok(result) => {
                    tell(false);
                    self.take_back(loan);
                    return Ok(result?);
                }
                Err(_) => WorkerError::Died,
            },
            () = leave => {
                tokio::spawn(async move {
                    if let Some(worker) = &mut loan.worker {
                        let _ = timeout(LONGEST_TEARDOWN, worker.receive::<()>()).await;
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
            notes.extend(self.dispose_of(worker).await);
        }
        Err(error)
    }

    /// Resolves the symlinks and `..` in an absolute path.
    pub async fn follow(&self, path: Text, patience: Duration) -> Result<Text, WorkerError> {
        self.run_for(Follow(path), patience).await
    }

    fn take_back(&self, mut loan: Loan) {
        let mut state = self.lock();
        if state.idle.len() < MOST_IDLE {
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
        let worker = state.idle.pop().map_or_else(|| Worker::spawn(&self.procfs), Ok)?;
        state.owned.insert(worker.pid.as_raw_pid());
        Ok(Loan { worker: Some(worker), pool: self.clone() })
    }

    /// Kills a worker and its helper, and waits until they have gone. Returns the notes that the
    /// worker had sent and that were still unread.
    async fn dispose_of(&self, mut worker: Worker) -> Vec<Note> {
        worker.kill();
        worker.reap().await;
        self.lock().owned.remove(&worker.pid.as_raw_pid());
        let mut notes = Vec::new();
        while let Ok(Ok(message)) =
            timeout(Duration::from_millis(100), worker.receive::<()>()).await
        {
            // The worker may have reported a helper just before it died, which must be killed too.
            worker.kill();
            if let Message::Note(note) = message {
                notes.push(note);
            }
        }
        self.reap_orphans();
        worker.helper_gone().await;
        notes
    }
}

async fn exchange<Answer: DeserializeOwned>(
    worker: &mut Worker,
    job: AnyJob,
    notes: &mut impl Extend<Note>,
) -> io::Result<Result<Answer, JobError>> {
    worker.send(&job).await?;
    loop {
        match worker.receive().await? {
            Message::Finished(result) => return Ok(result),
            Message::Note(note) => notes.extend([note]),
            Message::ProgramStarted(_) => {}
        }
    }
}
