//! Carries out one attempt at a mount, a remount or an unmount.
//!
//! An attempt makes a plan from the table, and sends it to a worker process. The worker first
//! checks that the kernel has each path in the mount where the table has it. If not, the table is
//! *reconciled*, which means that the kernel is asked about every mount in it, and the attempt begins
//! another *round* with a new plan. So the table guides the work, but no answer rests on it alone.

mod already_mounted;
mod disks;
mod health;
mod helper;
mod mount;
mod remount;
mod republish;
mod table_reads;
mod unmount;
mod unpublish;
mod writes;

use std::{future::pending, sync::Arc, time::Duration};

use mountscope_diagnosis::health::HealthChecker;
use mountscope_engine::{Handle, publisher::Requester};
use mountscope_model::event::{CallSource, Text, Time};
use mountscope_worker::{
    Pool, Supervision, WorkerError, WorkerState,
    protocol::{
        Confirm, ExpectedTarget, Job, JobError, Location, ProgressMessage, Reason, Remove,
        ReplanReason,
    },
};
use tokio::{
    sync::watch,
    time::{Instant, sleep_until},
};

use self::table_reads::Detail;
use super::{
    Action, Executor, Failure, FailureKind, Request, Roots,
    schedule::{Effect, Operation, OperationId, Outcome, work_queue::WorkQueue},
};

/// The most rounds in one attempt. A round is repeated when a worker dies or another program
/// interferes.
const MAX_ROUNDS: usize = 5;
/// The time that a job is given to finish or undo earlier work, even if the operation's deadline
/// has passed.
const CLEANUP_TIMEOUT: Duration = Duration::from_secs(5);
const RETRY_PAUSE: Duration = Duration::from_millis(20);

/// Why a round ended early.
enum Halt {
    Failed(Failure),
    Replan(ReplanReason),
    /// The operation was scheduled in the wrong work queue: it could hang on a different filesystem or
    /// server than was expected. It must wait its turn in this work queue instead.
    WrongWorkQueue(WorkQueue),
    /// Another round may succeed. The text is the reason that the caller gets if no round is left.
    StartOver(&'static str),
}

impl From<Failure> for Halt {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure)
    }
}

pub struct Attempt {
    executor: Executor,
    /// The executor's pool. It tells `requester` which workers this attempt uses.
    workers: Pool,
    pub requester: Requester,
    pub id: OperationId,
    request: Arc<Request>,
    target: Text,
    sources: Vec<Text>,
    work_queue: WorkQueue,
    /// Becomes true when the operation's deadline passes.
    stop: watch::Receiver<bool>,
    /// Whether a mount has appeared on the target in this round. The jobs that check and adjust it
    /// are then given time to run even after the deadline.
    is_finishing: bool,
    effect: Effect,
    /// The directories and files that its workers have made for the target.
    made: Vec<Text>,
    began: Time,
    /// Whether the probes report every call that changes a mount's flags or its propagation.
    sees_every_call: bool,
    /// The latest path that a worker found in a different mount than the table had it in, and where
    /// it was found. If the same happens again, reconciliation did not help, and the table is read afresh.
    reconciled_for: Option<(Text, Location)>,
    /// Whether a stale mount of a volume has been detached, so that its successor must be checked too.
    has_replaced_stale: bool,
}

impl Attempt {
    pub fn new(executor: Executor, operation: &Operation, stop: watch::Receiver<bool>) -> Self {
        let sees_every_call = executor.shared.engine.coverage().call_source != CallSource::None;
        let requester = operation.requester.clone();
        let target = operation.target.clone();
        let requester = executor.shared.engine.requesters().begin(requester, target);
        let observer = requester.clone();
        let workers = executor.shared.workers.with_observer(move |pid, state| match state {
            WorkerState::Busy => observer.borrow_worker(pid),
            WorkerState::Free => observer.return_worker(pid),
        });
        Self {
            workers,
            requester,
            executor,
            sees_every_call,
            id: operation.id,
            request: operation.request.clone(),
            target: operation.target.clone(),
            sources: operation.sources.clone(),
            work_queue: operation.work_queue.clone(),
            stop,
            is_finishing: false,
            effect: Effect::default(),
            made: Vec::new(),
            began: Time::now(),
            reconciled_for: None,
            has_replaced_stale: false,
        }
    }

    pub async fn run(mut self) -> Outcome {
        let halt = match self.run_rounds().await {
            Ok(()) => return Outcome::Done(self.effect),
            Err(halt) => halt,
        };
        if matches!(self.request.action, Action::Mount(_)) {
            self.remove_what_was_made().await;
        }
        let work_queue_for = |target: &[u8], sources: &[Text]| {
            self.engine().last_table(|table| WorkQueue::of(&self.request, target, sources, table))
        };
        let gave_up = |because: &str| {
            Failure::new(
                FailureKind::Refused,
                format!("gave up on {} because {because}", self.target),
            )
        };
        let failure = match halt {
            Halt::Replan(ReplanReason::Target { path, .. }) => {
                let work_queue = work_queue_for(&path, &self.sources);
                return Outcome::Redirected(path, work_queue);
            }
            Halt::Replan(ReplanReason::Sources(sources)) => {
                let work_queue = work_queue_for(&self.target, &sources);
                return Outcome::Rescheduled(sources, work_queue);
            }
            Halt::WrongWorkQueue(work_queue) => {
                return Outcome::Rescheduled(self.sources, work_queue);
            }
            Halt::Replan(ReplanReason::Disagreement { path, .. }) => gave_up(&format!(
                "another program keeps changing what is mounted on the way to {path}"
            )),
            Halt::StartOver(reason) => gave_up(reason),
            Halt::Failed(failure) => failure,
        };
        Outcome::Failed(self.effect, failure)
    }

    async fn run_rounds(&mut self) -> Result<(), Halt> {
        let request = self.request.clone();
        let mut result = Ok(());
        for _ in 0..MAX_ROUNDS {
            self.is_finishing = false;
            result = match &request.action {
                Action::Mount(spec) => self.mount(&spec.with_sources(&self.sources)).await,
                Action::Remount(spec) => Box::pin(self.remount(spec)).await,
                Action::Unmount(spec) if spec.is_unpublish => Box::pin(self.unpublish(*spec)).await,
                Action::Unmount(spec) => self.unmount(*spec).await,
                Action::Fix(number) => {
                    self.effect.changed =
                        self.executor.give_turn(*number, self.workers.clone()).await;
                    Ok(())
                }
            };
            match &result {
                Err(Halt::Replan(ReplanReason::Disagreement { path, found })) => {
                    self.reconcile(path, *found).await?
                }
                Err(Halt::StartOver(_)) => {}
                _ => break,
            }
        }
        result
    }

    /// Removes the directories and files that were created for a mount that has failed. A directory
    /// that is not empty stays and is remembered, so that it can be removed if the other mount that
    /// is using it fails too.
    async fn remove_what_was_made(&mut self) {
        let leftovers = self.executor.records().leftovers_for(&self.target, self.made.drain(..));
        for path in leftovers {
            if self.send_anyway(Remove { path: path.clone(), takes_file: true }).await.is_err() {
                return;
            }
            self.executor.records().forget_leftover(&path);
        }
    }

    /// Fails with `failure`, which was worked out from the table. The table could be wrong, so a
    /// worker first confirms `expected`: that the kernel has the path in the same mount as the
    /// table.
    async fn refuse<T>(&self, expected: ExpectedTarget, failure: Failure) -> Result<T, Halt> {
        self.send(Confirm { target: expected, roots: self.roots() }).await?;
        Err(failure.into())
    }

    async fn send<J: Job>(&self, job: J) -> Result<J::Answer, Halt> {
        let sent = self.workers.run(job, self.stopped()).await;
        sent.map_err(|error| self.halt(error))
    }

    /// Sends a job that may create the target, and records what it created in `made`. Returns the
    /// worker's answer, with all the progress messages that it sent during the job.
    async fn send_creating_target<J: Job>(
        &mut self,
        job: J,
    ) -> (Result<J::Answer, Halt>, Vec<ProgressMessage>) {
        let mut progress = Vec::new();
        let supervision =
            Supervision { stop: self.stopped(), leave: pending(), progress: &mut progress };
        let sent = self.workers.supervise(job, supervision).await;
        for message in &progress {
            if let ProgressMessage::Made(path) = message {
                self.made.push(path.clone());
            }
        }
        (sent.map_err(|error| self.halt(error)), progress)
    }

    /// Sends a job that finishes or undoes what has been done, even if the deadline has passed.
    async fn send_anyway<J: Job>(&self, job: J) -> Result<J::Answer, Halt> {
        let sent = self.workers.run(job, self.stopped_after(CLEANUP_TIMEOUT)).await;
        sent.map_err(|error| self.halt(error))
    }

    fn engine(&self) -> &Handle {
        &self.executor.shared.engine
    }

    fn checker(&self) -> &HealthChecker {
        &self.executor.shared.checker
    }

    /// The directories that this request must stay in.
    fn allowed(&self) -> &Roots {
        if self.request.is_from_kubelet() {
            self.executor.pod_roots()
        } else {
            self.executor.roots()
        }
    }

    fn roots(&self) -> Vec<Text> {
        self.allowed().real.clone()
    }

    /// Resolves when a job that begins now is to be stopped.
    fn stopped(&self) -> impl Future<Output = ()> + use<> {
        self.stopped_after(if self.is_finishing { CLEANUP_TIMEOUT } else { Duration::ZERO })
    }

    /// Resolves at the deadline, but not before `least` has passed.
    fn stopped_after(&self, least: Duration) -> impl Future<Output = ()> + use<> {
        let mut stop = self.stop.clone();
        let earliest = Instant::now() + least;
        async move {
            drop(stop.wait_for(|stop| *stop).await);
            if !least.is_zero() {
                sleep_until(earliest).await;
            }
        }
    }

    fn warn(&mut self, warning: String) {
        let combined = match self.effect.warning.take() {
            Some(earlier) if earlier != warning => format!("{earlier}; {warning}"),
            _ => warning,
        };
        self.effect.warning = Some(combined);
    }

    fn halt(&self, error: WorkerError) -> Halt {
        let target = &self.target;
        Halt::Failed(match error {
            WorkerError::Died => return Halt::StartOver("its workers keep dying"),
            // kubelet's own paths have no symlinks, so one that is there was put there by someone else.
            WorkerError::Job(
                JobError::Replan(ReplanReason::Target { .. }) | JobError::Outside(_),
            ) if self.request.is_from_kubelet() => Failure::new(
                FailureKind::Outside,
                format!("the target {target} has a symlink in it"),
            ),
            WorkerError::Job(JobError::Replan(replan_reason)) => {
                return Halt::Replan(replan_reason);
            }
            WorkerError::Job(error) => error.into(),
            WorkerError::Stopped | WorkerError::Left => Failure::new(
                FailureKind::Deadline,
                format!("the work on {target} did not end by the deadline, so it was stopped"),
            ),
            WorkerError::Spawn(_) => {
                JobError::Refused { reason: Reason::NoWorker, message: error.to_string() }.into()
            }
        })
    }
}
