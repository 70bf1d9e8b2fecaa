//! Writes a `helper` event for each mount helper that ends, and raises `child_stolen`.
//!
//! A child's exit status can be taken only once. If one part of a program takes it, or the kernel
//! discards it, the part that started the child gets "no child processes" when it waits. We call the
//! wait that took the status the reaper, and the wait that failed the victim.

use std::{mem, time::Duration};

use foldhash::HashMap;
use mountscope_bpf::probes::{
    Report,
    calls::TracedCall,
    helpers::{HelperExit, HelperReport, Wait},
};
use mountscope_model::event::{
    AlertCause, Event, Facts, FindingKind, Helper, Payload, Process, Syscall, TheftCause,
};
use mountscope_model::remedy::Remedy;
use mountscope_sys::clock::{Monotonic, Now};

use super::{
    detector::{BRIEF_FINDING_LASTS, Context, Detector, Observation},
    opened::Opened,
};
use crate::findings::{Draft, Findings};

/// A helper's event waits this long for the name of its reaper, and is then written without one.
const REAP_TIMEOUT: Duration = Duration::from_secs(5);
/// A helper is forgotten this long after its exit, since another process may have its pid by then.
const REMEMBERED_FOR: Duration = Duration::from_secs(300);
const MAX_REMEMBERED: usize = 8192;

/// A helper that has exited.
struct Child {
    exit: HelperExit,
    reaper: Option<Wait>,
    /// The record of the victim can arrive before that of the reaper.
    victim: Option<Wait>,
    is_reported: bool,
}

impl Child {
    fn helper(&self) -> Helper {
        Helper {
            reaped_by: self.reaper.as_ref().map(|reaper| Process::clone(&reaper.waiter)),
            ..self.exit.helper.clone()
        }
    }

    /// Writes the helper's event, unless that has been done.
    fn report(&mut self, now: Now, findings: &mut Findings) {
        if !mem::replace(&mut self.is_reported, true) {
            let time = now.wall_time_of(self.exit.exited).into();
            let helper = self.helper();
            let parent = self.exit.parent.clone();
            findings.report(Event::new(time, Payload::Helper { helper }).by(Some(parent)));
        }
    }

    fn theft(&self) -> Option<Draft> {
        let victim = self.victim.as_ref()?;
        let helper = self.helper();
        let (cause, explanation, advice) = match &self.reaper {
            // A thread that asked for this very child and got its status loses nothing by asking again.
            Some(reaper) if reaper.by_name && reaper.thread == victim.thread => return None,
            Some(reaper) => {
                let thread = reaper.waiter.tid.map(|tid| format!("thread {tid}"));
                let explanation = format!(
                    "{} of the same process took the status first",
                    thread.as_deref().unwrap_or("another thread")
                );
                (
                    TheftCause::CompetingWait,
                    explanation,
                    "make that program's reaper leave other code's children alone",
                )
            }
            None if self.exit.auto_reaped => {
                let explanation = "the kernel discarded the status because SIGCHLD is ignored or has \
                                   SA_NOCLDWAIT";
                (
                    TheftCause::SigchldIgnored,
                    explanation.to_owned(),
                    "have that program reset SIGCHLD when it starts",
                )
            }
            None => return None,
        };
        let problem = format!(
            "{} {}, but {} got \"no child processes\" when it waited: {explanation}",
            helper.name,
            helper.outcome(),
            victim.waiter
        );
        Some(Draft {
            remedies: vec![Remedy::advice(advice)],
            facts: Facts {
                helper: Some(helper),
                cause: Some(AlertCause::Theft(cause)),
                ..Facts::default()
            },
            process: Some(victim.waiter.clone()),
            ..Draft::new(FindingKind::ChildStolen, (self.exit.child, self.exit.exited), problem)
        })
    }
}

#[derive(Default)]
pub struct Helpers {
    /// The helpers that have exited lately, by the key that the probes give each child.
    children: HashMap<u64, Child>,
    /// By the pid of each `umount` that has had a failed call: when that was, and whether all of those were routine.
    failed_unmounts: HashMap<u32, (Monotonic, bool)>,
    /// The subject of a finding is a child's key and the time of its exit.
    opened: Opened<(u64, Monotonic)>,
}

impl Detector for Helpers {
    fn observe(&mut self, seen: &Observation<'_>, context: &Context<'_>, findings: &mut Findings) {
        let now = context.now;
        match *seen {
            Observation::Reported(Report::Helper(report)) => match report {
                HelperReport::Exited(exit) => self.exited(exit, now, findings),
                HelperReport::Reaped(wait) => self.reaped(wait, now, findings),
                HelperReport::Missed(wait) => self.missed(wait, now, findings),
            },
            Observation::Call(traced) if traced.call.error.is_some() => self.call_failed(traced),
            Observation::Check(_) => {
                self.failed_unmounts.retain(|_, (time, _)| now.monotonic - *time < REMEMBERED_FOR);
                self.report_until(now.monotonic - REAP_TIMEOUT, now, findings);
                self.forget_until(now.monotonic - REMEMBERED_FOR, now, findings);
                let why = "it happened once, ten seconds ago";
                self.opened.end_if(now, findings, why, |_, age| age >= BRIEF_FINDING_LASTS);
            }
            Observation::End => self.report_until(Monotonic::MAX, now, findings),
            _ => {}
        }
    }
}

impl Helpers {
    fn call_failed(&mut self, TracedCall { call, process, is_routine, .. }: &TracedCall) {
        let is_of_umount =
            call.syscall == Syscall::Umount2 && process.comm.as_deref() == Some(b"umount");
        let Some(pid) = process.pid.filter(|_| is_of_umount) else { return };
        if self.failed_unmounts.len() >= MAX_REMEMBERED {
            self.failed_unmounts.clear();
        }
        self.failed_unmounts.entry(pid).or_insert((call.id.started, true)).1 &= is_routine;
    }

    fn exited(&mut self, exit: &HelperExit, now: Now, findings: &mut Findings) {
        if self.children.len() >= MAX_REMEMBERED {
            let mut times: Vec<Monotonic> =
                self.children.values().map(|child| child.exit.exited).collect();
            let median = *times.select_nth_unstable(MAX_REMEMBERED / 2).1;
            self.forget_until(median, now, findings);
        }
        // When several threads of a helper exit together, each of them reports the exit.
        let started = exit.exited - Duration::from_nanos(exit.helper.duration_ns);
        if self.children.get(&exit.child).is_some_and(|known| known.exit.exited > started) {
            return;
        }
        let mut child =
            Child { exit: exit.clone(), reaper: None, victim: None, is_reported: false };
        let failures = exit.helper.pid.and_then(|pid| self.failed_unmounts.remove(&pid));
        child.exit.helper.expected_failure = exit.helper.exit_code.is_some_and(|code| code != 0)
            && failures.is_some_and(|(time, are_routine)| are_routine && time >= started);
        if exit.auto_reaped {
            child.report(now, findings);
        }
        if let Some(mut earlier) = self.children.insert(exit.child, child) {
            earlier.report(now, findings);
        }
    }

    fn reaped(&mut self, wait: &Wait, now: Now, findings: &mut Findings) {
        let Some(child) = self.children.get_mut(&wait.child) else { return };
        if child.reaper.is_some() {
            // The helper was reaped before, so this wait was for a later process with the same pid.
            self.children.remove(&wait.child);
            return;
        }
        child.reaper = Some(wait.clone());
        child.report(now, findings);
        self.judge(wait.child, now, findings);
    }

    fn missed(&mut self, wait: &Wait, now: Now, findings: &mut Findings) {
        self.children.entry(wait.child).and_modify(|child| child.victim = Some(wait.clone()));
        self.judge(wait.child, now, findings);
    }

    /// Opens the finding if this child's status is now known to have been stolen.
    fn judge(&mut self, key: u64, now: Now, findings: &mut Findings) {
        if let Some((exited, finding)) =
            self.children.get(&key).and_then(|child| Some((child.exit.exited, child.theft()?)))
        {
            self.children.remove(&key);
            self.opened.open((key, exited), now, findings, || finding);
        }
    }

    /// Writes the events of the helpers that had exited by `time`, without waiting for their reapers.
    fn report_until(&mut self, time: Monotonic, now: Now, findings: &mut Findings) {
        for child in self.children.values_mut().filter(|child| child.exit.exited <= time) {
            child.report(now, findings);
        }
    }

    fn forget_until(&mut self, time: Monotonic, now: Now, findings: &mut Findings) {
        for (_, mut child) in self.children.extract_if(|_, child| child.exit.exited <= time) {
            child.report(now, findings);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::{
        AlertCause, Helper, HelperExit,
        HelperReport::{self, Exited, Missed, Reaped},
        Helpers, Observation, Process, Report, TheftCause, Wait,
    };
    use crate::detect::{
        Settings,
        test_harness::{SECOND, Trial, at},
    };

    fn show(trial: &mut Trial<Helpers>, report: HelperReport) {
        trial.show(SECOND, Observation::Reported(&Report::Helper(report)));
    }

    fn exited(auto_reaped: bool) -> Trial<Helpers> {
        let mut trial = Trial::new(Helpers::default(), Settings::default());
        let exit = HelperExit {
            child: 7,
            helper: Helper { exit_code: Some(0), ..Helper::default() },
            parent: Arc::default(),
            exited: at(SECOND),
            auto_reaped,
        };
        show(&mut trial, Exited(exit.into()));
        trial
    }

    fn wait(thread: u32, by_name: bool) -> Wait {
        Wait {
            child: 7,
            waiter: Arc::new(Process { tid: Some(thread), ..Process::default() }),
            thread,
            by_name,
        }
    }

    #[test]
    fn the_thief_is_named_even_if_the_victim_is_heard_first() {
        let mut trial = exited(false);
        show(&mut trial, Missed(wait(1, true)));
        assert!(trial.take_types().is_empty());
        show(&mut trial, Reaped(wait(2, false)));
        assert_eq!(trial.take_types(), ["helper", "alert"]);
        show(&mut trial, Missed(wait(1, true)));
        trial.check(11 * SECOND);
        let thieves: Vec<_> = trial
            .take_alerts()
            .into_iter()
            .map(|(name, facts)| (name, facts.helper.unwrap().reaped_by.unwrap().tid))
            .collect();
        assert_eq!(thieves, [("alert.cleared", Some(2))]);
    }

    #[test]
    fn an_ignored_sigchld_is_a_theft_only_once_somebody_waits() {
        let mut trial = exited(true);
        assert_eq!(trial.take_types(), ["helper"]);
        show(&mut trial, Missed(wait(1, true)));
        assert_eq!(
            trial.take_alerts()[0].1.cause,
            Some(AlertCause::Theft(TheftCause::SigchldIgnored))
        );
    }

    #[test]
    fn waiting_twice_is_no_theft() {
        let mut trial = exited(false);
        show(&mut trial, Reaped(wait(1, true)));
        show(&mut trial, Missed(wait(1, true)));
        assert_eq!(trial.take_types(), ["helper"]);
    }

    #[test]
    fn a_zombie_is_reported_without_its_reaper_after_a_while() {
        let mut trial = exited(false);
        let reported = [5, 6, 7].map(|seconds| {
            trial.check(seconds * SECOND);
            trial.take_types()
        });
        assert_eq!(reported, [vec![], vec!["helper"], vec![]]);
    }
}
