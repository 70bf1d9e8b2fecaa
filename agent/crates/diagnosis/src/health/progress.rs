//! Whether each filesystem's server or device completes requests, and how long it has lately kept them waiting.
//!
//! Slow is not dead. One that completes requests is never called silent, is spared our health checks, and is given
//! several times as long to answer as it has lately needed.

use std::{sync::Arc, time::Duration};

use foldhash::HashMap;
use mountscope_bpf::kernel::Kernel;
use mountscope_model::table::Dev;
use mountscope_sys::clock::{self, Monotonic};
use parking_lot::Mutex;

/// Completions are noticed about once a second, so one that is no older than this is as good as now.
const JUST_NOW: Duration = Duration::from_millis(1500);
/// A silence that ends with a completion says how slow a server is, if its length is in this range. A longer one
/// was an outage.
const TELLING_SILENCES: std::ops::Range<Duration> =
    Duration::from_millis(300)..Duration::from_secs(20);
const SILENCE_IS_REMEMBERED: Duration = Duration::from_secs(60);
const TIMEOUT_IN_SILENCES: u32 = 3;
/// A server that completes requests for this long, with no pause, is under a steady load.
const STEADY_AFTER: Duration = Duration::from_secs(4);
const PAUSE: Duration = Duration::from_millis(2500);
/// From this latency on, one more request is a burden to a server's users.
const BURDENED_FROM: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Default)]
struct Record {
    /// What the kernel last showed of the replies of an NFS or an SMB server.
    mark: Option<u64>,
    completed: Option<Monotonic>,
    busy_since: Monotonic,
    latency: Duration,
    /// The start of the oldest wait, and for how long the latest look has found it unanswered.
    waiting: Option<(Monotonic, Duration)>,
    /// The silence that the latest completion has ended, until the next look shows whom that has answered.
    ended_silence: Duration,
    /// The latest two telling silences, each with its end.
    silences: [(Duration, Monotonic); 2],
}

impl Record {
    fn complete(&mut self, now: Monotonic) {
        if let Some((_, silence)) = &mut self.waiting {
            self.ended_silence = self.ended_silence.max(std::mem::take(silence));
        }
        // Where completions come from scans, those can be further apart than a pause.
        let pause = if self.waiting.is_some() { 2 * PAUSE } else { PAUSE };
        if self.completed.replace(now).is_none_or(|before| now - before > pause) {
            self.busy_since = now;
        }
    }

    fn learn(&mut self, silence: Duration, now: Monotonic) {
        if TELLING_SILENCES.contains(&silence) {
            self.silences = [(silence, now), self.silences[0]];
        }
    }

    fn wait(&mut self, oldest: Option<Monotonic>, now: Monotonic) {
        // A server that answers others, such as our health check, is not slow while it leaves the oldest waiting.
        let silence = std::mem::take(&mut self.ended_silence);
        if oldest != self.waiting.map(|(since, _)| since) {
            self.learn(silence, now);
        }
        self.waiting =
            oldest.map(|since| (since, now - since.max(self.completed.unwrap_or_default())));
    }

    /// The timeouts that follow from the two silences, the shorter first.
    fn timeouts(&self, now: Monotonic) -> [Duration; 2] {
        let mut timeouts = self.silences.map(|(silence, ended)| {
            if now - ended < SILENCE_IS_REMEMBERED {
                silence * TIMEOUT_IN_SILENCES
            } else {
                Duration::ZERO
            }
        });
        timeouts.sort();
        timeouts
    }

    fn is_completing(&self, now: Monotonic) -> bool {
        self.completed
            .is_some_and(|completed| now - completed <= JUST_NOW.max(self.timeouts(now)[1]))
    }
}

/// Clones share their records.
#[derive(Clone)]
pub struct Progress {
    kernel: Option<Kernel>,
    records: Arc<Mutex<HashMap<Dev, Record>>>,
}

/// Taking note.
impl Progress {
    pub fn new(kernel: Option<Kernel>) -> Self {
        Self { kernel, records: Arc::default() }
    }

    fn change(&self, dev: Dev, change: impl FnOnce(&mut Record, Monotonic)) {
        change(self.records.lock().entry(dev).or_default(), clock::monotonic());
    }

    pub fn note_completion(&self, dev: Dev) {
        self.change(dev, Record::complete);
    }

    pub fn note_latency(&self, dev: Dev, latency: Duration) {
        self.change(dev, |record, _| record.latency = latency);
    }

    /// `oldest` has the start of the oldest wait on each filesystem that has any.
    pub fn note_waits(&self, oldest: &HashMap<Dev, Monotonic>) {
        let now = clock::monotonic();
        let mut records = self.records.lock();
        records.retain(|dev, record| {
            record.wait(oldest.get(dev).copied(), now);
            record.completed.is_some()
                || record.mark.is_some()
                || !record.timeouts(now)[1].is_zero()
        });
        for (dev, since) in oldest {
            records.entry(*dev).or_default().wait(Some(*since), now);
        }
    }

    /// A health check that is answered quickly shows that the silences before it were outages, and not slowness.
    pub fn note_answer(&self, dev: Dev, took: Duration) {
        self.change(dev, |record, now| match took < TELLING_SILENCES.start {
            true => record.silences = Default::default(),
            false => record.learn(took, now),
        });
    }

    /// Looks whether an NFS or an SMB server has sent anything since the previous look.
    pub fn look_at_replies(&self, dev: Dev) {
        let Some(mark) = self.kernel.as_ref().and_then(|kernel| kernel.latest_reply(dev)) else {
            return;
        };
        self.change(dev, |record, now| {
            if record.mark.replace(mark).is_some_and(|before| before != mark) {
                record.complete(now);
            }
        });
    }

    pub fn forget(&self, dev: Dev) {
        self.records.lock().remove(&dev);
    }
}

/// Asking.
impl Progress {
    fn of(&self, dev: Dev) -> Record {
        self.records.lock().get(&dev).copied().unwrap_or_default()
    }

    /// When it was last seen to have completed a request.
    pub fn completed(&self, dev: Dev) -> Option<Monotonic> {
        self.of(dev).completed
    }

    /// Whether it has surely completed a request after this time. One that is noticed just after it may be older.
    pub fn has_completed_since(&self, dev: Dev, time: Monotonic) -> bool {
        self.completed(dev) > Some(time + JUST_NOW)
    }

    pub fn is_completing(&self, dev: Dev) -> bool {
        self.of(dev).is_completing(clock::monotonic())
    }

    /// Whether it is completing requests, and so slowly that one more would be felt.
    pub fn is_burdened(&self, dev: Dev) -> bool {
        let record = self.of(dev);
        record.is_completing(clock::monotonic()) && record.latency >= BURDENED_FROM
    }

    /// Whether it was under a steady load until this time.
    pub fn was_steady_until(&self, dev: Dev, time: Monotonic) -> bool {
        let Record { completed, busy_since, .. } = self.of(dev);
        completed.is_some_and(|completed| {
            completed - busy_since >= STEADY_AFTER && time - completed <= 2 * PAUSE
        })
    }

    /// When the oldest of the threads that wait for it began to.
    pub fn oldest_wait(&self, dev: Dev) -> Option<Monotonic> {
        Some(self.of(dev).waiting?.0)
    }

    /// For how long a server may complete nothing before it counts as silent. That is at least `usual`.
    pub fn timeout(&self, dev: Dev, usual: Duration) -> Duration {
        usual.max(self.of(dev).timeouts(clock::monotonic())[1])
    }

    /// The same for a disk. It answers no health check that could tell an outage from slowness, so it takes two.
    pub fn timeout_of_disk(&self, dev: Dev, usual: Duration) -> Duration {
        usual.max(self.of(dev).timeouts(clock::monotonic())[0])
    }

    /// The filesystems that are given longer than `usual`, each with its timeout.
    pub fn longer_timeouts(&self, usual: Duration) -> Vec<(Dev, Duration)> {
        let now = clock::monotonic();
        let records = self.records.lock();
        let timeouts = records.iter().map(|(dev, record)| (*dev, record.timeouts(now)[1]));
        timeouts.filter(|(_, timeout)| *timeout > usual).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::{Duration, Monotonic, Record};

    fn at(second: u64) -> Monotonic {
        Monotonic::ZERO + Duration::from_secs(1000 + second)
    }

    /// A record after one thread's requests, which have taken this many seconds each, and the time by then.
    fn after(latencies: &[u64]) -> (Record, u64) {
        let mut record = Record::default();
        let mut second = 0;
        for latency in latencies {
            record.wait(Some(at(second)), at(second + latency));
            second += latency;
            record.complete(at(second));
        }
        record.wait(None, at(second));
        (record, second)
    }

    #[test]
    fn an_answer_to_another_says_nothing_of_a_wait_that_goes_on() {
        let mut record = Record::default();
        record.wait(Some(at(0)), at(5));
        record.complete(at(5));
        record.wait(Some(at(0)), at(6));
        record.wait(None, at(7));
        assert_eq!(record.timeouts(at(7)), [Duration::ZERO; 2]);
    }

    #[test]
    fn a_slow_server_is_given_longer_and_one_that_was_down_is_not() {
        #[rustfmt::skip]
        let cases: &[(&[u64], u64, [u64; 2])] = &[
            (&[0, 0, 0], 0, [0, 0]),
            (&[4], 0, [0, 12]),
            (&[4, 0, 7, 0], 0, [12, 21]),
            (&[4, 7], 60, [0, 0]),
            (&[90], 0, [0, 0]),
        ];
        for (latencies, later, timeouts) in cases {
            let (record, end) = after(latencies);
            assert_eq!(
                record.timeouts(at(end + later)),
                timeouts.map(Duration::from_secs),
                "{latencies:?}"
            );
        }
    }

    #[test]
    fn a_server_counts_as_completing_for_as_long_as_its_timeout() {
        for (latency, later, is_completing) in
            [(0, 1, true), (0, 2, false), (4, 11, true), (4, 13, false)]
        {
            let (record, end) = after(&[latency]);
            assert_eq!(
                record.is_completing(at(end + later)),
                is_completing,
                "{later} s after {latency} s"
            );
        }
    }
}
