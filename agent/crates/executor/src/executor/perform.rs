//! Submits a request, and waits for its answer on the caller's behalf.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use mountscope_model::{
    event::{self, Process},
    table::Table,
};
use tokio::time::timeout_at;

use super::Executor;
use crate::{
    Failure, FailureKind, Request, Timing,
    schedule::{Operation, OperationId, work_queue::WorkQueue},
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

impl Executor {
    /// Waits for the operation's end. Dropping this future cancels nothing.
    pub async fn perform(
        &self,
        request: Request,
        timing: Timing,
        requester: Arc<Process>,
    ) -> Result<event::Operation, Denial> {
        // The table may lag here. The attempt looks again, and changes work queues if it must.
        let sources = request.sources();
        let choose_work_queue =
            |table: &Table| WorkQueue::of(&request, &request.target, &sources, table);
        let work_queue = self.shared.engine.last_table(choose_work_queue);
        let (id, asked, mut changes) = self.schedule(|state, now| {
            let submitted = state.scheduler.submit(request, work_queue, timing, requester, now);
            let id = submitted.map_err(|refusal| Denial {
                retry_after: Some(refusal.retry_after),
                ..refusal.failure.into()
            })?;
            Ok::<_, Denial>((id, now, state.listeners.entry(id).or_default().subscribe()))
        })?;
        // Another caller may have asked for more retries than this one.
        let is_answer = |operation: &Operation| {
            let was_refused = operation
                .failure
                .as_ref()
                .is_some_and(|failure| failure.kind == FailureKind::Refused);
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
        match operation.failure.clone() {
            None => Ok(operation.to_event(std::iter::empty(), Instant::now())),
            Some(failure) => Err(deny(failure)),
        }
    }
}
