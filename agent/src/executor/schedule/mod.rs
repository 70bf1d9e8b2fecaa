//! Decides what runs when. It does no I/O and reads no clock: time comes in, orders go out.
//!
//! There is no table of locks to leak from. An operation holds its target and its volume exactly
//! as long as it is in the queue.

mod backoff;
mod operation;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, VecDeque},
    sync::Arc,
    time::{Duration, Instant},
};

pub use operation::{Effect, Operation, OperationId, Outcome};

use self::backoff::Backoff;
use super::{Failure, FailureKind, Request, Timing, lane::Lane};
use crate::event::{self, OperationState as State, Process};

const MOST_ACTIVE: usize = 64;
/// The rest is kept for local work, and so for the lazy unmounts that get rid of dead servers.
const MOST_REMOTE: usize = 48;
const MOST_UNFINISHED: usize = 1024;
const FINISHED_KEPT: usize = 1024;
const MOST_REDIRECTS: u32 = 8;

pub enum Order {
    /// Begin an attempt, and report its end to `finish` whatever happens.
    Start(OperationId),
    /// Kill the attempt's worker.
    Stop(OperationId),
    /// The operation's state changed to this.
    Announce(Box<Operation>, Box<event::Operation>),
}

pub struct Refusal {
    pub failure: Failure,
    pub retry_after: Duration,
}

pub struct Scheduler {
    last_id: OperationId,
    unfinished: BTreeMap<OperationId, Operation>,
    /// Those that wait, run or are stuck, in arrival order. One that backs off is not here.
    queue: Vec<OperationId>,
    finished: VecDeque<Operation>,
    backoff: Backoff,
    orders: Vec<Order>,
}

impl Scheduler {
    pub fn new(seed: u64) -> Self {
        Self {
            last_id: 0,
            unfinished: BTreeMap::new(),
            queue: Vec::new(),
            finished: VecDeque::new(),
            backoff: Backoff::new(seed),
            orders: Vec::new(),
        }
    }

    pub fn take_orders(&mut self) -> Vec<Order> {
        std::mem::take(&mut self.orders)
    }

    pub fn unfinished(&self) -> impl Iterator<Item = &Operation> {
        self.unfinished.values()
    }

    /// An operation that is unfinished, or finished not long ago.
    pub fn get(&self, id: OperationId) -> Option<&Operation> {
        self.unfinished
            .get(&id)
            .or_else(|| self.finished.iter().rev().find(|operation| operation.id == id))
    }

    pub fn describe(&self, operation: &Operation, now: Instant) -> event::Operation {
        let active = || self.unfinished().filter(|other| other.is_active());
        let in_lane = |other: &&Operation| other.lane == operation.lane;
        // With room in its own lane, it is the workers of all lanes that it waits for.
        let has_room = operation.state == State::Waiting
            && active().filter(in_lane).count() < operation.lane.width();
        let holding = active().filter(|other| has_room || in_lane(other));
        operation.to_event(holding.map(|other| other.id), now)
    }

    /// Gives the operation that will answer the request: a new one, or an equal one under way.
    pub fn submit(
        &mut self,
        request: Request,
        lane: Lane,
        timing: Timing,
        requester: Arc<Process>,
        now: Instant,
    ) -> Result<OperationId, Refusal> {
        let (deadline, retry_until) = (now + timing.timeout, now + timing.retry_for);
        let held = self.backoff.holding(&request, now);
        if let Some(held) = held.filter(|held| held.until >= retry_until) {
            let (wait, cause) = (held.until - now, &held.cause.error.message);
            let message = format!(
                "this request is backing off for {wait:.1?}, after failure {}: {cause}",
                held.failures
            );
            return Err(Refusal {
                failure: Failure::new(FailureKind::BackingOff, message),
                retry_after: wait,
            });
        }
        let can_join = |twin: &&mut Operation| {
            *twin.request == request && !twin.overtaken && twin.state != State::Stuck
        };
        if let Some(twin) = self.unfinished.values_mut().find(can_join) {
            (twin.deadline, twin.retry_until) =
                (twin.deadline.max(deadline), twin.retry_until.max(retry_until));
            return Ok(twin.id);
        }
        // One hung filesystem must not take up the whole queue.
        if self.unfinished.len() >= MOST_UNFINISHED
            || self.unfinished().filter(|other| other.lane == lane).count()
                >= MOST_UNFINISHED * 3 / 4
        {
            let failure = Failure::new(
                FailureKind::QueueFull,
                format!(
                    "the queue is full, with {} operations: `mountscope ops` shows what they wait for",
                    self.unfinished.len()
                ),
            );
            return Err(Refusal { failure, retry_after: Duration::from_secs(1) });
        }
        self.last_id += 1;
        let operation = Operation {
            id: self.last_id,
            target: request.target.clone(),
            request: Arc::new(request),
            requester,
            state: State::Waiting,
            attempts: 0,
            effect: Effect::default(),
            failure: None,
            retry_at: None,
            lane,
            deadline,
            retry_until,
            redirects: 0,
            blockers: BTreeSet::new(),
            overtaken: false,
        };
        match held.map(|held| (held.until, held.cause.clone())) {
            Some((until, cause)) => {
                self.set_aside(Operation { failure: Some(cause), ..operation }, until, now)
            }
            None => self.enqueue(operation, now),
        }
        Ok(self.last_id)
    }

    /// Ends an attempt. Its worker has gone or is idle.
    pub fn finish(&mut self, id: OperationId, outcome: Outcome, now: Instant) {
        let Some(mut operation) = self.dequeue(id) else { return };
        let in_time = operation.state == State::Running;
        let changed_before = operation.effect.changed;
        let add = |effect: Effect| Effect { changed: effect.changed || changed_before, ..effect };
        match outcome {
            Outcome::Done(effect) => {
                self.backoff.succeeded(&operation.request);
                self.conclude(Operation { effect: add(effect), ..operation }, None, now);
            }
            Outcome::Redirected(target, lane)
                if in_time && operation.redirects < MOST_REDIRECTS =>
            {
                self.enqueue(
                    Operation {
                        target,
                        lane,
                        redirects: operation.redirects + 1,
                        attempts: operation.attempts - 1,
                        ..operation
                    },
                    now,
                );
            }
            Outcome::Redirected(..) => {
                let failure = operation.failure.take().filter(|_| !in_time);
                self.conclude(
                    operation,
                    failure.or_else(|| {
                        Some(Failure::new(
                            FailureKind::Outside,
                            "the symlinks in the target keep changing",
                        ))
                    }),
                    now,
                );
            }
            Outcome::Failed(effect, failure) => {
                operation.retry_at = (failure.kind == FailureKind::Refused)
                    .then(|| self.backoff.failed(&operation.request, &failure, now));
                // Another try at an unmount that took effect would remove the mount beneath.
                let may_retry = in_time && effect.detached != Some(true);
                operation.effect = add(effect);
                match operation.retry_at.filter(|time| may_retry && *time < operation.retry_until) {
                    Some(time) => {
                        self.set_aside(Operation { failure: Some(failure), ..operation }, time, now)
                    }
                    None => self.conclude(operation, Some(failure), now),
                }
            }
        }
        self.dispatch(now);
    }

    /// When `advance` next has something to do.
    pub fn next_alarm(&self) -> Option<Instant> {
        self.unfinished().filter_map(alarm).min()
    }

    /// Enforces deadlines, and brings back operations whose backoff is over.
    pub fn advance(&mut self, now: Instant) {
        let due: Vec<OperationId> = self
            .unfinished()
            .filter(|operation| alarm(operation).is_some_and(|time| time <= now))
            .map(|operation| operation.id)
            .collect();
        for id in due {
            let Some(operation) = self
                .unfinished
                .get_mut(&id)
                .filter(|operation| alarm(operation).is_some_and(|time| time <= now))
            else {
                continue;
            };
            if operation.state == State::Running {
                operation.state = State::Stuck;
                operation.failure = Some(Failure::new(
                    FailureKind::Deadline,
                    "the deadline passed, and the target stays locked until the killed worker has gone",
                ));
                self.orders.push(Order::Stop(id));
                self.announce(id, now);
            } else if let Some(operation) = self.dequeue(id) {
                if operation.deadline > now {
                    self.enqueue(operation, now);
                } else {
                    self.conclude(
                        operation,
                        Some(Failure::new(
                            FailureKind::Deadline,
                            "the deadline passed while it waited for its turn",
                        )),
                        now,
                    );
                }
            }
        }
        self.dispatch(now);
    }

    fn enqueue(&mut self, mut operation: Operation, now: Instant) {
        (operation.state, operation.retry_at, operation.overtaken) = (State::Waiting, None, false);
        for id in &self.queue {
            if let Some(earlier) =
                self.unfinished.get_mut(id).filter(|earlier| earlier.conflicts_with(&operation))
            {
                earlier.overtaken = true;
                operation.blockers.insert(*id);
            }
        }
        let id = operation.id;
        self.queue.push(id);
        self.unfinished.insert(id, operation);
        self.dispatch(now);
        if self.unfinished.get(&id).is_some_and(|operation| operation.state == State::Waiting) {
            self.announce(id, now);
        }
    }

    /// Releases all that the operation held.
    fn dequeue(&mut self, id: OperationId) -> Option<Operation> {
        let operation = self.unfinished.remove(&id)?;
        self.queue.retain(|other| *other != id);
        self.unfinished.values_mut().for_each(|other| _ = other.blockers.remove(&id));
        Some(Operation { blockers: BTreeSet::new(), ..operation })
    }

    fn set_aside(&mut self, operation: Operation, until: Instant, now: Instant) {
        let id = operation.id;
        self.unfinished.insert(
            id,
            Operation {
                state: State::Backoff,
                retry_at: Some(until),
                overtaken: false,
                ..operation
            },
        );
        self.announce(id, now);
    }

    fn conclude(&mut self, operation: Operation, failure: Option<Failure>, now: Instant) {
        let (id, state) =
            (operation.id, if failure.is_some() { State::Failed } else { State::Done });
        if self.finished.len() == FINISHED_KEPT {
            self.finished.pop_front();
        }
        self.finished.push_back(Operation { state, failure, ..operation });
        self.announce(id, now);
    }

    /// Starts, in arrival order, whatever is free to start.
    fn dispatch(&mut self, now: Instant) {
        let mut lanes: HashMap<&Lane, usize> = HashMap::new();
        self.unfinished()
            .filter(|operation| operation.is_active())
            .for_each(|operation| *lanes.entry(&operation.lane).or_default() += 1);
        let free = MOST_ACTIVE.saturating_sub(lanes.values().sum());
        let mut remote: usize =
            lanes.iter().filter(|(lane, _)| !lane.is_local()).map(|(_, taken)| taken).sum();
        let is_clear = |operation: &&Operation| {
            let passes =
                |id| self.unfinished.get(id).is_none_or(|blocker| operation.may_pass(blocker));
            operation.state == State::Waiting
                && operation.deadline > now
                && operation.blockers.iter().all(passes)
        };
        let mut starting = Vec::new();
        for operation in self.queue.iter().filter_map(|id| self.unfinished.get(id)).filter(is_clear)
        {
            let taken = lanes.entry(&operation.lane).or_default();
            let is_local = operation.lane.is_local();
            if *taken < operation.lane.width()
                && starting.len() < free
                && (is_local || remote < MOST_REMOTE)
            {
                *taken += 1;
                remote += usize::from(!is_local);
                starting.push(operation.id);
            }
        }
        for id in starting {
            if let Some(operation) = self.unfinished.get_mut(&id) {
                (operation.state, operation.attempts) = (State::Running, operation.attempts + 1);
            }
            self.announce(id, now);
            self.orders.push(Order::Start(id));
        }
    }

    fn announce(&mut self, id: OperationId, now: Instant) {
        let announcement = self.get(id).map(|operation| {
            Order::Announce(
                Operation { blockers: BTreeSet::new(), ..operation.clone() }.into(),
                self.describe(operation, now).into(),
            )
        });
        self.orders.extend(announcement);
    }
}

fn alarm(operation: &Operation) -> Option<Instant> {
    match operation.state {
        State::Stuck => None,
        State::Backoff => operation.retry_at,
        _ => Some(operation.deadline),
    }
}
