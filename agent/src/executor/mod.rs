//! Does mount work: carries out the scheduler's orders, and answers those who asked.

mod attempt;
mod boundary;
mod failure;
mod lane;
mod matching;
mod memory;
mod report;
mod request;
mod roots;
mod schedule;
mod tree;
mod volumes;

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

pub use failure::{Failure, FailureKind};
use parking_lot::{Mutex, MutexGuard};
pub use request::{Action, MountBody, Request, Timing, UnmountBody};
pub use roots::{OLD_KERNEL, Roots};
use tokio::{
    sync::{Notify, watch},
    time::timeout_at,
};
pub use volumes::{KubeletSetup, Publish};

use self::{
    attempt::Attempt,
    lane::Lane,
    memory::Memory,
    report::Reporter,
    schedule::{Operation, OperationId, Order, Outcome, Scheduler},
};
use crate::{
    engine::Handle,
    event::{self, OperationState, Process, Text, Time},
    health::Prober,
    sys::mount_api,
    table::{Table, Uid},
    worker::{Pool, Predecessors, spec::Surroundings},
};

/// Why a request got no success.
pub struct Denial {
    pub failure: Failure,
    pub operation: Option<OperationId>,
    pub retry_after: Option<Duration>,
}

impl From<Failure> for Denial {
    fn from(failure: Failure) -> Self {
        Self { failure, operation: None, retry_after: None }
    }
}

#[derive(Clone)]
pub struct Executor(Arc<Shared>);

struct Shared {
    roots: Roots,
    /// These two are for kubelet's requests.
    pod_roots: Roots,
    surroundings: Surroundings,
    engine: Handle,
    workers: Pool,
    prober: Prober,
    predecessors: Predecessors,
    state: Mutex<State>,
    /// No other lock is taken while this one is held.
    memory: Mutex<Memory>,
    /// Is notified when the scheduler wants to be woken earlier than it had said.
    alarm_moved: Notify,
}

struct State {
    scheduler: Scheduler,
    alarm: Option<Instant>,
    reporter: Reporter,
    /// For each unfinished operation, the channel on which its callers hear of its progress.
    listeners: HashMap<OperationId, watch::Sender<Option<Box<Operation>>>>,
    stops: HashMap<OperationId, watch::Sender<bool>>,
    /// The mounts that each running unmount is taking away. The one on its target comes last.
    unmounting: HashMap<OperationId, Vec<Uid>>,
}

impl Executor {
    pub async fn start(
        allow_under: Vec<Text>,
        kubelet: Option<KubeletSetup>,
        engine: Handle,
        workers: Pool,
        prober: Prober,
    ) -> Self {
        let roots = Roots::resolve(allow_under, &workers).await;
        let (pod_roots, surroundings) = match kubelet {
            Some(it) => (Roots::of_pods(&it.root, &workers).await, it.surroundings),
            None => Default::default(),
        };
        if roots.is_kernel_too_old || pod_roots.is_kernel_too_old {
            engine.report_feature_off("executor", OLD_KERNEL.to_owned(), "use a newer kernel");
        } else if roots.real.is_empty() && pod_roots.real.is_empty() {
            engine.report_feature_off(
                "executor",
                "no directory is allowed, so the daemon only observes".to_owned(),
                "pass --allow-under DIR, on Linux 5.12 or later",
            );
        } else if *mount_api::TRIAL == Err(rustix::io::Errno::PERM) {
            let reason = "the daemon has no right to mount, so the kernel will refuse its work";
            engine.report_feature_off("executor", reason.to_owned(), "run as root");
        } else {
            engine.report_feature_on("executor");
        }
        let state = State {
            // An id from before a restart must name no operation after it.
            scheduler: Scheduler::new(fastrand::u64(..), Time::now().as_serial_number()),
            alarm: None,
            reporter: Reporter::default(),
            listeners: HashMap::new(),
            stops: HashMap::new(),
            unmounting: HashMap::new(),
        };
        let executor = Self(Arc::new(Shared {
            roots,
            pod_roots,
            surroundings,
            engine,
            predecessors: workers.predecessors(),
            workers,
            prober,
            state: Mutex::new(state),
            memory: Mutex::default(),
            alarm_moved: Notify::new(),
        }));
        tokio::spawn(executor.clone().keep_time());
        executor
    }

    pub fn roots(&self) -> &Roots {
        &self.0.roots
    }

    /// Waits for the operation's end. Dropping this future cancels nothing.
    pub async fn perform(
        &self,
        request: Request,
        timing: Timing,
        requester: Arc<Process>,
    ) -> Result<event::Operation, Denial> {
        // The table may lag here. The attempt looks again, and changes lanes if it must.
        let sources = request.sources();
        let lane = self.0.engine.last_table(|it| Lane::of(&request, &request.target, &sources, it));
        let (id, asked, mut changes) = self.schedule(|state, now| {
            let submitted = state.scheduler.submit(request, lane, timing, requester, now);
            let id = submitted.map_err(|refusal| Denial {
                retry_after: Some(refusal.retry_after),
                ..refusal.failure.into()
            })?;
            Ok::<_, Denial>((id, now, state.listeners.entry(id).or_default().subscribe()))
        })?;
        // Another caller may have asked for more retries than this one.
        let is_answer = |operation: &Operation| {
            let was_refused =
                operation.failure.as_ref().is_some_and(|it| it.kind == FailureKind::Refused);
            operation.is_finished()
                || was_refused
                    && operation.retry_at.is_some_and(|time| time >= asked + timing.retry_for)
        };
        let answered = timeout_at(
            (asked + timing.timeout).into(),
            changes.wait_for(|latest| latest.as_deref().is_some_and(is_answer)),
        )
        .await;
        let deny = |failure| Denial { failure, operation: Some(id), retry_after: None };
        let Some(operation) = answered.ok().and_then(|latest| latest.ok()?.clone()) else {
            let message = format!(
                "the deadline of {:?} passed, and the outcome of operation {id} is not yet known: \
                 `mountscope ops` shows it",
                timing.timeout
            );
            return Err(deny(Failure::new(FailureKind::Deadline, message)));
        };
        operation.failure.clone().map_or_else(
            || Ok(operation.to_event(std::iter::empty(), Instant::now())),
            |failure| Err(deny(failure)),
        )
    }

    pub fn unfinished(&self) -> Vec<event::Operation> {
        let state = self.lock();
        self.0.engine.recent_table(|table| {
            state.scheduler.unfinished().map(|operation| state.describe(operation, table)).collect()
        })
    }

    /// The unfinished operations that kubelet has asked for.
    pub fn unfinished_for_kubelet(&self) -> Vec<event::Operation> {
        let state = self.lock();
        let kubelets = state.scheduler.unfinished().filter(|it| it.request.is_kubelets());
        kubelets.map(|it| it.to_event(std::iter::empty(), Instant::now())).collect()
    }

    pub fn operation(&self, id: OperationId) -> Option<event::Operation> {
        let state = self.lock();
        let operation = state.scheduler.get(id)?;
        Some(self.0.engine.recent_table(|table| state.describe(operation, table)))
    }

    pub fn requester(&self, id: OperationId) -> Option<Arc<Process>> {
        Some(self.lock().scheduler.get(id)?.requester.clone())
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.state.lock()
    }

    /// Runs `change` on the scheduler, and then carries out the orders that the scheduler gives.
    fn schedule<T>(&self, change: impl FnOnce(&mut State, Instant) -> T) -> T {
        let mut state = self.lock();
        let result = change(&mut state, Instant::now());
        let mut attempts = Vec::new();
        for order in state.scheduler.take_orders() {
            match order {
                Order::Start(id) => attempts.extend(self.prepare(&mut state, id)),
                Order::Stop(id) => {
                    state.stops.get(&id).into_iter().for_each(|stop| _ = stop.send_replace(true))
                }
                Order::Announce(operation, view) => self.announce(&mut state, operation, *view),
            }
        }
        if let Some(alarm) =
            state.scheduler.next_alarm().filter(|alarm| state.alarm.is_none_or(|set| *alarm < set))
        {
            state.alarm = Some(alarm);
            self.0.alarm_moved.notify_one();
        }
        drop(state);
        for attempt in attempts {
            let (executor, id, commission) = (self.clone(), attempt.id, attempt.commission.clone());
            // This task is never cancelled, and a panic ends the daemon. So its target is always released.
            let outcome = Box::pin(attempt.run());
            tokio::spawn(async move {
                let outcome = outcome.await;
                commission.end();
                executor.release(id, outcome);
            });
        }
        result
    }

    fn release(&self, id: OperationId, outcome: Outcome) {
        self.schedule(|state, now| {
            state.stops.remove(&id);
            state.unmounting.remove(&id);
            state.scheduler.finish(id, outcome, now);
        });
    }

    fn prepare(&self, state: &mut State, id: OperationId) -> Option<Attempt> {
        let operation = state.scheduler.get(id)?;
        let stop = state.stops.entry(id).or_default().subscribe();
        Some(Attempt::new(self.clone(), operation, stop))
    }

    fn announce(&self, state: &mut State, operation: Box<Operation>, mut view: event::Operation) {
        let id = operation.id;
        if operation.state == OperationState::Stuck {
            view = self.0.engine.recent_table(|table| state.describe(&operation, table));
        }
        self.0.engine.publish(state.reporter.event(&operation, view));
        let listeners = if operation.is_finished() {
            state.listeners.remove(&id)
        } else {
            state.listeners.get(&id).cloned()
        };
        if let Some(listeners) = listeners {
            listeners.send_replace(Some(operation));
        }
    }

    async fn keep_time(self) {
        loop {
            let alarm = self.schedule(|state, now| {
                state.scheduler.advance(now);
                state.alarm = state.scheduler.next_alarm();
                state.alarm
            });
            match alarm {
                Some(alarm) => drop(timeout_at(alarm.into(), self.0.alarm_moved.notified()).await),
                None => self.0.alarm_moved.notified().await,
            }
        }
    }

    /// Notes the mounts that one unmount is taking away, and gives those of all running unmounts.
    fn note_unmounting(&self, id: OperationId, mounts: Vec<Uid>) -> Vec<Uid> {
        let unmounting = &mut self.lock().unmounting;
        unmounting.insert(id, mounts);
        unmounting.values().flatten().copied().collect()
    }

    fn memory(&self) -> MutexGuard<'_, Memory> {
        self.0.memory.lock()
    }
}

impl State {
    /// Describes an operation for a client. For a running unmount, the table says whether its mount has
    /// been detached yet.
    fn describe(&self, operation: &Operation, table: &Table) -> event::Operation {
        let view = self.scheduler.describe(operation, Instant::now());
        match self.unmounting.get(&operation.id).and_then(|mounts| mounts.last()) {
            Some(uid) => event::Operation {
                detached: Some(table.get(*uid).is_none()),
                remaining: Some(table.count_at(&operation.target)),
                ..view
            },
            None => view,
        }
    }
}
