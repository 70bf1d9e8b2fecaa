//! Decides which operation runs when. It does no I/O and reads no clock: the caller passes the time
//! in, and carries out the [`Order`]s that result.
//!
//! There is no table of locks to leak from. An operation holds its target and its volume exactly as
//! long as it is in the queue.

mod backoff;
mod operation;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
    time::{Duration, Instant},
};

pub use operation::{Effect, Operation, OperationId, Outcome};

use self::backoff::Backoff;
use super::{
    Failure, FailureKind, Request, Timing,
    lane::{Lane, Work},
};
use crate::event::{self, OperationKind, OperationState as State, Process, Text};

const MOST_UNFINISHED: usize = 1024;
/// The most unfinished operations in one lane, so that one hung filesystem cannot fill the queue.
const MOST_IN_LANE: usize = 768;
/// The most unfinished operations of [`Work::Remote`], so that all dead servers together cannot
/// fill it either.
const MOST_REMOTE: usize = 896;
const FINISHED_KEPT: usize = 1024;
const MOST_REDIRECTS: u32 = 8;
/// Once kubelet unpublishes a volume, an unfinished publish of it has only this much longer.
const LAST_CHANCE: Duration = Duration::from_secs(5);
const UNWANTED: &str = "kubelet unpublished the volume before it was mounted";

/// Something that the scheduler needs its caller to do.
pub enum Order {
    /// Begin an attempt, and report its end to `finish` whatever happens.
    Start(OperationId),
    /// Kill the attempt's worker.
    Stop(OperationId),
    /// Publish that the operation's state has changed. This holds the operation as it is now, and
    /// its form as an event.
    Announce(Box<Operation>, Box<event::Operation>),
}

pub struct Refusal {
    pub failure: Failure,
    pub retry_after: Duration,
}

pub struct Scheduler {
    last_id: OperationId,
    unfinished: BTreeMap<OperationId, Operation>,
    /// The operations that wait, run or are stuck, in arrival order. One that is backing off is not
    /// in the queue, and so holds no lock.
    queue: Vec<OperationId>,
    finished: VecDeque<Operation>,
    backoff: Backoff,
    orders: Vec<Order>,
}

impl Scheduler {
    /// The first operation gets the id after `last_id`.
    pub fn new(seed: u64, last_id: OperationId) -> Self {
        Self {
            last_id,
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
        // If its own lane has room, it waits for the limit on its kind of work. Every active
        // operation of that kind then holds it up.
        let has_room = operation.state == State::Waiting
            && active().filter(in_lane).count() < operation.lane.width();
        let holding = active()
            .filter(|other| in_lane(other) || has_room && other.lane.work == operation.lane.work);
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
        if request.is_kubelets() && request.kind() == OperationKind::Unmount {
            self.hurry_publishes_on(&request.target, now + LAST_CHANCE);
        }
        let held = self.backoff.holding(&request, now);
        if let Some(held) = held.filter(|held| held.until >= retry_until) {
            let (wait, cause) = (held.until - now, &held.cause.error.message);
            let message = format!(
                "this request was not tried again: it has already failed {}, and is backing off \
                 for another {wait:.1?}. The earlier failure was: {cause}",
                crate::units::counted(held.failures.into(), "time")
            );
            return Err(Refusal {
                failure: Failure::new(FailureKind::BackingOff, message),
                retry_after: wait,
            });
        }
        let sources = request.sources();
        let can_join = |twin: &&mut Operation| {
            // `twin` is an unfinished operation that may be for the same request. A symlink that it
            // has followed may lead elsewhere by now.
            let has_followed_links = twin.target != request.target || twin.sources != sources;
            *twin.request == request
                && !twin.overtaken
                && twin.state != State::Stuck
                && !has_followed_links
        };
        if let Some(twin) = self.unfinished.values_mut().find(can_join) {
            (twin.deadline, twin.retry_until) =
                (twin.deadline.max(deadline), twin.retry_until.max(retry_until));
            return Ok(twin.id);
        }
        if self.is_full_for(&lane) {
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
            sources,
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
            is_unwanted: false,
        };
        match held.map(|held| (held.until, held.cause.clone())) {
            Some((until, cause)) => {
                self.set_aside(Operation { failure: Some(cause), ..operation }, until, now)
            }
            None => self.enqueue(operation, now),
        }
        Ok(self.last_id)
    }

    /// A pod that is being deleted must not wait for a mount that nobody wants any more.
    fn hurry_publishes_on(&mut self, target: &Text, deadline: Instant) {
        for operation in self.unfinished.values_mut().filter(|it| it.target == *target) {
            if operation.request.is_kubelets() && operation.request.kind() == OperationKind::Mount {
                (operation.deadline, operation.is_unwanted) =
                    (operation.deadline.min(deadline), true);
            }
        }
    }

    fn is_full_for(&self, lane: &Lane) -> bool {
        let lanes = || self.unfinished().map(|operation| &operation.lane);
        let remote = lanes().filter(|other| other.work == Work::Remote);
        self.unfinished.len() >= MOST_UNFINISHED
            || lanes().filter(|other| *other == lane).count() >= MOST_IN_LANE
            || lane.work == Work::Remote && remote.count() >= MOST_REMOTE
    }

    /// Takes the outcome of an attempt, and finishes, retries or requeues its operation. The
    /// attempt's worker must have exited or be idle.
    pub fn finish(&mut self, id: OperationId, outcome: Outcome, now: Instant) {
        let place = self.queue.iter().position(|other| *other == id).unwrap_or_default();
        let Some(mut operation) = self.dequeue(id) else { return };
        let may_return = operation.state == State::Running && operation.redirects < MOST_REDIRECTS;
        let again = |operation: Operation| Operation {
            redirects: operation.redirects + 1,
            attempts: operation.attempts - 1,
            ..operation
        };
        let in_time = operation.state == State::Running;
        let changed_before = operation.effect.changed;
        let add = |effect: Effect| Effect { changed: effect.changed || changed_before, ..effect };
        match outcome {
            Outcome::Done(effect) => {
                self.backoff.succeeded(&operation.request);
                self.conclude(Operation { effect: add(effect), ..operation }, None, now);
            }
            Outcome::Redirected(target, lane) if may_return => {
                self.enqueue(Operation { target, lane, ..again(operation) }, now);
            }
            Outcome::Rescheduled(sources, lane) if may_return => {
                self.insert(Operation { sources, lane, ..again(operation) }, place, now);
            }
            Outcome::Redirected(..) | Outcome::Rescheduled(..) => {
                let failure = operation.failure.take().filter(|_| !in_time);
                self.conclude(
                    operation,
                    failure.or_else(|| {
                        Some(Failure::new(
                            FailureKind::Outside,
                            "the symlinks or the mounts on the way to the target or the source keep changing",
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
                let why = if operation.is_unwanted { UNWANTED } else { "the deadline passed" };
                let message = format!(
                    "{why}, so its worker process was killed; other requests for this target wait \
                     until that process has exited"
                );
                operation.failure = Some(Failure::new(FailureKind::Deadline, message));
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

    fn enqueue(&mut self, operation: Operation, now: Instant) {
        self.insert(operation, self.queue.len(), now);
    }

    /// Puts an operation into the queue at `place`, and works out which operations it blocks or is
    /// blocked by. An operation waits only for those that are ahead of it or have started, so there
    /// can be no deadlock.
    fn insert(&mut self, mut operation: Operation, place: usize, now: Instant) {
        (operation.state, operation.retry_at, operation.overtaken) = (State::Waiting, None, false);
        let id = operation.id;
        for (index, other) in self.queue.iter().enumerate() {
            let Some(other) = self.unfinished.get_mut(other) else { continue };
            let (earlier, later) = if index < place || other.is_active() {
                (other, &mut operation)
            } else {
                (&mut operation, other)
            };
            if later.must_follow(earlier) {
                earlier.overtaken = true;
                later.blockers.insert(earlier.id);
            }
        }
        self.queue.insert(place, id);
        self.unfinished.insert(id, operation);
        self.dispatch(now);
        if self.unfinished.get(&id).is_some_and(|operation| operation.state == State::Waiting) {
            self.announce(id, now);
        }
    }

    /// Takes an operation out of the scheduler, which unblocks the operations that waited for it.
    fn dequeue(&mut self, id: OperationId) -> Option<Operation> {
        let operation = self.unfinished.remove(&id)?;
        self.queue.retain(|other| *other != id);
        self.unfinished.values_mut().for_each(|other| _ = other.blockers.remove(&id));
        Some(Operation { blockers: BTreeSet::new(), ..operation })
    }

    /// Keeps an operation out of the queue, in backoff, until the given time.
    fn set_aside(&mut self, operation: Operation, until: Instant, now: Instant) {
        let id = operation.id;
        self.unfinished.insert(
            id,
            Operation {
                state: State::Backoff,
                retry_at: Some(until),
                overtaken: false,
                // The symlinks are followed afresh by the next attempt.
                target: operation.request.target.clone(),
                sources: operation.request.sources(),
                redirects: 0,
                ..operation
            },
        );
        self.announce(id, now);
    }

    fn conclude(&mut self, operation: Operation, failure: Option<Failure>, now: Instant) {
        let failure = failure.map(|failure| match failure.kind {
            FailureKind::Deadline if operation.is_unwanted => Failure::new(failure.kind, UNWANTED),
            _ => failure,
        });
        let (id, state) =
            (operation.id, if failure.is_some() { State::Failed } else { State::Done });
        if self.finished.len() == FINISHED_KEPT {
            self.finished.pop_front();
        }
        let request = Arc::new(operation.request.sealed());
        self.finished.push_back(Operation { state, failure, request, ..operation });
        self.announce(id, now);
    }

    /// Starts, in arrival order, whatever is free to start.
    fn dispatch(&mut self, now: Instant) {
        while self.defer_a_reader(now) {}
        for id in self.ready_to_start(now) {
            if let Some(operation) = self.unfinished.get_mut(&id) {
                (operation.state, operation.attempts) = (State::Running, operation.attempts + 1);
            }
            self.announce(id, now);
            self.orders.push(Order::Start(id));
        }
    }

    /// Sets aside one waiting operation that reads from the target of an earlier one in backoff,
    /// and says whether there was one.
    ///
    /// An operation in backoff holds no lock. A later bind of its target would therefore overtake
    /// it, and show the empty directory. So that bind waits too, until the same moment.
    fn defer_a_reader(&mut self, now: Instant) -> bool {
        let pair = self.unfinished().filter(|it| it.state == State::Backoff).find_map(|earlier| {
            let mut later = self.unfinished.range(earlier.id..).map(|(_, operation)| operation);
            let reader =
                later.find(|it| it.state == State::Waiting && it.reads_from(&earlier.target))?;
            Some((reader.id, earlier.id, earlier.retry_at?))
        });
        let Some((reader, earlier, until)) = pair else { return false };
        let message = format!(
            "it waits for operation {earlier} on its source, which failed and will be retried"
        );
        let failure = Some(Failure::new(FailureKind::BackingOff, message));
        if let Some(operation) = self.dequeue(reader) {
            self.set_aside(Operation { failure, ..operation }, until, now);
        }
        true
    }

    fn ready_to_start(&self, now: Instant) -> Vec<OperationId> {
        let is_clear = |operation: &&Operation| {
            let passes =
                |id| self.unfinished.get(id).is_none_or(|blocker| operation.may_pass(blocker));
            operation.state == State::Waiting
                && operation.deadline > now
                && operation.blockers.iter().all(passes)
        };
        let active = self.unfinished().filter(|operation| operation.is_active());
        let mut taken: Vec<&Lane> = active.map(|operation| &operation.lane).collect();
        let mut starting = Vec::new();
        for operation in self.queue.iter().filter_map(|id| self.unfinished.get(id)).filter(is_clear)
        {
            let lane = &operation.lane;
            let same_work = || taken.iter().filter(|other| other.work == lane.work);
            if same_work().count() < lane.work.workers()
                && same_work().filter(|other| other.on == lane.on).count() < lane.width()
            {
                taken.push(lane);
                starting.push(operation.id);
            }
        }
        starting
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

/// When the scheduler must next act on this operation: at its deadline, or at the end of its
/// backoff.
fn alarm(operation: &Operation) -> Option<Instant> {
    match operation.state {
        State::Stuck => None,
        State::Backoff => operation.retry_at.map(|time| time.min(operation.deadline)),
        _ => Some(operation.deadline),
    }
}
