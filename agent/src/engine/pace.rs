//! When the loop is woken. A wake-up costs more than many events do, so after news it lets more
//! gather, until a time has passed or a part of the ring has filled.

use std::time::{Duration, Instant};

use super::Engine;

pub const LINGER: Duration = Duration::from_millis(25);
/// The part of the ring that may fill meanwhile. The rest is for a daemon that is slow to get a CPU.
const BATCHES_IN_RING: usize = 16;

#[derive(Default)]
pub struct Pace {
    /// How far the ring had been read, and the stream numbered, at the loop's latest turn.
    read: usize,
    seq: u64,
    /// While the loop lingers, the bytes of records that end that.
    batch: Option<usize>,
}

impl Engine {
    fn read_and_seq(&self) -> (usize, u64) {
        (self.probes.as_ref().map_or(0, |probes| probes.read()), self.hub.seq())
    }

    /// Ends a turn of the loop, and gives the time of the next. `due` is when there is work anyway.
    pub(super) fn rest(&mut self, due: Instant) -> Instant {
        self.hub.flush();
        let (read, seq) = self.read_and_seq();
        let had_news = (read, seq) != (self.pace.read, self.pace.seq);
        let batch =
            self.probes.as_ref().map_or(usize::MAX, |probes| probes.ring_bytes() / BATCHES_IN_RING);
        self.pace = Pace { read, seq, batch: had_news.then_some(batch) };
        let next = if had_news { Instant::now() + LINGER } else { due };
        let Some(probes) = &mut self.probes else { return next };
        probes.wake_at(self.pace.batch.unwrap_or(0));
        // What came before that woke nobody.
        if probes.has_read(probes.written()) { next } else { next.min(Instant::now() + LINGER) }
    }

    /// For after work outside the loop, which leaves it to the loop to wake the sinks.
    pub(super) fn wake_for_news(&self) {
        let (read, seq) = self.read_and_seq();
        let is_due = match self.pace.batch {
            Some(batch) => read.wrapping_sub(self.pace.read) >= batch,
            None => (read, seq) != (self.pace.read, self.pace.seq),
        };
        if is_due {
            self.wake.notify_one();
        }
    }
}
