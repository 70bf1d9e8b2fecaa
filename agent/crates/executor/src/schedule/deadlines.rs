//! Acts on the passing of time: deadlines, and the end of a backoff.

use std::time::Instant;

use mountscope_model::event::OperationState as State;

use super::{Operation, OperationId, Order, Scheduler, UNWANTED};
use crate::{Failure, FailureKind};

impl Scheduler {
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
                    let message = "the deadline passed while it waited for its turn";
                    self.conclude(
                        operation,
                        Some(Failure::new(FailureKind::Deadline, message)),
                        now,
                    );
                }
            }
        }
        self.dispatch(now);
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
