//! Makes sure that the scheduler hears of the end of every attempt, and so unlocks its target. A
//! guard reports the end when it is dropped, so not even a panic can leak a lock.

use super::{
    Failure, FailureKind,
    schedule::{Effect, Outcome},
};

struct Guard<F: FnOnce(Outcome)> {
    release: Option<F>,
    outcome: Option<Outcome>,
}

impl<F: FnOnce(Outcome)> Drop for Guard<F> {
    fn drop(&mut self) {
        let crashed = || {
            let failure =
                Failure::new(FailureKind::Refused, "mountscope hit an internal error: see its log");
            Outcome::Failed(Effect::default(), failure)
        };
        // A task that is dropped with neither an outcome nor a panic was cancelled, because the
        // runtime is shutting down. Releasing its lock would start the operations that wait for it.
        let has_ended = self.outcome.is_some() || std::thread::panicking();
        if let Some(release) = self.release.take().filter(|_| has_ended) {
            release(self.outcome.take().unwrap_or_else(crashed));
        }
    }
}

/// Runs `attempt` as a task, and calls `release` when it returns or panics.
pub fn spawn(
    attempt: impl Future<Output = Outcome> + Send + 'static,
    release: impl FnOnce(Outcome) + Send + 'static,
) {
    let mut guard = Guard { release: Some(release), outcome: None };
    tokio::spawn(async move {
        guard.outcome = Some(attempt.await);
        drop(guard);
    });
}
