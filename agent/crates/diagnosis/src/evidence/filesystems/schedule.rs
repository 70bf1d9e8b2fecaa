//! Decides when the daemon sends one filesystem a health check unasked. No I/O happens here.
//!
//! An idle mount gives no sign of its server's death, so each is asked about once a minute. The number of waiting
//! requests cannot tell a busy server from a hung one, so one that is busy at two looks in a row is asked at once.
//! A server that is seen to complete requests is spared both.

use std::time::Duration;

use tokio::time::Instant;

use crate::diagnosis::SWEEP_PERIOD;

/// How often a filesystem is asked again after it has answered that it is faulty.
const RECHECK_PERIOD: Duration = Duration::from_secs(3);

pub struct Schedule {
    due: Instant,
    asked: Option<Instant>,
    had_requests: bool,
    /// Whether the next check is to tell something that completed requests do not.
    is_needed: bool,
}

/// What one look has found.
#[derive(Clone, Copy, Default)]
pub struct Signs {
    pub has_requests: bool,
    /// Whether its latest answer, or the lack of one, is a fault.
    pub has_answered_badly: bool,
}

impl Schedule {
    /// The first checks of many filesystems are spread over the end of the period.
    pub fn new(now: Instant) -> Self {
        let due = now + SWEEP_PERIOD.mul_f64(0.8 + fastrand::f64() / 5.0);
        Self { due, asked: None, had_requests: false, is_needed: false }
    }

    pub fn follow(&mut self, signs: Signs, stuck_after: Duration, now: Instant) {
        self.is_needed |= signs.has_answered_badly;
        let was_busy = std::mem::replace(&mut self.had_requests, signs.has_requests);
        // A server that is only busy will answer, and is then left alone for a while.
        let if_busy = (was_busy && signs.has_requests).then_some(stuck_after);
        if let Some(pause) =
            if_busy.into_iter().chain(signs.has_answered_badly.then_some(RECHECK_PERIOD)).min()
        {
            self.due = self.due.min(self.asked.map_or(now, |asked| asked + pause));
        }
    }

    pub fn has_requests(&self) -> bool {
        self.had_requests
    }

    pub fn ask_now(&mut self, now: Instant) {
        self.due = now;
        self.is_needed = true;
    }

    /// Has it asked, unless it is spared or has just been.
    pub fn ask_soon(&mut self, now: Instant) {
        self.due = self.due.min(self.asked.map_or(now, |asked| asked + RECHECK_PERIOD));
    }

    pub fn is_due(&self, now: Instant, is_spared: impl FnOnce() -> bool) -> bool {
        self.due <= now && (self.is_needed || !is_spared())
    }

    pub fn note_asked(&mut self, now: Instant) {
        self.asked = Some(now);
        self.is_needed = false;
        self.due = now + SWEEP_PERIOD;
    }
}

#[cfg(test)]
mod tests {
    use super::{Duration, Instant, Schedule, Signs};

    /// The seconds at which a filesystem is asked in 100 s, if it shows the same signs at a look in each second.
    fn asked_at(signs: impl Fn(u64) -> Signs) -> Vec<u64> {
        asked_while(0..0, signs)
    }

    /// The same, if it is seen to complete requests during these seconds.
    fn asked_while(completing: std::ops::Range<u64>, signs: impl Fn(u64) -> Signs) -> Vec<u64> {
        let start = Instant::now();
        let mut schedule = Schedule::new(start);
        let is_asked = |second: &u64| {
            let now = start + Duration::from_secs(*second);
            schedule.follow(signs(*second), Duration::from_secs(30), now);
            let is_due = schedule.is_due(now, || completing.contains(second));
            if is_due {
                schedule.note_asked(now);
            }
            is_due
        };
        (0..100).filter(is_asked).collect()
    }

    #[test]
    fn a_server_that_completes_requests_is_asked_only_about_a_fault() {
        assert_eq!(asked_while(0..80, |_| Signs { has_requests: true, ..Signs::default() }), [80]);
        assert_eq!(
            asked_while(0..100, |second| Signs {
                has_answered_badly: second < 4,
                ..Signs::default()
            }),
            [0, 3]
        );
    }

    #[test]
    fn a_filesystem_is_asked_more_often_only_while_it_is_busy_or_sick() {
        let with_requests = |has_requests| Signs { has_requests, ..Signs::default() };
        assert_eq!(asked_at(|_| with_requests(true)), [1, 31, 61, 91]);
        let idle = asked_at(|second| with_requests(second % 2 == 0));
        assert!((44..=55).contains(&idle[0]) && idle.len() <= 2, "{idle:?}");
        assert_eq!(
            asked_at(|second| Signs { has_answered_badly: second < 5, ..Signs::default() }),
            [0, 3, 6, 61]
        );
    }
}
