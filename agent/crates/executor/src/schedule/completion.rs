//! Finishes, retries or requeues an operation once its attempt has ended.

use std::{sync::Arc, time::Instant};

use mountscope_model::event::OperationState as State;

use super::{Effect, Operation, OperationId, Outcome, Scheduler, UNWANTED};
use crate::{Failure, FailureKind};

const MAX_FINISHED: usize = 1024;
const MAX_REDIRECTS: u32 = 8;
const KEEPS_CHANGING: &str =
    "the symlinks or the mounts on the way to the target or the source keep changing";

impl Scheduler {
    /// Takes the outcome of an attempt, and finishes, retries or requeues its operation. The
    /// attempt's worker must have exited or be idle.
    pub fn finish(&mut self, id: OperationId, outcome: Outcome, now: Instant) {
        let place = self.queue.iter().position(|other| *other == id).unwrap_or_default();
        let Some(mut operation) = self.dequeue(id) else { return };
        let may_return = operation.state == State::Running && operation.redirects < MAX_REDIRECTS;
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
            Outcome::Redirected(target, work_queue) if may_return => {
                self.enqueue(Operation { target, work_queue, ..again(operation) }, now);
            }
            Outcome::Rescheduled(sources, work_queue) if may_return => {
                self.insert(Operation { sources, work_queue, ..again(operation) }, place, now);
            }
            Outcome::Redirected(..) | Outcome::Rescheduled(..) => {
                let missed_deadline = operation.failure.take().filter(|_| !in_time);
                let failure = missed_deadline
                    .unwrap_or_else(|| Failure::new(FailureKind::Outside, KEEPS_CHANGING));
                self.conclude(operation, Some(failure), now);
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

    pub(super) fn conclude(
        &mut self,
        operation: Operation,
        failure: Option<Failure>,
        now: Instant,
    ) {
        let failure = failure.map(|failure| match failure.kind {
            FailureKind::Deadline if operation.is_unwanted => Failure::new(failure.kind, UNWANTED),
            _ => failure,
        });
        let id = operation.id;
        let state = if failure.is_some() { State::Failed } else { State::Done };
        if self.finished.len() == MAX_FINISHED {
            self.finished.pop_front();
        }
        let request = Arc::new(operation.request.redacted());
        self.finished.push_back(Operation { state, failure, request, ..operation });
        self.announce(id, now);
    }
}
