//! The mount calls that procfs shows to be asleep. The probes cannot see one that began before them.

use std::time::Duration;

use mountscope_sys::clock::{self, Monotonic};
use mountscope_worker::{Pool, findings::SleepingCall, protocol::FindSleepingCalls};

use super::gatherer::{Depth, Gather};
use crate::diagnosis::WORKER_TIMEOUT;

#[derive(Clone, Default)]
pub struct SleepingCalls {
    /// Each with the time from which it is known not to have woken.
    pub calls: Vec<(SleepingCall, Monotonic)>,
    pub seen: Monotonic,
    pub failure: Option<String>,
}

pub struct CallReader {
    workers: Pool,
    has_failed: bool,
}

impl CallReader {
    pub fn new(workers: Pool) -> Self {
        Self { workers, has_failed: false }
    }
}

impl SleepingCalls {
    pub fn age_of(&self, since: Monotonic) -> Duration {
        self.seen - since
    }
}

impl Gather for CallReader {
    type Evidence = SleepingCalls;

    /// A routine run only follows the calls that are known.
    async fn gather(&mut self, depth: Depth, previous: &SleepingCalls) -> Option<SleepingCalls> {
        let seen = clock::monotonic();
        let found = self.workers.run_for(FindSleepingCalls, WORKER_TIMEOUT).await;
        self.has_failed = found.is_err();
        let with_time = |call: SleepingCall| {
            let known =
                previous.calls.iter().find(|(known, _)| *known == call).map(|(_, since)| *since);
            Some((call, known.or((depth > Depth::Routine).then(clock::monotonic))?))
        };
        Some(match found {
            Ok(calls) => SleepingCalls {
                calls: calls.into_iter().filter_map(with_time).collect(),
                seen,
                failure: None,
            },
            Err(error) => SleepingCalls {
                failure: Some(format!("cannot look for stuck mount calls: {error}")),
                ..previous.clone()
            },
        })
    }

    fn has_failed(&self) -> bool {
        self.has_failed
    }
}
