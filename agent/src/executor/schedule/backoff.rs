//! How long each failed request must wait. It knows nothing of locks, and they nothing of it.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use crate::executor::{Failure, Request};

const FIRST: Duration = Duration::from_millis(500);
const LONGEST: Duration = Duration::from_secs(120);
/// A request that has been left alone this long after its wait starts afresh.
const FORGOTTEN_AFTER: Duration = Duration::from_secs(600);
const MOST_ENTRIES: usize = 4096;

pub struct Entry {
    pub until: Instant,
    pub failures: u32,
    pub cause: Failure,
}

pub struct Backoff {
    entries: HashMap<Arc<Request>, Entry>,
    random: fastrand::Rng,
}

impl Backoff {
    pub fn new(seed: u64) -> Self {
        Self { entries: HashMap::new(), random: fastrand::Rng::with_seed(seed) }
    }

    pub fn holding(&self, request: &Request, now: Instant) -> Option<&Entry> {
        self.entries.get(request).filter(|entry| entry.until > now)
    }

    /// Gives the time before which the request is not tried again.
    pub fn failed(&mut self, request: &Arc<Request>, cause: &Failure, now: Instant) -> Instant {
        let earlier = self
            .entries
            .remove(request)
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
        // Jitter only shortens, so that the stated wait is always enough.
        let until = now
            + (FIRST * (1 << earlier.min(16))).min(LONGEST).mul_f64(1.0 - self.random.f64() / 5.0);
        self.entries.insert(
            request.clone(),
            Entry { until, failures: earlier.saturating_add(1), cause: cause.clone() },
        );
        until
    }

    pub fn succeeded(&mut self, request: &Request) {
        if !self.entries.is_empty() {
            self.entries.remove(request);
        }
    }
}
