//! Tracks how long each failed request must wait before it is tried again. This is kept apart from
//! the queue and its locks, so that a failure can never leave a target locked.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use mountscope_model::backoff::Backoff;

use crate::{Failure, Request};

const FIRST_DELAY: Duration = Duration::from_millis(500);
const BACKOFF: Backoff = Backoff::new(FIRST_DELAY, Duration::from_secs(120));
/// kubelet has a backoff of its own, and a longer one of ours would only add to that.
const BACKOFF_FOR_KUBELET: Backoff = Backoff::new(FIRST_DELAY, Duration::from_secs(1));
/// If a request has not failed again this long after its wait ended, its failures are forgotten.
const FORGOTTEN_AFTER: Duration = Duration::from_secs(600);
const MAX_ENTRIES: usize = 4096;

pub struct Entry {
    pub until: Instant,
    pub backoff: Backoff,
    pub cause: Failure,
}

pub struct FailedRequests {
    /// The keys are redacted, so that no secret is kept.
    entries: HashMap<Request, Entry>,
    random: fastrand::Rng,
}

impl FailedRequests {
    pub fn new(seed: u64) -> Self {
        Self { entries: HashMap::new(), random: fastrand::Rng::with_seed(seed) }
    }

    /// The request's entry, if the request must still wait.
    pub fn holding(&self, request: &Request, now: Instant) -> Option<&Entry> {
        self.entries.get(&request.redacted()).filter(|entry| entry.until > now)
    }

    /// Records a failure, and returns the time before which the request is not tried again.
    pub fn failed(&mut self, request: &Request, cause: &Failure, now: Instant) -> Instant {
        let request = request.redacted();
        let fresh = if request.is_from_kubelet() { BACKOFF_FOR_KUBELET } else { BACKOFF };
        let mut backoff = self
            .entries
            .remove(&request)
            .filter(|entry| now < entry.until + FORGOTTEN_AFTER)
            .map_or(fresh, |entry| entry.backoff);
        if self.entries.len() >= MAX_ENTRIES
            && let Some(soonest) = self
                .entries
                .iter()
                .min_by_key(|(_, entry)| entry.until)
                .map(|(request, _)| request.clone())
        {
            self.entries.remove(&soonest);
        }
        let until = now + backoff.next_delay_from(&mut self.random);
        self.entries.insert(request, Entry { until, backoff, cause: cause.clone() });
        until
    }

    pub fn succeeded(&mut self, request: &Request) {
        if !self.entries.is_empty() {
            self.entries.remove(&request.redacted());
        }
    }
}
