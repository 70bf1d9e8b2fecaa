//! An attempt's hold on its target. Dropping it lets go, so not even a panic can leak a lock.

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
                Failure::new(FailureKind::Refused, "the attempt ended in an internal error");
            Outcome::Failed(Effect::default(), failure)
        };
        // Otherwise the runtime is shutting down, and nothing that waits may start any more.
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
