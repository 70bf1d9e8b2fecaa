//! Decides when the loop wakes up.
//!
//! One wake-up costs more than handling many events. An idle loop wakes at the first record. But after an
//! iteration that had news, the loop delays its next one: it lets records gather until [`BATCH_DELAY`] has
//! passed or a part of the ring has filled.
//!
//! Under a steady load of binds and unmounts this *batch delay* grows, up to the next regular
//! check. Their records say all that there is to know, so only their delivery is put off. Any other
//! change is *urgent*, since the kernel must be asked about it while it lasts, and wakes the loop.
//!
//! Routine work, such as a container's start, is no news. Its records wait for the next regular check, unless they
//! fill a batch or someone reads all calls.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use mountscope_abi::BATCHES_IN_RING;
use mountscope_bpf::probes::Record;
use tokio::sync::Notify;

use super::{Engine, TICK};

pub const BATCH_DELAY: Duration = Duration::from_millis(25);
/// A load is steady while it makes an event at least this often. A caller that waits for each of its
/// events cannot keep that up, so it is never made to wait long.
const STEADY_INTERVAL: Duration = Duration::from_millis(10);

pub struct Pace {
    /// Wakes the loop from outside.
    pub wake: Arc<Notify>,
    /// When the loop last finished an iteration. Iterations that queries run do not count.
    pub iterated_at: Instant,
    /// How far the ring had been read at that time, and the number of the latest event.
    seen: (usize, u64),
    /// During a batch delay: how many bytes of records end it.
    batch: Option<usize>,
    batch_delay: Duration,
    /// How many urgent records the probes had sent by then.
    urgent_records: u64,
    /// Whether something was published from outside the loop since then, such as an alert.
    has_other_news: bool,
    /// Whether a call or a report that is not routine has been taken in since then.
    has_new_records: bool,
}

impl Pace {
    pub fn new(wake: Arc<Notify>) -> Self {
        Self {
            wake,
            iterated_at: Instant::now(),
            seen: (0, 0),
            batch: None,
            batch_delay: BATCH_DELAY,
            urgent_records: 0,
            has_other_news: false,
            has_new_records: false,
        }
    }

    pub fn note(&mut self, records: &[Record]) {
        self.has_new_records |= records.iter().any(|record| match record {
            Record::Call(traced) => !traced.may_wait,
            Record::Report(_) => true,
            // These come with a call, or make an event.
            Record::Base(_) | Record::Mount(_) | Record::Return(_) => false,
        });
    }
}

impl Engine {
    fn read_and_seq(&self) -> (usize, u64) {
        (self.tracer.probes.as_ref().map_or(0, |probes| probes.read()), self.publisher.hub.seq())
    }

    /// Ends an iteration of the loop by waking the sinks, and gives the time of the next iteration. `due`
    /// is when the loop has work even if nothing happens.
    pub(super) fn rest(&mut self, due: Instant) -> Instant {
        self.publisher.hub.flush();
        let seen = self.read_and_seq();
        let now = Instant::now();
        let before = std::mem::replace(&mut self.pace.seen, seen);
        let events = u32::try_from(seen.1 - before.1).unwrap_or(u32::MAX);
        let is_steady = events > 2 && STEADY_INTERVAL * events >= now - self.pace.iterated_at;
        let may_wait = is_steady && self.keeper.source().is_in_step() && !self.has_subscribers();
        let pace = &mut self.pace;
        let has_other_news = std::mem::take(&mut pace.has_other_news);
        let has_news = std::mem::take(&mut pace.has_new_records) || events > 0;
        pace.iterated_at = now;
        let Some(probes) = &mut self.tracer.probes else {
            pace.batch = has_news.then_some(usize::MAX);
            return if has_news { now + BATCH_DELAY } else { due };
        };

        probes.wake_for_routine(self.publisher.hub.wants_all_calls());
        // The probes are told first, so that an urgent record is either counted here or wakes the loop.
        probes.wake_if_urgent(may_wait);
        let urgent_records = probes.urgent_records();
        let was_urgent =
            std::mem::replace(&mut pace.urgent_records, urgent_records) != urgent_records;
        let may_wait_longer = may_wait && !was_urgent && !has_other_news;
        probes.wake_if_urgent(may_wait_longer);
        pace.batch_delay =
            if may_wait_longer { TICK.min(pace.batch_delay * 4) } else { BATCH_DELAY };
        pace.batch = has_news.then_some(probes.ring_bytes() / BATCHES_IN_RING as usize);
        probes.wake_at(pace.batch.unwrap_or(0));
        match pace.batch {
            Some(_) => due.clamp(now + BATCH_DELAY, now + pace.batch_delay),
            None if probes.has_read(probes.written()) => due,
            // Records that were written before `wake_at` did not signal the ring, so they would not wake
            // the loop. It comes back for them by itself.
            None => due.min(now + BATCH_DELAY),
        }
    }

    /// Call this after publishing from outside the loop. Only the loop wakes the sinks, so it must be
    /// woken for the new events, unless it is in a batch delay and will come soon anyway.
    pub(super) fn wake_for_news(&mut self) {
        let seen = self.read_and_seq();
        self.pace.has_other_news = true;
        let is_due = match self.pace.batch {
            Some(_) if self.pace.batch_delay > BATCH_DELAY => true,
            Some(batch) => seen.0.wrapping_sub(self.pace.seen.0) >= batch,
            None => self.pace.has_new_records || seen.1 != self.pace.seen.1,
        };
        if is_due {
            self.pace.wake.notify_one();
        }
    }
}
