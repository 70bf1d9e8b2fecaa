//! One attempt at an operation: decide from the table, send a worker, and ask the table again.

mod mount;
mod unmount;

use std::{sync::Arc, time::Duration};

use tokio::sync::watch;

use super::{
    Action, Executor, Failure, FailureKind, Request,
    lane::Lane,
    schedule::{Effect, OperationId, Outcome},
};
use crate::{
    engine::Engine,
    event::Text,
    table::{Mount, Table},
    worker::{
        WorkerError,
        protocol::{Job, JobError, Reply},
    },
};

/// How often an attempt starts over when a worker dies or another program gets in between.
const ROUNDS: usize = 3;

/// Why a round ended early.
enum Halt {
    Failed(Failure),
    Redirected(Text),
    StartOver(&'static str),
}

impl From<Failure> for Halt {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure)
    }
}

pub struct Attempt {
    pub executor: Executor,
    pub id: OperationId,
    pub request: Arc<Request>,
    pub target: Text,
    /// Turns true at the deadline.
    pub stop: watch::Receiver<bool>,
    pub effect: Effect,
}

impl Attempt {
    pub async fn run(mut self) -> Outcome {
        let request = self.request.clone();
        let mut trouble = "";
        for _ in 0..ROUNDS {
            let round = match &request.action {
                Action::Mount(spec) => self.mount(spec).await,
                Action::Unmount(spec) => self.unmount(*spec).await,
            };
            trouble = match round {
                Ok(()) => return Outcome::Done(self.effect),
                Err(Halt::Failed(failure)) => return Outcome::Failed(self.effect, failure),
                Err(Halt::Redirected(target)) => {
                    let lane = Lane::of(
                        &Request { target: target.clone(), ..Request::clone(&request) },
                        self.executor.0.engine.lock().table(),
                    );
                    return Outcome::Redirected(target, lane);
                }
                Err(Halt::StartOver(trouble)) => trouble,
            };
        }
        Outcome::Failed(
            self.effect,
            Failure::new(
                FailureKind::Refused,
                format!("gave up on {} because {trouble}", self.target),
            ),
        )
    }

    async fn top(&self) -> Result<Option<Arc<Mount>>, Halt> {
        self.look(|table| table.visible_at(&self.target).map(|entry| entry.mount.clone())).await
    }

    async fn look<T>(&self, at: impl Fn(&Table) -> T) -> Result<T, Halt> {
        self.look_closely(false, at).await
    }

    /// Nothing is ever decided from a stale table. `complete` asks for what only filesystems print.
    async fn look_closely<T>(&self, complete: bool, at: impl Fn(&Table) -> T) -> Result<T, Halt> {
        let if_current = |engine: &mut Engine| (!engine.is_stale()).then(|| at(engine.table()));
        loop {
            if let Some(seen) = self.executor.0.engine.ask(complete, if_current).await {
                return Ok(seen);
            }
            if *self.stop.borrow() {
                return Err(Failure::new(
                    FailureKind::Deadline,
                    "the table was stale until the deadline",
                )
                .into());
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    }

    /// Sends a job that says where a path leads, and whether its last step was a symlink.
    async fn resolve(&self, job: &Job) -> Result<(Text, bool), Halt> {
        match self.send(job, None).await? {
            Reply::Resolved { path, ends_in_symlink } => Ok((path, ends_in_symlink)),
            _ => Err(Halt::StartOver("a worker gave a wrong answer")),
        }
    }

    async fn send(
        &self,
        job: &Job,
        patience_for_teardown: Option<Duration>,
    ) -> Result<Reply, Halt> {
        let sent = self.executor.0.workers.run(job, patience_for_teardown, self.stopped()).await;
        sent.map_err(|error| self.halt(error))
    }

    fn roots(&self) -> Vec<Text> {
        self.executor.0.roots.real.clone()
    }

    fn stopped(&self) -> impl Future<Output = ()> + use<> {
        let mut stop = self.stop.clone();
        async move { drop(stop.wait_for(|stop| *stop).await) }
    }

    fn halt(&self, error: WorkerError) -> Halt {
        let target = &self.target;
        Halt::Failed(match error {
            WorkerError::Died => return Halt::StartOver("its workers keep dying"),
            WorkerError::Job(error) => error.into(),
            WorkerError::Stopped => Failure::new(
                FailureKind::Deadline,
                format!("the work on {target} did not end by the deadline, so it was stopped"),
            ),
            WorkerError::Spawn(_) => {
                JobError::Refused { code: "no_worker".to_owned(), message: error.to_string() }
                    .into()
            }
        })
    }
}
