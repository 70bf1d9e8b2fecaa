//! Decides when the loop wakes up.
//!
//! One wake-up costs more than handling many events. An idle loop wakes at the first record. But after
//! a turn that had news, the loop lingers: it lets records gather until [`LINGER`] has passed or a part
//! of the ring has filled.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::sync::Notify;

use super::Engine;

pub const LINGER: Duration = Duration::from_millis(25);
/// The loop lingers until the ring is full to one part in this many. The rest of the ring is a reserve
/// for a daemon that has to wait for a CPU.
const BATCHES_IN_RING: usize = 16;

pub struct Pace {
    /// Wakes the loop from outside.
    pub wake: Arc<Notify>,
    /// When the loop last finished a turn. Turns that queries run do not count.
    pub turned_at: Instant,
    /// How far the ring had been read at that time, and the number of the latest event.
    seen: (usize, u64),
    /// While the loop lingers: how many bytes of records make it stop lingering.
    batch: Option<usize>,
}

impl Pace {
    pub fn new(wake: Arc<Notify>) -> Self {
        Self { wake, turned_at: Instant::now(), seen: (0, 0), batch: None }
    }
}

impl Engine {
    fn read_and_seq(&self) -> (usize, u64) {
        (self.tracer.probes.as_ref().map_or(0, |probes| probes.read()), self.publisher.hub.seq())
    }

    /// Ends a turn of the loop by waking the sinks, and gives the time of the next turn. `due` is when
    /// the loop has work even if nothing happens.
    pub(super) fn rest(&mut self, due: Instant) -> Instant {
        self.publisher.hub.flush();
        let seen = self.read_and_seq();
        let had_news = std::mem::replace(&mut self.pace.seen, seen) != seen;
        let ring_bytes = self.tracer.probes.as_ref().map_or(usize::MAX, |it| it.ring_bytes());
        self.pace.batch = had_news.then_some(ring_bytes / BATCHES_IN_RING);
        self.pace.turned_at = Instant::now();
        let next = if had_news { self.pace.turned_at + LINGER } else { due };
        let Some(probes) = &mut self.tracer.probes else { return next };
        probes.wake_at(self.pace.batch.unwrap_or(0));
        // Records that were written before the line above did not signal the ring, so they would not
        // wake the loop. If there are any, it comes back for them by itself.
        if probes.has_read(probes.written()) { next } else { next.min(Instant::now() + LINGER) }
    }

    /// Call this after publishing from outside the loop. Only the loop wakes the sinks, so it must be
    /// woken for the new events, unless it is lingering and will come soon anyway.
    pub(super) fn wake_for_news(&self) {
        let seen = self.read_and_seq();
        let is_due = match self.pace.batch {
            Some(batch) => seen.0.wrapping_sub(self.pace.seen.0) >= batch,
            None => seen != self.pace.seen,
        };
        if is_due {
            self.pace.wake.notify_one();
        }
    }
}
