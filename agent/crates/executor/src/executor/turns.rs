//! Lets `fix` take its turn on a target like any request, so that it never overlaps with a mount or an unmount there.

use std::{sync::Arc, time::Duration};

use mountscope_model::event::{Process, Text};
use mountscope_worker::Pool;
use tokio::sync::oneshot;

use super::{Denial, Executor};
use crate::{Action, Failure, Request, Timing};

/// The lock on a target and on all below it. It is released when this is dropped.
pub struct Turn {
    /// The calls of these workers are attributed to whoever has asked for the turn.
    pub workers: Pool,
    has_changed: oneshot::Sender<()>,
}

impl Turn {
    /// Releases the lock, and has the operation say that it has changed something.
    pub fn end_with_change(self) {
        let _ = self.has_changed.send(());
    }
}

impl Executor {
    /// `timeout` covers the wait and the work. The target need not be in an allowed directory.
    pub async fn take_turn(
        &self,
        target: Text,
        requester: Arc<Process>,
        timeout: Duration,
    ) -> Result<Turn, Denial> {
        let number = fastrand::u64(..);
        let (sender, turn) = oneshot::channel();
        self.lock().turns.insert(number, sender);
        let request = Request { target, volume: None, action: Action::Fix(number) };
        let performed =
            self.perform(request, Timing { timeout, retry_for: Duration::ZERO }, requester);
        let result = tokio::select! {
            Ok(turn) = turn => Ok(turn),
            ended = performed => Err(ended.err().unwrap_or_else(|| Failure::malformed("its turn has passed").into())),
        };
        self.lock().turns.remove(&number);
        result
    }

    /// Resolves when the turn is over, with whether anything was changed in it.
    pub(crate) async fn give_turn(&self, number: u64, workers: Pool) -> bool {
        let (has_changed, ended) = oneshot::channel();
        let waiting = self.lock().turns.remove(&number);
        let is_taken =
            waiting.is_some_and(|sender| sender.send(Turn { workers, has_changed }).is_ok());
        is_taken && ended.await.is_ok()
    }
}
