//! Carries out one attempt at a mount, a remount or an unmount.
//!
//! An attempt makes a plan from the table, and sends it to a worker process. The worker first
//! checks that the kernel has each path in the mount where the table has it. If not, the table is
//! *healed*, which means that the kernel is asked about every mount in it, and the attempt begins
//! another *round* with a new plan. So the table guides the work, but no answer rests on it alone.

mod disks;
mod health;
mod helper;
mod looking;
mod mount;
mod remount;
mod repeat;
mod republish;
mod unmount;
mod unpublish;

use std::{future::pending, sync::Arc, time::Duration};

use tokio::{
    sync::watch,
    time::{Instant, sleep_until},
};

use self::looking::Detail;
use super::{
    Action, Executor, Failure, FailureKind, Request, Roots,
    lane::Lane,
    schedule::{Effect, Operation, OperationId, Outcome},
};
use crate::{
    event::{CallSource, Text, Time},
    publisher::Commission,
    worker::{
        Pool, Supervision, WorkerError,
        protocol::{Confirm, Detour, Job, JobError, Location, Note, Reason, Remove, Site},
    },
};

/// The most rounds in one attempt. A round is repeated when a worker dies or another program
/// interferes.
const ROUNDS: usize = 5;
/// The time that a job is given to finish or undo earlier work, even if the operation's deadline
/// has passed.
const AFTERCARE: Duration = Duration::from_secs(5);
const RETRY_PAUSE: Duration = Duration::from_millis(20);

/// Why a round ended early.
enum Halt {
    Failed(Failure),
    Detour(Detour),
    /// The operation was scheduled in the wrong lane: it could hang on a different filesystem or
    /// server than was expected. It must wait its turn in this lane instead.
    WrongLane(Lane),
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
    /// The executor's pool. It tells `commission` which workers this attempt uses.
    workers: Pool,
    pub commission: Commission,
    pub id: OperationId,
    request: Arc<Request>,
    target: Text,
    sources: Vec<Text>,
    lane: Lane,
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
    /// it was found. If the same happens again, healing did not help, and the table is read afresh.
    healed_for: Option<(Text, Location)>,
    /// Whether a stale mount of a volume has been detached, so that its successor must be checked too.
    has_replaced_stale: bool,
}

impl Attempt {
    pub fn new(executor: Executor, operation: &Operation, stop: watch::Receiver<bool>) -> Self {
        let sees_every_call = executor.0.engine.coverage.call_source != CallSource::None;
        let (requester, target) = (operation.requester.clone(), operation.target.clone());
        let commission = executor.0.engine.commissions.begin(requester, target);
        let witness = commission.clone();
        Self {
            workers: executor
                .0
                .workers
                .with_witness(move |pid, works| witness.note_worker(pid, works)),
            commission,
            executor,
            sees_every_call,
            id: operation.id,
            request: operation.request.clone(),
            target: operation.target.clone(),
            sources: operation.sources.clone(),
            lane: operation.lane.clone(),
            stop,
            is_finishing: false,
            effect: Effect::default(),
            made: Vec::new(),
            began: Time::now(),
            healed_for: None,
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
        let lane_for = |target: &[u8], sources: &[Text]| {
            self.executor
                .0
                .engine
                .last_table(|table| Lane::of(&self.request, target, sources, table))
        };
        let gave_up = |because: &str| {
            Failure::new(
                FailureKind::Refused,
                format!("gave up on {} because {because}", self.target),
            )
        };
        let failure = match halt {
            Halt::Detour(Detour::Target { path, .. }) => {
                let lane = lane_for(&path, &self.sources);
                return Outcome::Redirected(path, lane);
            }
            Halt::Detour(Detour::Sources(sources)) => {
                let lane = lane_for(&self.target, &sources);
                return Outcome::Rescheduled(sources, lane);
            }
            Halt::WrongLane(lane) => return Outcome::Rescheduled(self.sources, lane),
            Halt::Detour(Detour::Disagreement { path, .. }) => gave_up(&format!(
                "another program keeps changing what is mounted on the way to {path}"
            )),
            Halt::StartOver(trouble) => gave_up(trouble),
            Halt::Failed(failure) => failure,
        };
        Outcome::Failed(self.effect, failure)
    }

    async fn run_rounds(&mut self) -> Result<(), Halt> {
        let request = self.request.clone();
        let mut result = Ok(());
        for _ in 0..ROUNDS {
            self.is_finishing = false;
            result = match &request.action {
                Action::Mount(spec) => self.mount(&spec.with_sources(&self.sources)).await,
                Action::Remount(spec) => Box::pin(self.remount(spec)).await,
                Action::Unmount(spec) if spec.is_unpublish => Box::pin(self.unpublish(*spec)).await,
                Action::Unmount(spec) => self.unmount(*spec).await,
            };
            match &result {
                Err(Halt::Detour(Detour::Disagreement { path, found })) => {
                    self.heal(path, *found).await?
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
        let leftovers = self.executor.memory().leftovers_for(&self.target, self.made.drain(..));
        for path in leftovers {
            if self.send_anyway(Remove { path: path.clone(), takes_file: true }).await.is_err() {
                return;
            }
            self.executor.memory().forget_leftover(&path);
        }
    }

    /// Fails with `failure`, which was worked out from the table. The table could be wrong, so a
    /// worker first confirms `premise`: that the kernel has the path in the same mount as the
    /// table.
    async fn refuse<T>(&self, premise: Site, failure: Failure) -> Result<T, Halt> {
        self.send(Confirm { target: premise, roots: self.roots() }).await?;
        Err(failure.into())
    }

    async fn send<J: Job>(&self, job: J) -> Result<J::Answer, Halt> {
        let sent = self.workers.run(job, self.stopped()).await;
        sent.map_err(|error| self.halt(error))
    }

    /// Sends a job that may create the target, and records what it created in `made`. Returns the
    /// worker's answer, with all the notes that it sent during the job.
    async fn send_noting<J: Job>(&mut self, job: J) -> (Result<J::Answer, Halt>, Vec<Note>) {
        let mut notes = Vec::new();
        let supervision = Supervision { stop: self.stopped(), leave: pending(), notes: &mut notes };
        let sent = self.workers.supervise(job, supervision).await;
        let made = notes
            .iter()
            .filter_map(|note| if let Note::Made(path) = note { Some(path) } else { None });
        self.made.extend(made.cloned());
        (sent.map_err(|error| self.halt(error)), notes)
    }

    /// Sends a job that finishes or undoes what has been done, even if the deadline has passed.
    async fn send_anyway<J: Job>(&self, job: J) -> Result<J::Answer, Halt> {
        let sent = self.workers.run(job, self.stopped_after(AFTERCARE)).await;
        sent.map_err(|error| self.halt(error))
    }

    /// The directories that this request must stay in.
    fn allowed(&self) -> &Roots {
        if self.request.is_kubelets() { self.executor.pod_roots() } else { self.executor.roots() }
    }

    fn roots(&self) -> Vec<Text> {
        self.allowed().real.clone()
    }

    /// Resolves when a job that begins now is to be stopped.
    fn stopped(&self) -> impl Future<Output = ()> + use<> {
        self.stopped_after(if self.is_finishing { AFTERCARE } else { Duration::ZERO })
    }

    /// Resolves at the deadline, but not before `least` has passed.
    fn stopped_after(&self, least: Duration) -> impl Future<Output = ()> + use<> {
        let (mut stop, earliest) = (self.stop.clone(), Instant::now() + least);
        async move {
            drop(stop.wait_for(|stop| *stop).await);
            if !least.is_zero() {
                sleep_until(earliest).await;
            }
        }
    }

    fn warn(&mut self, warning: String) {
        let earlier = self.effect.warning.take().filter(|earlier| *earlier != warning);
        self.effect.warning =
            Some(earlier.map_or(warning.clone(), |earlier| format!("{earlier}; {warning}")));
    }

    fn halt(&self, error: WorkerError) -> Halt {
        let target = &self.target;
        Halt::Failed(match error {
            WorkerError::Died => return Halt::StartOver("its workers keep dying"),
            // kubelet's own paths have no symlinks, so one that is there was put there by someone else.
            WorkerError::Job(JobError::Detour(Detour::Target { .. }) | JobError::Outside(_))
                if self.request.is_kubelets() =>
            {
                Failure::new(
                    FailureKind::Outside,
                    format!("the target {target} has a symlink in it"),
                )
            }
            WorkerError::Job(JobError::Detour(detour)) => return Halt::Detour(detour),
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
