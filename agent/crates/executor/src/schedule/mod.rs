//! Decides which operation runs when. It does no I/O and reads no clock: the caller passes the time
//! in, and carries out the [`Order`]s that result.
//!
//! There is no table of locks to leak from. An operation holds its target and its volume exactly as
//! long as it is in the queue.
//!
//! There is one queue, in the order of arrival. The *work queues* of `work_queue` divide it by what an
//! operation could hang on, and limit how many of each part run at once.

mod admission;
mod backoff;
mod completion;
mod deadlines;
mod dispatch;
mod operation;
mod queue;
#[cfg(test)]
mod tests;
pub mod work_queue;

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    time::Instant,
};

use mountscope_model::event::{self, OperationState as State};

use self::backoff::FailedRequests;
pub use self::operation::{Effect, Operation, OperationId, Outcome};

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

pub struct Scheduler {
    last_id: OperationId,
    unfinished: BTreeMap<OperationId, Operation>,
    /// The operations that wait, run or are stuck, in arrival order. One that is backing off is not
    /// in the queue, and so holds no lock.
    queue: Vec<OperationId>,
    finished: VecDeque<Operation>,
    backoff: FailedRequests,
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
            backoff: FailedRequests::new(seed),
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
        let in_work_queue = |other: &&Operation| other.work_queue == operation.work_queue;
        // If its own work queue has room, it waits for the limit on its kind of work. Every active
        // operation of that kind then holds it up.
        let has_room = operation.state == State::Waiting
            && active().filter(in_work_queue).count() < operation.work_queue.max_running();
        let holding = active().filter(|other| {
            in_work_queue(other) || has_room && other.work_queue.work == operation.work_queue.work
        });
        operation.to_event(holding.map(|other| other.id), now)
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
