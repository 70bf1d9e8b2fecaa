//! Does mount work: carries out the scheduler's orders, and answers those who asked.

mod attempt;
mod failure;
mod guard;
mod lane;
mod matching;
mod options;
mod report;
mod request;
mod roots;
mod schedule;

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError, Weak},
    time::{Duration, Instant},
};

pub use failure::{Failure, FailureKind};
pub use request::{Action, MountBody, Request, Timing, UnmountBody};
pub use roots::Roots;
use tokio::{
    sync::{Notify, watch},
    time::timeout_at,
};

use self::{
    attempt::Attempt,
    lane::Lane,
    report::Reporter,
    schedule::{Effect, Operation, OperationId, Order, Outcome, Scheduler},
};
use crate::{
    engine::Handle,
    event::{self, OperationState, Process, Text},
    table::{Dev, Table, Uid},
    worker::{Pool, Predecessors, protocol::MountSpec},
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
    engine: Handle,
    workers: Pool,
    predecessors: Predecessors,
    state: Mutex<State>,
    /// The scheduler's next alarm has come closer.
    alarm_moved: Notify,
}

struct State {
    scheduler: Scheduler,
    alarm: Option<Instant>,
    reporter: Reporter,
    /// Those who wait for each unfinished operation.
    listeners: HashMap<OperationId, watch::Sender<Option<Box<Operation>>>>,
    stops: HashMap<OperationId, watch::Sender<bool>>,
    unmounting: HashMap<OperationId, Uid>,
    /// The mounts made since the start: what was asked for, and the flags that they got.
    made: HashMap<Uid, (MountSpec, Text)>,
    /// Held for as long as a worker probes that filesystem.
    probes: HashMap<Dev, Weak<tokio::sync::Mutex<()>>>,
}

impl Executor {
    pub async fn start(allow_under: Vec<Text>, engine: Handle, workers: Pool) -> Self {
        if allow_under.is_empty() {
            engine.lock().features.off(
                "executor",
                "no directory is allowed, so the daemon only observes".to_owned(),
                "pass --allow-under DIR",
            );
        } else {
            engine.lock().features.on("executor");
        }
        let state = State {
            scheduler: Scheduler::new(fastrand::u64(..)),
            alarm: None,
            reporter: Reporter::default(),
            listeners: HashMap::new(),
            stops: HashMap::new(),
            unmounting: HashMap::new(),
            made: HashMap::new(),
            probes: HashMap::new(),
        };
        let roots = Roots::resolve(allow_under, &workers).await;
        let executor = Self(Arc::new(Shared {
            roots,
            engine,
            predecessors: workers.predecessors(),
            workers,
            state: Mutex::new(state),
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
        let lane = Lane::of(&request, self.0.engine.catch_up().table());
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
            operation.is_finished()
                || operation.retry_at.is_some_and(|time| time >= asked + timing.retry_for)
        };
        let answered = timeout_at(
            (asked + timing.timeout).into(),
            changes.wait_for(|latest| latest.as_deref().is_some_and(is_answer)),
        )
        .await;
        let deny = |failure| Denial { failure, operation: Some(id), retry_after: None };
        let Some(operation) = answered.ok().and_then(|latest| latest.ok()?.clone()) else {
            let message = format!(
                "the deadline of {:?} passed, and the outcome of operation {id} is not yet known: `mountscope ops` shows it",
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
        let (state, engine) = (self.lock(), self.0.engine.catch_up());
        state
            .scheduler
            .unfinished()
            .map(|operation| state.describe(operation, engine.table()))
            .collect()
    }

    pub fn operation(&self, id: OperationId) -> Option<event::Operation> {
        let state = self.lock();
        Some(state.describe(state.scheduler.get(id)?, self.0.engine.catch_up().table()))
    }

    pub fn requester(&self, id: OperationId) -> Option<Arc<Process>> {
        Some(self.lock().scheduler.get(id)?.requester.clone())
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Lets `change` at the scheduler, and carries out the orders that follow.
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
            let (executor, id) = (self.clone(), attempt.id);
            guard::spawn(attempt.run(), move |outcome| executor.release(id, outcome));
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
        Some(Attempt {
            executor: self.clone(),
            id,
            request: operation.request.clone(),
            target: operation.target.clone(),
            stop,
            effect: Effect::default(),
        })
    }

    fn announce(&self, state: &mut State, operation: Box<Operation>, mut view: event::Operation) {
        let id = operation.id;
        if operation.state == OperationState::Stuck {
            view = state.describe(&operation, self.0.engine.catch_up().table());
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

    fn note_unmounting(&self, id: OperationId, mount: Uid) {
        self.lock().unmounting.insert(id, mount);
    }

    fn remember(&self, uid: Uid, spec: &MountSpec) {
        let (mut state, engine) = (self.lock(), self.0.engine.lock());
        let table = engine.table();
        if state.made.len() > 2 * table.len() {
            state.made.retain(|uid, _| table.get(*uid).is_some());
        }
        state.made.extend(table.get(uid).map(|mount| (uid, (spec.clone(), mount.options.clone()))));
    }

    fn turn_to_probe(&self, dev: Dev) -> Arc<tokio::sync::Mutex<()>> {
        let probes = &mut self.lock().probes;
        probes.retain(|_, turn| turn.strong_count() > 0);
        let turn = probes.get(&dev).and_then(Weak::upgrade).unwrap_or_default();
        probes.insert(dev, Arc::downgrade(&turn));
        turn
    }

    fn remembered(&self, uid: Uid) -> Option<(MountSpec, Text)> {
        self.lock().made.get(&uid).cloned()
    }
}

impl State {
    /// An unmount that is under way may already have detached its mount.
    fn describe(&self, operation: &Operation, table: &Table) -> event::Operation {
        let view = self.scheduler.describe(operation, Instant::now());
        match self.unmounting.get(&operation.id) {
            Some(uid) => event::Operation {
                detached: Some(table.get(*uid).is_none()),
                remaining: Some(table.count_at(&operation.target)),
                ..view
            },
            None => view,
        }
    }
}
