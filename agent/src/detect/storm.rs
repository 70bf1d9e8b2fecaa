//! `retry_storm`: the same call keeps failing, at a pace that does not slow down.

use std::{collections::VecDeque, sync::Arc};

use foldhash::HashMap;

use super::{Board, Finding, SECOND, Subject};
use crate::{
    event::{Call, CallError, Facts, Flag, Process, Syscall, Text},
    units,
};

/// The pace is judged over this many failures: five intervals against the five before.
const WINDOW: usize = 11;
const LONGEST_INTERVAL: u64 = 2 * SECOND;
/// A quick handful of tries is a burst. It takes this long, or this many, to be a storm.
const SHORTEST_STORM: u64 = SECOND;
const SURELY_A_STORM: u64 = 50;
const OVER_AFTER: u64 = 5 * SECOND;
const MOST_STREAKS: usize = 4096;

/// Not who tries: each try is often a new `mount` process.
#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub struct Attempted {
    mnt_ns: u32,
    syscall: Syscall,
    /// The target, or for a call that has none, its source or its type.
    what: Option<Text>,
}

struct Streak {
    began: u64,
    count: u64,
    latest: VecDeque<u64>,
}

impl Streak {
    /// The mean interval, if this is a storm.
    fn steady_interval(&self) -> Option<u64> {
        let (first, middle, last) =
            (*self.latest.front()?, *self.latest.get(WINDOW / 2)?, *self.latest.get(WINDOW - 1)?);
        let (earlier, later, interval) = (
            middle.saturating_sub(first),
            last.saturating_sub(middle),
            last.saturating_sub(first) / (WINDOW as u64 - 1),
        );
        let has_lasted =
            last.saturating_sub(self.began) >= SHORTEST_STORM || self.count >= SURELY_A_STORM;
        (has_lasted && later <= earlier * 3 / 2 && interval <= LONGEST_INTERVAL).then_some(interval)
    }
}

#[derive(Default)]
pub struct Storms(HashMap<Attempted, Streak>);

impl Storms {
    pub fn observe(&mut self, call: &Call, process: &Arc<Process>, now: u64, board: &mut Board) {
        if call.error.is_none() && self.0.is_empty() {
            return;
        }
        let what = [&call.target, &call.source, &call.fstype]
            .into_iter()
            .flatten()
            .find(|text| !text.is_empty())
            .cloned();
        let attempted = Attempted { mnt_ns: call.mnt_ns, syscall: call.syscall, what };
        let Some(error) = &call.error else {
            // Each try at a filesystem sets its options anew, and that part succeeds.
            let is_step =
                call.syscall == Syscall::Fsconfig && !call.has_flag(Flag::FSCONFIG_CMD_CREATE);
            if !is_step && self.0.remove(&attempted).is_some() {
                board.clear(&Subject::Retries(attempted), now, "the call has succeeded");
            }
            return;
        };
        if self.0.len() >= MOST_STREAKS && !self.0.contains_key(&attempted) {
            return;
        }
        let time = call.id.started;
        let streak = self.0.entry(attempted.clone()).or_insert_with(|| Streak {
            began: time,
            count: 0,
            latest: VecDeque::new(),
        });
        streak.count += 1;
        streak.latest.push_back(time);
        streak.latest.drain(..streak.latest.len().saturating_sub(WINDOW));
        let subject = Subject::Retries(attempted);
        board.amend(&subject, |facts| facts.count = Some(streak.count));
        if let Some(interval) = streak.steady_interval() {
            board.raise(subject, now, || describe(call, error, process, streak.count, interval));
        }
    }

    pub fn tick(&mut self, now: u64, board: &mut Board) {
        for (attempted, _) in self.0.extract_if(|_, streak| {
            streak.latest.back().is_none_or(|last| now.saturating_sub(*last) >= OVER_AFTER)
        }) {
            board.clear(
                &Subject::Retries(attempted),
                now,
                "the retries have stopped or slowed down",
            );
        }
    }
}

fn describe(
    call: &Call,
    error: &CallError,
    process: &Arc<Process>,
    count: u64,
    interval: u64,
) -> Finding {
    let what = call
        .place()
        .or(call.source.as_ref())
        .or(call.fstype.as_ref())
        .map(|what| format!(" of {what}"))
        .unwrap_or_default();
    let hint = call.hint().map(|hint| format!(" ({hint})")).unwrap_or_default();
    Finding {
        message: format!(
            "{process} retries {}{what} every {} without backing off, and it has failed {count} times with {error}{hint}: fix that cause, or stop the caller",
            call.syscall,
            units::duration(interval)
        ),
        facts: Facts {
            syscall: Some(call.syscall),
            target: call.place().cloned(),
            error: Some(error.clone()),
            count: Some(count),
            interval_ns: Some(interval),
            mnt_ns: Some(call.mnt_ns),
            ..Facts::default()
        },
        process: Some(process.clone()),
    }
}

#[cfg(test)]
mod tests {
    use super::{Arc, Board, SECOND, Storms};
    use crate::testing;

    /// Fails once before each pause, which is in milliseconds.
    fn retry(pauses: impl Iterator<Item = u64>) -> Board {
        let (mut storms, mut board, mut now) = (Storms::default(), Board::default(), 0);
        for pause in pauses {
            storms.observe(
                &testing::call("mount", "/a", Some("ENODEV"), now),
                &Arc::default(),
                now,
                &mut board,
            );
            now += pause * 1_000_000;
            storms.tick(now, &mut board);
        }
        storms.tick(now + 5 * SECOND, &mut board);
        board
    }

    #[test]
    fn a_steady_pace_is_one_alert_and_its_end_has_the_total() {
        let summary = retry(std::iter::repeat_n(100, 500)).take_summary();
        let counts: Vec<_> = summary
            .into_iter()
            .map(|(name, facts)| (name, facts.count, facts.interval_ns))
            .collect();
        assert_eq!(
            counts,
            [
                ("alert", Some(11), Some(SECOND / 10)),
                ("alert.cleared", Some(500), Some(SECOND / 10))
            ]
        );
    }

    #[test]
    fn backing_off_a_burst_and_a_slow_pace_are_no_storms() {
        assert!(retry((0..20).map(|round| 1 << round)).take_events().is_empty());
        assert!(
            retry((0..40).map(|round| (10.0 * 1.2f64.powi(round)) as u64)).take_events().is_empty()
        );
        assert!(retry(std::iter::repeat_n(1, 30)).take_events().is_empty());
        assert!(retry(std::iter::repeat_n(3000, 50)).take_events().is_empty());
    }

    #[test]
    fn a_success_in_between_ends_the_streak() {
        let (mut storms, mut board) = (Storms::default(), Board::default());
        for round in 0..200 {
            let now = round * SECOND / 10;
            storms.observe(
                &testing::call("umount2", "/a", (round % 8 != 0).then_some("EBUSY"), now),
                &Arc::default(),
                now,
                &mut board,
            );
        }
        assert!(board.take_events().is_empty());
    }
}
