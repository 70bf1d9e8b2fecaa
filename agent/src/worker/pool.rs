//! Lends out workers, reuses those that finish, and disposes of those that do not.

use std::{
    collections::HashSet,
    io,
    pin::pin,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use rustix::process::{WaitId, WaitIdOptions, waitid};
use tokio::{
    signal::unix::{SignalKind, signal},
    time::timeout,
};

use super::{
    Predecessors,
    process::Worker,
    protocol::{Job, JobError, Message, Reply},
};
use crate::{
    event::Text,
    sys::{process, procfs::Procfs},
};

const MOST_IDLE: usize = 4;
/// A worker left to a lazy unmount's teardown is killed after this. NFS gives up in six minutes.
const LONGEST_TEARDOWN: Duration = Duration::from_secs(600);

#[derive(Debug, thiserror::Error)]
pub enum WorkerError {
    #[error("cannot start a worker: {0}")]
    Spawn(#[from] io::Error),
    #[error("the worker died")]
    Died,
    #[error("there was no answer in time: a filesystem on the way may be hung")]
    Stopped,
    #[error(transparent)]
    Job(#[from] JobError),
}

#[derive(Default)]
struct State {
    idle: Vec<Worker>,
    /// The children that have an owner, and that the reaper of orphans must leave alone.
    owned: HashSet<i32>,
}

#[derive(Clone)]
pub struct Pool {
    procfs: Procfs,
    state: Arc<Mutex<State>>,
}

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
        Self { procfs, state: Arc::default() }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Takes in and reaps whatever a worker or a helper leaves behind, as PID 1 must anyway.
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
        // Looks before it reaps: a second waiter is how exit statuses get lost.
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

    /// Looks through all processes, so ask once, before any job is run.
    pub fn predecessors(&self) -> Predecessors {
        Predecessors::find(&self.procfs)
    }

    /// Runs a job. Once `stop` resolves the worker is killed, and this returns when it has gone.
    ///
    /// With `patience_for_teardown`, a lazy unmount counts as done that long after it detached.
    pub async fn run(
        &self,
        job: &Job,
        patience_for_teardown: Option<Duration>,
        stop: impl Future<Output = ()>,
    ) -> Result<Reply, WorkerError> {
        let mut loan = self.borrow()?;
        let Some(worker) = &mut loan.worker else { return Err(WorkerError::Died) };
        let exchanged = tokio::select! {
            biased;
            () = pin!(stop) => Err(WorkerError::Stopped),
            finished = exchange(worker, job, patience_for_teardown) => finished.map_err(|_| WorkerError::Died),
        };
        match exchanged {
            Ok(Some(result)) => {
                let mut state = self.lock();
                if state.idle.len() < MOST_IDLE {
                    state.idle.extend(loan.worker.take());
                }
                Ok(result?)
            }
            Ok(None) => {
                tokio::spawn(async move {
                    if let Some(worker) = &mut loan.worker {
                        let _ = timeout(LONGEST_TEARDOWN, worker.receive()).await;
                    }
                    drop(loan);
                });
                Ok(Reply::Changed)
            }
            Err(error) => {
                // Whatever killed this one may have hit the idle ones, and would use up the retries.
                if matches!(error, WorkerError::Died) {
                    let idle = std::mem::take(&mut self.lock().idle);
                    for worker in idle {
                        drop(Loan { worker: Some(worker), pool: self.clone() });
                    }
                }
                if let Some(worker) = loan.worker.take() {
                    self.dispose_of(worker).await;
                }
                Err(error)
            }
        }
    }

    /// Runs a job, and gives up on it in time even if its worker cannot be killed.
    pub async fn run_for(&self, job: &Job, patience: Duration) -> Result<Reply, WorkerError> {
        timeout(patience, self.run(job, None, std::future::pending()))
            .await
            .unwrap_or(Err(WorkerError::Stopped))
    }

    /// Where an absolute path leads.
    pub async fn follow(&self, path: Text, patience: Duration) -> Result<Text, WorkerError> {
        match self.run_for(&Job::Follow(path), patience).await? {
            Reply::Resolved { path, .. } => Ok(path),
            _ => Err(WorkerError::Died),
        }
    }

    fn borrow(&self) -> io::Result<Loan> {
        let mut state = self.lock();
        let worker = state.idle.pop().map_or_else(|| Worker::spawn(&self.procfs), Ok)?;
        state.owned.insert(worker.pid.as_raw_pid());
        Ok(Loan { worker: Some(worker), pool: self.clone() })
    }

    async fn dispose_of(&self, mut worker: Worker) {
        worker.kill();
        worker.reap().await;
        self.lock().owned.remove(&worker.pid.as_raw_pid());
        // It may have named its helper just before it died.
        while timeout(Duration::from_millis(100), worker.receive())
            .await
            .is_ok_and(|message| message.is_ok())
        {
            worker.kill();
        }
        self.reap_orphans();
        worker.helper_gone().await;
    }
}

/// `None` if the worker was left to finish a teardown.
async fn exchange(
    worker: &mut Worker,
    job: &Job,
    patience_for_teardown: Option<Duration>,
) -> io::Result<Option<Result<Reply, JobError>>> {
    worker.send(job).await?;
    let mut message = worker.receive().await?;
    loop {
        message = match (message, patience_for_teardown) {
            (Message::Finished(result), _) => return Ok(Some(result)),
            (Message::Detached, Some(patience)) => {
                match timeout(patience, worker.receive()).await {
                    Ok(message) => message?,
                    Err(_) => return Ok(None),
                }
            }
            _ => worker.receive().await?,
        };
    }
}
