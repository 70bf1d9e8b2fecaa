//! Tracks how long each failed request must wait before it is tried again. This is kept apart from
//! the queue and its locks, so that a failure can never leave a target locked.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use crate::executor::{Failure, Request};

const FIRST: Duration = Duration::from_millis(500);
const LONGEST: Duration = Duration::from_secs(120);
/// kubelet has a backoff of its own, and a longer one of ours would only add to that.
const LONGEST_FOR_KUBELET: Duration = Duration::from_secs(1);
/// If a request has not failed again this long after its wait ended, its failures are forgotten.
const FORGOTTEN_AFTER: Duration = Duration::from_secs(600);
const MOST_ENTRIES: usize = 4096;

pub struct Entry {
    pub until: Instant,
    pub failures: u32,
    pub cause: Failure,
}

pub struct Backoff {
    /// The keys are sealed, so that no secret is kept.
    entries: HashMap<Request, Entry>,
    random: fastrand::Rng,
}

impl Backoff {
    pub fn new(seed: u64) -> Self {
        Self { entries: HashMap::new(), random: fastrand::Rng::with_seed(seed) }
    }

    /// The request's entry, if the request must still wait.
    pub fn holding(&self, request: &Request, now: Instant) -> Option<&Entry> {
        self.entries.get(&request.sealed()).filter(|entry| entry.until > now)
    }

    /// Records a failure, and returns the time before which the request is not tried again.
    pub fn failed(&mut self, request: &Request, cause: &Failure, now: Instant) -> Instant {
        let request = request.sealed();
        let earlier = self
            .entries
            .remove(&request)
            .filter(|entry| now < entry.until + FORGOTTEN_AFTER)
            .map_or(0, |entry| entry.failures);
        if self.entries.len() >= MOST_ENTRIES
            && let Some(soonest) = self
                .entries
                .iter()
                .min_by_key(|(_, entry)| entry.until)
                .map(|(request, _)| request.clone())
        {
            self.entries.remove(&soonest);
        }
        let longest = if request.is_kubelets() { LONGEST_FOR_KUBELET } else { LONGEST };
        // Jitter only shortens the wait, so that it never exceeds the documented one.
        let until = now
            + (FIRST * (1 << earlier.min(16))).min(longest).mul_f64(1.0 - self.random.f64() / 5.0);
        self.entries.insert(
            request,
            Entry { until, failures: earlier.saturating_add(1), cause: cause.clone() },
        );
        until
    }

    pub fn succeeded(&mut self, request: &Request) {
        if !self.entries.is_empty() {
            self.entries.remove(&request.sealed());
        }
    }
}
