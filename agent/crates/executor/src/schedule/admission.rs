//! Takes a request in: it joins an equal operation, becomes a new one, or is refused.

use std::{
    collections::BTreeSet,
    sync::Arc,
    time::{Duration, Instant},
};

use mountscope_model::event::{OperationKind, OperationState as State, Process, Text};

use super::{
    Effect, Operation, OperationId, Scheduler,
    work_queue::{Work, WorkQueue},
};
use crate::{Failure, FailureKind, Request, Timing};

const MAX_UNFINISHED: usize = 1024;
/// The most unfinished operations in one work queue, so that one hung filesystem cannot fill the queue.
const MAX_IN_WORK_QUEUE: usize = 768;
/// The most unfinished operations of [`Work::Remote`], so that all dead servers together cannot
/// fill it either.
const MAX_REMOTE: usize = 896;
/// Once kubelet unpublishes a volume, an unfinished publish of it has only this much longer.
const UNWANTED_PUBLISH_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Refusal {
    pub failure: Failure,
    pub retry_after: Duration,
}

impl Scheduler {
    /// Gives the operation that will answer the request: a new one, or an equal one under way.
    pub fn submit(
        &mut self,
        request: Request,
        work_queue: WorkQueue,
        timing: Timing,
        requester: Arc<Process>,
        now: Instant,
    ) -> Result<OperationId, Refusal> {
        let deadline = now + timing.timeout;
        let retry_until = now + timing.retry_for;
        if request.is_from_kubelet() && request.kind() == OperationKind::Unmount {
            self.hurry_publishes_on(&request.target, now + UNWANTED_PUBLISH_TIMEOUT);
        }
        let held = self.backoff.holding(&request, now);
        if let Some(held) = held.filter(|held| held.until >= retry_until) {
            let wait = held.until - now;
            let cause = &held.cause.error.message;
            let message = format!(
                "this request was not tried again: it has already failed {}, and is backing off \
                 for another {wait:.1?}. The earlier failure was: {cause}",
                mountscope_model::units::counted(held.backoff.failures().into(), "time")
            );
            return Err(Refusal {
                failure: Failure::new(FailureKind::BackingOff, message),
                retry_after: wait,
            });
        }
        let sources = request.sources();
        let can_join = |existing: &&mut Operation| {
            // `existing` is an unfinished operation that may be for the same request. A symlink that it
            // has followed may lead elsewhere by now.
            let has_followed_links =
                existing.target != request.target || existing.sources != sources;
            *existing.request == request
                && !existing.overtaken
                && existing.state != State::Stuck
                && !has_followed_links
        };
        if let Some(existing) = self.unfinished.values_mut().find(can_join) {
            existing.deadline = existing.deadline.max(deadline);
            existing.retry_until = existing.retry_until.max(retry_until);
            return Ok(existing.id);
        }
        if self.is_full_for(&work_queue) {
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
            work_queue,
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
        for operation in
            self.unfinished.values_mut().filter(|operation| operation.target == *target)
        {
            if operation.request.is_from_kubelet()
                && operation.request.kind() == OperationKind::Mount
            {
                operation.deadline = operation.deadline.min(deadline);
                operation.is_unwanted = true;
            }
        }
    }

    fn is_full_for(&self, work_queue: &WorkQueue) -> bool {
        let work_queues = || self.unfinished().map(|operation| &operation.work_queue);
        let remote = work_queues().filter(|other| other.work == Work::Remote);
        self.unfinished.len() >= MAX_UNFINISHED
            || work_queues().filter(|other| *other == work_queue).count() >= MAX_IN_WORK_QUEUE
            || work_queue.work == Work::Remote && remote.count() >= MAX_REMOTE
    }
}
