//! `retry_storm`: the same call keeps failing, at a pace that does not slow down.

use std::{collections::VecDeque, sync::Arc};

use foldhash::HashMap;

use super::{
    board::{Alerts, Board, Finding},
    detector::{Context, Detector, Observation, SECOND},
};
use crate::{
    event::{AlertKind, Call, CallError, Facts, Flag, Level, Process, Syscall, Text},
    probes::TracedCall,
    units,
};

/// The pace is judged over this many failures. The last five intervals between them are compared with
/// the five before.
const WINDOW: usize = 11;
/// Retries that are further apart than this on average are no storm.
const LONGEST_INTERVAL: u64 = 2 * SECOND;
/// A quick handful of tries is harmless. To be a storm, the failures must last this long.
const SHORTEST_STORM: u64 = SECOND;
/// This many failures are enough for a storm, however quickly they came.
const SURELY_A_STORM: u64 = 50;
/// A storm is over when its call has not failed for this long.
const OVER_AFTER: u64 = 5 * SECOND;
const MOST_STREAKS: usize = 4096;

/// What is being retried. The caller is no part of it, because each try is often a new `mount` process.
#[derive(Clone, Debug, Eq, Hash, PartialEq)]
struct Attempted {
    mnt_ns: u32,
    syscall: Syscall,
    /// The call's target. A call that has none is known by its source or its filesystem type.
    what: Option<Text>,
}

/// The failures of one call, with no success between them.
struct Streak {
    began: u64,
    count: u64,
    /// The times of the latest failures.
    latest: VecDeque<u64>,
}

impl Streak {
    /// The mean interval between the latest failures, if they amount to a storm.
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

pub struct Storms {
    streaks: HashMap<Attempted, Streak>,
    alerts: Alerts<Attempted>,
}

impl Detector for Storms {
    fn observe(&mut self, seen: &Observation<'_>, context: &Context<'_>, board: &mut Board) {
        match seen {
            Observation::Call(traced) => self.count(traced, context.now.monotonic, board),
            Observation::Check(_) => self.clear_ended(context.now.monotonic, board),
            _ => {}
        }
    }
}

impl Storms {
    pub fn new() -> Self {
        let alerts = Alerts::new(AlertKind::RetryStorm, Level::Warn);
        Self { streaks: HashMap::default(), alerts }
    }

    fn count(
        &mut self,
        TracedCall { call, process, .. }: &TracedCall,
        now: u64,
        board: &mut Board,
    ) {
        if call.error.is_none() && self.streaks.is_empty() {
            return;
        }
        let what = [&call.target, &call.source, &call.fstype]
            .into_iter()
            .flatten()
            .find(|text| !text.is_empty())
            .cloned();
        let attempted = Attempted { mnt_ns: call.mnt_ns, syscall: call.syscall, what };
        let Some(error) = &call.error else {
            // With the new mount API, each try sets the options again before it fails to create the
            // filesystem. Those steps succeed, and must not end the streak.
            let is_step =
                call.syscall == Syscall::Fsconfig && !call.has_flag(Flag::FSCONFIG_CMD_CREATE);
            if !is_step && self.streaks.remove(&attempted).is_some() {
                self.alerts.clear(&attempted, now, board, "the call has succeeded");
            }
            return;
        };
        if self.streaks.len() >= MOST_STREAKS && !self.streaks.contains_key(&attempted) {
            return;
        }
        let time = call.id.started;
        let streak = self.streaks.entry(attempted.clone()).or_insert_with(|| Streak {
            began: time,
            count: 0,
            latest: VecDeque::new(),
        });
        streak.count += 1;
        streak.latest.push_back(time);
        streak.latest.drain(..streak.latest.len().saturating_sub(WINDOW));
        self.alerts.amend(&attempted, board, |facts| facts.count = Some(streak.count));
        if let Some(interval) = streak.steady_interval() {
            let describe = || describe(call, error, process, streak.count, interval);
            self.alerts.raise(attempted, now, board, describe);
        }
    }

    fn clear_ended(&mut self, now: u64, board: &mut Board) {
        for (attempted, _) in self.streaks.extract_if(|_, streak| {
            streak.latest.back().is_none_or(|last| now.saturating_sub(*last) >= OVER_AFTER)
        }) {
            self.alerts.clear(&attempted, now, board, "the retries have stopped or slowed down");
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
            "{process} retries {}{what} every {} without backing off, and it has failed {count} \
             times with {error}{hint}: fix that cause, or stop the caller",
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
    use super::{Arc, Observation, SECOND, Storms, TracedCall};
    use crate::{
        detect::{Settings, trial::Trial},
        testing,
    };

    fn call(trial: &mut Trial<Storms>, syscall: &str, error: Option<&str>, now: u64) {
        let traced = TracedCall {
            call: testing::call(syscall, "/a", error, now),
            process: Arc::default(),
            deferred: false,
            anchor: None,
            reconfigured: None,
            mounts: 1,
        };
        trial.show(now, Observation::Call(&traced));
    }

    /// Has a mount fail once before each pause. The pauses are in milliseconds.
    fn retry(pauses: impl Iterator<Item = u64>) -> Trial<Storms> {
        let (mut trial, mut now) = (Trial::new(Storms::new(), Settings::default()), 0);
        for pause in pauses {
            call(&mut trial, "mount", Some("ENODEV"), now);
            now += pause * 1_000_000;
            trial.check(now);
        }
        trial.check(now + 5 * SECOND);
        trial
    }

    #[test]
    fn a_steady_pace_is_one_alert_and_its_end_has_the_total() {
        let summary = retry(std::iter::repeat_n(100, 500)).take_alerts();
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
        assert!(retry((0..20).map(|round| 1 << round)).take_types().is_empty());
        assert!(
            retry((0..40).map(|round| (10.0 * 1.2f64.powi(round)) as u64)).take_types().is_empty()
        );
        assert!(retry(std::iter::repeat_n(1, 30)).take_types().is_empty());
        assert!(retry(std::iter::repeat_n(3000, 50)).take_types().is_empty());
    }

    #[test]
    fn a_success_in_between_ends_the_streak() {
        let mut trial = Trial::new(Storms::new(), Settings::default());
        for round in 0..200 {
            call(&mut trial, "umount2", (round % 8 != 0).then_some("EBUSY"), round * SECOND / 10);
        }
        assert!(trial.take_types().is_empty());
    }
}
