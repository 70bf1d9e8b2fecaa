//! Moves operations into and out of the queue, and keeps track of which one blocks which.

use std::{collections::BTreeSet, time::Instant};

use mountscope_model::event::OperationState as State;

use super::{Operation, OperationId, Scheduler};

impl Scheduler {
    pub(super) fn enqueue(&mut self, operation: Operation, now: Instant) {
        self.insert(operation, self.queue.len(), now);
    }

    /// Puts an operation into the queue at `place`, and works out which operations it blocks or is
    /// blocked by. An operation waits only for those that are ahead of it or have started, so there
    /// can be no deadlock.
    pub(super) fn insert(&mut self, mut operation: Operation, place: usize, now: Instant) {
        operation.state = State::Waiting;
        operation.retry_at = None;
        operation.overtaken = false;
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
    pub(super) fn dequeue(&mut self, id: OperationId) -> Option<Operation> {
        let operation = self.unfinished.remove(&id)?;
        self.queue.retain(|other| *other != id);
        for other in self.unfinished.values_mut() {
            other.blockers.remove(&id);
        }
        Some(Operation { blockers: BTreeSet::new(), ..operation })
    }

    /// Keeps an operation out of the queue, in backoff, until the given time.
    pub(super) fn set_aside(&mut self, operation: Operation, until: Instant, now: Instant) {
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
}
