//! `retry_storm`: the same call keeps failing, at a pace that does not slow down.
//!
//! Each such call has an alert of its own, unless its caller is failing in many places at once. That
//! caller then gets one alert for all of them, so that it cannot fill the board.

use std::{collections::VecDeque, sync::Arc};

use foldhash::HashMap;

use super::{
    board::{Alerts, Board, Finding},
    detector::{Context, Detector, Observation, SECOND},
};
use crate::{
    event::{AlertKind, Call, CallError, Caller, Facts, Flag, Level, Process, Syscall, Text},
    probes::{ShedCalls, TracedCall},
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
/// A caller that fails in more places than this gets one alert for all of them.
const MOST_PLACES: usize = 16;
/// No more places than this are followed for one caller, so that room is left for others.
const MOST_FOLLOWED: usize = 128;
/// Storms may take only this much of the board.
const MOST_ALERTS: usize = 256;

/// What is being retried. The caller is no part of it, because each try is often a new `mount` process.
#[derive(Clone, Debug, Eq, Hash, PartialEq)]
struct Attempted {
    /// The namespace's number, and the time of its creation.
    namespace: (u32, Option<u64>),
    syscall: Syscall,
    /// The call's target. A call that has none is known by its source or its filesystem type.
    what: Option<Text>,
}

/// The failures of one call, with no success between them.
struct Streak {
    /// Who made the first of them.
    caller: Caller,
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

/// What is known of a caller that has been failing.
#[derive(Default)]
struct Offender {
    /// How many streaks it has, and how often it has failed in all.
    places: usize,
    count: u64,
    /// When it last failed, and when it was last seen in a storm.
    latest: u64,
    latest_storm: u64,
    /// For each syscall, how many failures its recent successes still explain. The order of the calls
    /// in a flood is not known, so only this tells busy work from retries that get nowhere.
    explained: HashMap<Syscall, u64>,
}

#[derive(Clone, Eq, Hash, PartialEq)]
enum Subject {
    Call(Attempted),
    Caller(Caller),
}

pub struct Storms {
    streaks: HashMap<Attempted, Streak>,
    offenders: HashMap<Caller, Offender>,
    alerts: Alerts<Subject>,
    /// When the offenders' successes last lost weight.
    faded: u64,
}

impl Detector for Storms {
    fn observe(&mut self, seen: &Observation<'_>, context: &Context<'_>, board: &mut Board) {
        let now = context.now.monotonic;
        match seen {
            Observation::Call(traced) => self.count(traced, now, board),
            Observation::Flood(shed) => self.count_flood(shed, now, board),
            Observation::Check(_) => {
                self.fade_successes(now);
                self.clear_ended(now, board);
            }
            _ => {}
        }
    }
}

impl Storms {
    pub fn new() -> Self {
        let alerts = Alerts::new(AlertKind::RetryStorm, Level::Warn);
        Self { streaks: HashMap::default(), offenders: HashMap::default(), alerts, faded: 0 }
    }

    fn count(&mut self, traced: &TracedCall, now: u64, board: &mut Board) {
        let TracedCall { call, process, .. } = traced;
        // Making sure of an unmount is routine, but doing so over and over is not.
        let is_harmless = traced.is_routine && call.syscall != Syscall::Umount2;
        if is_harmless || call.error.is_none() && self.offenders.is_empty() {
            return;
        }
        let mut given = [&call.target, &call.source, &call.fstype].into_iter().flatten();
        let what = given.find(|text| !text.is_empty());
        // A descriptor's number says nothing, so its path is used. An absolute path is taken as written,
        // since it is resolved only when the call succeeds.
        let is_indirect = what.is_some_and(|it| !it.starts_with(b"/") || it.starts_with(b"/proc/"));
        let what = call.resolved_target.as_ref().filter(|_| is_indirect).or(what).cloned();
        let attempted =
            Attempted { namespace: (call.mnt_ns, call.ns_born), syscall: call.syscall, what };
        let Some(error) = &call.error else {
            // With the new mount API, each try sets the options again before it fails to create the
            // filesystem. Those steps succeed, and must not end the streak.
            let is_step =
                call.syscall == Syscall::Fsconfig && !call.has_flag(Flag::FSCONFIG_CMD_CREATE);
            if is_step {
                return;
            }
            if let Some(offender) = self.offenders.get_mut(&process.caller()) {
                // This many failures between two successes are one too few for a storm.
                *offender.explained.entry(call.syscall).or_default() += WINDOW as u64 - 1;
            }
            if let Some(streak) = self.streaks.remove(&attempted) {
                self.end(attempted, &streak, now, board, "the call has succeeded");
            }
            return;
        };
        let (caller, time) = (process.caller(), call.id.started);
        let has_room = self.streaks.len() < MOST_STREAKS;
        let Some(places) = self.offend(&caller, 1, now, board) else { return };
        if !self.streaks.contains_key(&attempted) {
            if !has_room || places >= MOST_FOLLOWED {
                return;
            }
            self.offenders.entry(caller.clone()).or_default().places += 1;
        }
        let streak = self.streaks.entry(attempted.clone()).or_insert_with(|| Streak {
            caller: caller.clone(),
            began: time,
            count: 0,
            latest: VecDeque::new(),
        });
        streak.count += 1;
        streak.latest.push_back(time);
        streak.latest.drain(..streak.latest.len().saturating_sub(WINDOW));
        let (own, count) = (Subject::Call(attempted), streak.count);
        self.alerts.amend(&own, board, |facts| facts.count = Some(count));
        let Some(interval) = streak.steady_interval().filter(|_| !self.alerts.is_open(&own)) else {
            return;
        };
        if places > MOST_PLACES || self.alerts.is_open(&Subject::Caller(caller)) {
            self.raise_for_caller(process, call.syscall, error, now, board);
        } else if self.alerts.subjects().count() < MOST_ALERTS {
            self.alerts.raise(own, now, board, || describe(call, error, process, count, interval));
        }
    }

    /// Counts failures against a caller, and gives the number of its streaks.
    fn offend(
        &mut self,
        caller: &Caller,
        count: u64,
        now: u64,
        board: &mut Board,
    ) -> Option<usize> {
        if self.offenders.len() >= MOST_STREAKS && !self.offenders.contains_key(caller) {
            return None;
        }
        let offender = self.offenders.entry(caller.clone()).or_default();
        (offender.count, offender.latest) = (offender.count + count, now);
        let subject = Subject::Caller(caller.clone());
        self.alerts.amend(&subject, board, |facts| facts.count = Some(offender.count));
        Some(offender.places)
    }

    /// Counts failures whose places are not known. They get no second alert if the caller has one.
    fn count_flood(&mut self, shed: &ShedCalls, now: u64, board: &mut Board) {
        let (Some(error), caller) = (&shed.error, shed.process.caller()) else { return };
        let Some(places) = self.offend(&caller, shed.count, now, board) else { return };
        let is_explained = self.is_explained(&caller, shed);
        let alerted = self.streaks.iter_mut().filter(|(attempted, streak)| {
            streak.caller == caller
                && attempted.syscall == shed.syscall
                && self.alerts.is_open(&Subject::Call((*attempted).clone()))
        });
        match alerted.max_by_key(|(_, streak)| streak.count).filter(|_| places <= MOST_PLACES) {
            Some((attempted, streak)) if places == 1 => {
                streak.count += shed.count;
                let subject = Subject::Call(attempted.clone());
                self.alerts.amend(&subject, board, |facts| facts.count = Some(streak.count));
            }
            Some(_) => {}
            None if is_explained => {}
            None => self.raise_for_caller(&shed.process, shed.syscall, error, now, board),
        }
    }

    /// Sets the failures off against the caller's recent successes, and says whether those sufficed.
    fn is_explained(&mut self, caller: &Caller, shed: &ShedCalls) -> bool {
        let offender = self.offenders.get_mut(caller);
        let Some(explained) = offender.and_then(|it| it.explained.get_mut(&shed.syscall)) else {
            return false;
        };
        let suffices = *explained >= shed.count;
        *explained = explained.saturating_sub(shed.count);
        suffices
    }

    /// Halves the weight of successes every second, so that past work cannot hide a new storm.
    fn fade_successes(&mut self, now: u64) {
        if now.saturating_sub(self.faded) >= SECOND {
            self.faded = now;
            let all = self.offenders.values_mut().flat_map(|it| it.explained.values_mut());
            all.for_each(|explained| *explained /= 2);
        }
    }

    fn raise_for_caller(
        &mut self,
        process: &Arc<Process>,
        syscall: Syscall,
        error: &CallError,
        now: u64,
        board: &mut Board,
    ) {
        let Some(offender) = self.offenders.get_mut(&process.caller()) else { return };
        offender.latest_storm = now;
        if self.alerts.subjects().count() >= MOST_ALERTS {
            return;
        }
        let (count, user) = (offender.count, process.uid.map(|uid| format!(" of uid {uid}")));
        self.alerts.raise(Subject::Caller(process.caller()), now, board, || Finding {
            message: format!(
                "{process}{} has made {} mount calls that failed, in many places and without backing \
                 off, such as {syscall} with {error}: fix that cause, or stop the caller",
                user.unwrap_or_default(),
                units::count(count)
            ),
            facts: Facts {
                syscall: Some(syscall),
                error: Some(error.clone()),
                count: Some(count),
                ..Facts::default()
            },
            process: Some(process.clone()),
        });
    }

    fn end(
        &mut self,
        attempted: Attempted,
        streak: &Streak,
        now: u64,
        board: &mut Board,
        why: &str,
    ) {
        self.alerts.clear(&Subject::Call(attempted), now, board, why);
        if let Some(offender) = self.offenders.get_mut(&streak.caller) {
            offender.places -= 1;
        }
    }

    fn clear_ended(&mut self, now: u64, board: &mut Board) {
        let why = "the retries have stopped or slowed down";
        let is_over = |latest: u64| now.saturating_sub(latest) >= OVER_AFTER;
        let ended = self.streaks.extract_if(|_, it| it.latest.back().is_none_or(|it| is_over(*it)));
        for (attempted, streak) in Vec::from_iter(ended) {
            self.end(attempted, &streak, now, board, why);
        }
        self.offenders.retain(|caller, offender| {
            if is_over(offender.latest_storm) {
                self.alerts.clear(&Subject::Caller(caller.clone()), now, board, why);
            }
            offender.places > 0 || !is_over(offender.latest)
        });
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
    use super::{Arc, Call, Observation, SECOND, ShedCalls, Storms, TracedCall};
    use crate::{
        detect::{Settings, trial::Trial},
        testing,
    };

    fn call(trial: &mut Trial<Storms>, syscall: &str, error: Option<&str>, now: u64) {
        show(trial, testing::call(syscall, "/a", error, now));
    }

    fn show(trial: &mut Trial<Storms>, call: Call) {
        let now = call.id.started;
        let traced = TracedCall {
            call,
            process: Arc::default(),
            deferred: false,
            anchor: None,
            reconfigured: None,
            mounts: 1,
            is_routine: false,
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
    fn a_new_namespace_with_an_old_number_begins_afresh() {
        let mut trial = Trial::new(Storms::new(), Settings::default());
        for now in (0..100).map(|round| round * SECOND / 3) {
            let call = testing::call("mount", "/a", Some("ENOENT"), now);
            show(&mut trial, Call { ns_born: Some(now), ..call });
        }
        assert!(trial.take_types().is_empty());
    }

    #[test]
    fn retries_in_many_places_are_one_alert() {
        let mut trial = Trial::new(Storms::new(), Settings::default());
        for round in 0..6000 {
            let (target, now) = (format!("/{}", round % 300), round * SECOND / 1000);
            show(&mut trial, testing::call("mount", &target, Some("EPERM"), now));
            trial.check(now);
        }
        trial.check(20 * SECOND);
        assert_eq!(trial.take_types(), ["alert", "alert.cleared"]);
    }

    #[test]
    fn a_success_in_between_ends_the_streak() {
        let mut trial = Trial::new(Storms::new(), Settings::default());
        for round in 0..200 {
            call(&mut trial, "umount2", (round % 8 != 0).then_some("EBUSY"), round * SECOND / 10);
        }
        assert!(trial.take_types().is_empty());
    }

    #[test]
    fn a_flood_is_a_storm_unless_recent_successes_of_its_syscall_explain_it() {
        let is_storm = |succeeding: &str, seconds_later: u64, count: u64| {
            let mut trial = Trial::new(Storms::new(), Settings::default());
            call(&mut trial, "umount2", Some("EINVAL"), 0);
            (0..100).for_each(|_| call(&mut trial, succeeding, None, 0));
            for now in (1..=seconds_later).map(|seconds| seconds * SECOND) {
                call(&mut trial, "umount2", Some("EINVAL"), now);
                trial.check(now);
            }
            let Call { syscall, error, .. } = testing::call("umount2", "/a", Some("EINVAL"), 0);
            let shed = ShedCalls { process: Arc::default(), syscall, error, count, total_ns: 0 };
            trial.show(seconds_later * SECOND, Observation::Flood(&shed));
            !trial.take_types().is_empty()
        };
        assert!(!is_storm("umount2", 0, 1000));
        assert!(is_storm("umount2", 0, 1001));
        assert!(is_storm("mount", 0, 100));
        assert!(is_storm("umount2", 8, 100));
    }
}
