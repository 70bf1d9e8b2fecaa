//! `retry_storm`: the same call keeps failing, at a pace that does not slow down.
//!
//! Each such call has an alert of its own, unless its caller is failing in many places at once. That
//! caller then gets one alert for all of them, so that it cannot crowd out other alerts.

mod describe;
mod offender;
mod streak;
#[cfg(test)]
mod tests;

use std::{sync::Arc, time::Duration};

use foldhash::HashMap;
use mountscope_bpf::probes::calls::{DroppedCalls, TracedCall};
use mountscope_model::event::{CallError, Caller, Flag, Monotonic, Process, Syscall};
use mountscope_sys::clock::Now;

use self::{
    offender::Offender,
    streak::{Attempted, Streak},
};
use super::{
    detector::{Context, Detector, Observation},
    opened::Opened,
};
use crate::findings::Findings;

/// A storm is over when its call has not failed for this long.
const OVER_AFTER: Duration = Duration::from_secs(5);
const MAX_STREAKS: usize = 4096;
/// A caller that fails in more places than this gets one alert for all of them.
const MAX_PLACES: usize = 16;
/// No more places than this are followed for one caller, so that room is left for others.
const MAX_STREAKS_OF_CALLER: usize = 128;
/// No more alerts than this are open for storms at once.
const MAX_ALERTS: usize = 256;

#[derive(Clone, Eq, Hash, PartialEq)]
enum Subject {
    Call(Attempted),
    Caller(Caller),
}

#[derive(Default)]
pub struct Storms {
    streaks: HashMap<Attempted, Streak>,
    offenders: HashMap<Caller, Offender>,
    opened: Opened<Subject>,
    /// When the offenders' successes last lost weight.
    faded: Monotonic,
}

impl Detector for Storms {
    fn observe(&mut self, seen: &Observation<'_>, context: &Context<'_>, findings: &mut Findings) {
        let now = context.now;
        match seen {
            Observation::Call(traced) => self.count(traced, context, findings),
            Observation::Flood(dropped) => self.count_flood(dropped, now, findings),
            Observation::Check(_) => {
                self.fade_successes(now.monotonic);
                self.clear_ended(now, findings);
            }
            _ => {}
        }
    }
}

impl Storms {
    fn count(&mut self, traced: &TracedCall, context: &Context<'_>, findings: &mut Findings) {
        let now = context.now;
        let TracedCall { call, process, .. } = traced;
        // Making sure of an unmount is routine, but doing so over and over is not.
        let is_harmless = traced.is_routine && call.syscall != Syscall::Umount2;
        if is_harmless || call.error.is_none() && self.offenders.is_empty() {
            return;
        }
        let attempted = Attempted::by(call);
        let Some(error) = &call.error else {
            // With the new mount API, each try sets the options again before it fails to create the
            // filesystem. Those steps succeed, and must not end the streak.
            let is_step =
                call.syscall == Syscall::Fsconfig && !call.has_flag(Flag::FSCONFIG_CMD_CREATE);
            if is_step {
                return;
            }
            if let Some(offender) = self.offenders.get_mut(&process.caller()) {
                offender.add_success(call.syscall);
            }
            if let Some(streak) = self.streaks.remove(&attempted) {
                self.end(attempted, &streak, now, findings, "the call has succeeded");
            }
            return;
        };
        let caller = process.caller();
        let time = call.id.started;
        let has_room = self.streaks.len() < MAX_STREAKS;
        let Some(places) = self.offend(&caller, 1, now, findings) else { return };
        if !self.streaks.contains_key(&attempted) {
            if !has_room || places >= MAX_STREAKS_OF_CALLER {
                return;
            }
            self.offenders.entry(caller.clone()).or_default().places += 1;
        }
        let streak = self
            .streaks
            .entry(attempted.clone())
            .or_insert_with(|| Streak::new(caller.clone(), time));
        streak.add_failure(time);
        let own = Subject::Call(attempted);
        let count = streak.count;
        self.opened.amend(&own, findings, |draft| draft.facts.count = Some(count));
        let Some(interval) = streak.steady_interval().filter(|_| !self.opened.is_open(&own)) else {
            return;
        };
        if places > MAX_PLACES || self.opened.is_open(&Subject::Caller(caller)) {
            self.raise_for_caller(process, call.syscall, error, now, findings);
        } else if self.opened.count() < MAX_ALERTS {
            self.opened.open(own, now, findings, || {
                describe::of_call(call, error, process, count, interval, context.settings.home_ns)
            });
        }
    }

    /// Counts failures against a caller, and gives the number of its streaks.
    fn offend(
        &mut self,
        caller: &Caller,
        count: u64,
        now: Now,
        findings: &mut Findings,
    ) -> Option<usize> {
        if self.offenders.len() >= MAX_STREAKS && !self.offenders.contains_key(caller) {
            return None;
        }
        let offender = self.offenders.entry(caller.clone()).or_default();
        offender.count += count;
        offender.latest = now.monotonic;
        let subject = Subject::Caller(caller.clone());
        self.opened.amend(&subject, findings, |draft| draft.facts.count = Some(offender.count));
        Some(offender.places)
    }

    /// Counts failures whose places are not known. They get no second alert if the caller has one.
    fn count_flood(&mut self, dropped: &DroppedCalls, now: Now, findings: &mut Findings) {
        let Some(error) = &dropped.error else { return };
        let caller = dropped.process.caller();
        let Some(places) = self.offend(&caller, dropped.count, now, findings) else { return };
        let is_explained =
            self.offenders.get_mut(&caller).is_some_and(|offender| offender.explain(dropped));
        let alerted = self.streaks.iter_mut().filter(|(attempted, streak)| {
            streak.caller == caller
                && attempted.syscall == dropped.syscall
                && self.opened.is_open(&Subject::Call((*attempted).clone()))
        });
        match alerted.max_by_key(|(_, streak)| streak.count).filter(|_| places <= MAX_PLACES) {
            Some((attempted, streak)) if places == 1 => {
                streak.count += dropped.count;
                let subject = Subject::Call(attempted.clone());
                self.opened
                    .amend(&subject, findings, |draft| draft.facts.count = Some(streak.count));
            }
            Some(_) => {}
            None if is_explained => {}
            None => self.raise_for_caller(&dropped.process, dropped.syscall, error, now, findings),
        }
    }

    /// Halves the weight of successes every second, so that past work cannot hide a new storm.
    fn fade_successes(&mut self, now: Monotonic) {
        if now - self.faded >= Duration::from_secs(1) {
            self.faded = now;
            self.offenders.values_mut().for_each(Offender::halve_successes);
        }
    }

    fn raise_for_caller(
        &mut self,
        process: &Arc<Process>,
        syscall: Syscall,
        error: &CallError,
        now: Now,
        findings: &mut Findings,
    ) {
        let Some(offender) = self.offenders.get_mut(&process.caller()) else { return };
        offender.latest_storm = now.monotonic;
        if self.opened.count() >= MAX_ALERTS {
            return;
        }
        let count = offender.count;
        self.opened.open(Subject::Caller(process.caller()), now, findings, || {
            describe::of_caller(process, syscall, error, count)
        });
    }

    fn end(
        &mut self,
        attempted: Attempted,
        streak: &Streak,
        now: Now,
        findings: &mut Findings,
        why: &'static str,
    ) {
        self.opened.end(&Subject::Call(attempted), now, findings, why);
        if let Some(offender) = self.offenders.get_mut(&streak.caller) {
            offender.places -= 1;
        }
    }

    fn clear_ended(&mut self, now: Now, findings: &mut Findings) {
        let why = "the retries have stopped or slowed down";
        let is_over = |latest: Monotonic| now.monotonic - latest >= OVER_AFTER;
        let ended = self.streaks.extract_if(|_, streak| streak.last_failure().is_none_or(is_over));
        for (attempted, streak) in Vec::from_iter(ended) {
            self.end(attempted, &streak, now, findings, why);
        }
        self.offenders.retain(|caller, offender| {
            if is_over(offender.latest_storm) {
                self.opened.end(&Subject::Caller(caller.clone()), now, findings, why);
            }
            offender.places > 0 || !is_over(offender.latest)
        });
    }
}
