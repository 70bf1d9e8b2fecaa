//! Decides whether one filesystem is slow, from the requests that it has completed. No I/O happens here.

use std::{collections::VecDeque, time::Duration};

use mountscope_bpf::kernel::Counts;
use mountscope_sys::clock::Monotonic;

/// Requests are slow if they take over this on average.
const ALWAYS_SLOW: Duration = Duration::from_secs(1);
/// They are also slow if they take over this, and over so many times what is usual.
const MAYBE_SLOW: Duration = Duration::from_millis(100);
const TIMES_USUAL: u32 = 10;
/// The latency is the mean over this long, but at least over so many readings. As many show that it lasts.
const WINDOW: Duration = Duration::from_secs(5);
const MIN_READINGS: usize = 3;
/// What is usual follows about this many readings, which is an hour of use.
const MEMORY: u32 = 3600;
const MIN_IDLE: Duration = Duration::from_secs(10);

/// A time during which the requests have been slow.
pub struct Episode {
    pub since: Monotonic,
    /// When a request was last seen to end.
    pub latest: Monotonic,
    /// Whether it has gone on for `--slow-after`.
    pub has_lasted: bool,
    readings: VecDeque<(Monotonic, Counts)>,
}

impl Episode {
    /// Whether it is beyond doubt, and lacks only the time to become a finding.
    pub fn is_pending(&self) -> bool {
        !self.has_lasted && self.readings.len() >= MIN_READINGS && self.latency() > ALWAYS_SLOW
    }

    pub fn latency(&self) -> Duration {
        self.readings
            .iter()
            .map(|(_, counts)| *counts)
            .sum::<Counts>()
            .latency()
            .unwrap_or_default()
    }
}

#[derive(Default)]
pub struct Slowness {
    /// The mean of the logarithms of the latencies in seconds, which a few slow readings hardly move, and of how many.
    usual: Option<(f64, u32)>,
    pub episode: Option<Episode>,
}

impl Slowness {
    pub fn usual(&self) -> Option<Duration> {
        self.usual.map(|(logarithm, _)| Duration::from_secs_f64(logarithm.exp()))
    }

    fn threshold(&self) -> Duration {
        self.usual()
            .map_or(ALWAYS_SLOW, |usual| (usual * TIMES_USUAL).clamp(MAYBE_SLOW, ALWAYS_SLOW))
    }

    /// A disk counts whole milliseconds, so a fast one can show none.
    pub fn learn(&mut self, latency: Duration) {
        let logarithm = latency.max(Duration::from_micros(10)).as_secs_f64().ln();
        let (mean, count) = self.usual.get_or_insert((logarithm, 0));
        *count = (*count + 1).min(MEMORY);
        // A lasting change becomes the usual in the end, but must not before it has been reported.
        let weight = if self.episode.is_some() { MEMORY } else { *count };
        *mean += (logarithm - *mean) / f64::from(weight);
    }

    /// Takes in the requests that have ended since the previous reading.
    pub fn follow(&mut self, new: Counts, now: Monotonic, slow_after: Duration) {
        let Some(latency) = new.latency() else {
            let is_idle = |episode: &mut Episode| {
                now - episode.latest > slow_after.max(MIN_IDLE).max(episode.latency() * 3)
            };
            self.episode.take_if(is_idle);
            return;
        };
        let threshold = self.threshold();
        if latency > threshold && self.episode.is_none() {
            self.episode = Some(Episode {
                since: now,
                latest: now,
                has_lasted: false,
                readings: VecDeque::new(),
            });
        }
        if let Some(episode) = &mut self.episode {
            episode.latest = now;
            episode.readings.push_back((now, new));
            let is_old = |readings: &VecDeque<(Monotonic, Counts)>| now - readings[0].0 > WINDOW;
            while episode.readings.len() > MIN_READINGS && is_old(&episode.readings) {
                episode.readings.pop_front();
            }
            // One that is near the threshold must not come and go.
            if episode.latency() <= if episode.has_lasted { threshold / 2 } else { threshold } {
                self.episode = None;
            } else {
                episode.has_lasted |=
                    episode.readings.len() >= MIN_READINGS && now - episode.since >= slow_after;
            }
        }
        if self.episode.is_none() || self.usual.is_some() {
            self.learn(latency);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{Counts, Duration, Slowness};
    use crate::fixtures::at;

    /// Whether it is slow after each stretch. A stretch has its seconds, and the milliseconds that the requests of
    /// one thread take meanwhile. With zero there are none.
    fn after(stretches: &[(u32, u64)]) -> Vec<bool> {
        let mut slowness = Slowness::default();
        let mut second = 0;
        let mut run = |(seconds, milliseconds): &(u32, u64)| {
            for index in 1..=u64::from(*seconds) {
                second += 1;
                let done_by = |index: u64| (index * 1000).checked_div(*milliseconds).unwrap_or(0);
                let operations = done_by(index) - done_by(index - 1);
                let time = Duration::from_millis(operations * milliseconds);
                slowness.follow(
                    Counts { operations, time, ..Counts::default() },
                    at(second.into()),
                    Duration::from_secs(60),
                );
            }
            slowness.episode.as_ref().is_some_and(|episode| episode.has_lasted)
        };
        stretches.iter().map(&mut run).collect()
    }

    #[test]
    fn slow_is_over_a_second_or_ten_times_the_usual_and_for_a_minute() {
        type Case = (&'static str, &'static [(u32, u64)], &'static [bool]);
        #[rustfmt::skip]
        let cases: &[Case] = &[
            ("over a second from the start", &[(55, 2000), (15, 2000), (10, 5)], &[false, true, false]),
            ("ten times the usual", &[(5, 1), (65, 350)], &[false, true]),
            ("always like that", &[(300, 350)], &[false]),
            ("less than ten times", &[(60, 50), (120, 350)], &[false, false]),
            ("ten times, and still quick", &[(60, 1), (120, 60)], &[false, false]),
            ("two bursts", &[(5, 1), (50, 2000), (10, 1), (50, 2000)], &[false; 4]),
            ("near the threshold", &[(70, 1100), (60, 900)], &[true, true]),
            ("very slow", &[(80, 7000)], &[true]),
            ("one outage", &[(5, 1), (100, 100_000), (30, 0)], &[false; 3]),
            ("unused since", &[(70, 2000), (30, 0), (40, 0)], &[true, true, false]),
        ];
        for (name, stretches, expected) in cases {
            assert_eq!(after(stretches), *expected, "{name}");
        }
    }
}
