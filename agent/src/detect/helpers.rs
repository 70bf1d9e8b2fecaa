//! Writes a `helper` event for each mount helper that ends, and raises `child_stolen`.
//!
//! A child's exit status can be taken only once. If one part of a program takes it, or the kernel
//! discards it, the part that started the child gets "no child processes" when it waits. We call the
//! wait that took the status the reaper, and the wait that failed the victim.

use std::mem;

use foldhash::HashMap;

use super::{
    board::{Alerts, Board, Finding},
    detector::{BRIEF_ALERT_LASTS, Context, Detector, Observation, SECOND},
};
use crate::{
    event::{AlertKind, Event, Facts, Helper, Level, Payload, Process, TheftCause},
    probes::{HelperExit, Wait},
    sys::clock::Now,
};

/// A helper's event waits this long for the name of its reaper, and is then written without one.
const REAP_PATIENCE: u64 = 5 * SECOND;
/// A helper is forgotten this long after its exit, since another process may have its pid by then.
const REMEMBERED_FOR: u64 = 300 * SECOND;
const MOST_REMEMBERED: usize = 8192;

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
    fn report(&mut self, now: Now, board: &mut Board) {
        if !mem::replace(&mut self.is_reported, true) {
            let (time, helper) = (now.wall_time_of(self.exit.exited).into(), self.helper());
            let parent = self.exit.parent.clone();
            board.report(Event::new(time, Payload::Helper { helper }).by(Some(parent)));
        }
    }

    fn theft(&self) -> Option<Finding> {
        let (victim, helper) = (self.victim.as_ref()?, self.helper());
        let (cause, explanation) = match &self.reaper {
            // A thread that asked for this very child and got its status loses nothing by asking again.
            Some(reaper) if reaper.by_name && reaper.thread == victim.thread => return None,
            Some(reaper) => {
                let thread = reaper.waiter.tid.map(|tid| format!("thread {tid}"));
                let explanation = format!(
                    "{} of the same process took the status first, so make its reaper leave other \
                     code's children alone",
                    thread.as_deref().unwrap_or("another thread")
                );
                (TheftCause::CompetingWait, explanation)
            }
            None if self.exit.auto_reaped => {
                let explanation = "the kernel discarded the status because SIGCHLD is ignored or has \
                                   SA_NOCLDWAIT, so reset that signal";
                (TheftCause::SigchldIgnored, explanation.to_owned())
            }
            None => return None,
        };
        Some(Finding {
            message: format!(
                "{} {}, but {} got \"no child processes\" when it waited: {explanation}",
                helper.name,
                helper.outcome(),
                victim.waiter
            ),
            facts: Facts { helper: Some(helper), cause: Some(cause), ..Facts::default() },
            process: Some(victim.waiter.clone()),
        })
    }
}

pub struct Helpers {
    /// The helpers that have exited lately, by the key that the probes give each child.
    children: HashMap<u64, Child>,
    /// The subject of an alert is a child's key and the time of its exit.
    alerts: Alerts<(u64, u64)>,
}

impl Detector for Helpers {
    fn observe(&mut self, seen: &Observation<'_>, context: &Context<'_>, board: &mut Board) {
        let now = context.now;
        match *seen {
            Observation::HelperExited(exit) => self.exited(exit, now, board),
            Observation::HelperReaped(wait) => self.reaped(wait, now, board),
            Observation::HelperMissed(wait) => {
                self.children.entry(wait.child).and_modify(|it| it.victim = Some(wait.clone()));
                self.judge(wait.child, now, board);
            }
            Observation::Check(_) => {
                self.report_until(now.monotonic.saturating_sub(REAP_PATIENCE), now, board);
                self.forget_until(now.monotonic.saturating_sub(REMEMBERED_FOR), now, board);
                let why = "it happened once, ten seconds ago";
                self.alerts.clear_if(now.monotonic, board, why, |_, age| age >= BRIEF_ALERT_LASTS);
            }
            Observation::End => self.report_until(u64::MAX, now, board),
            _ => {}
        }
    }
}

impl Helpers {
    pub fn new() -> Self {
        let alerts = Alerts::new(AlertKind::ChildStolen, Level::Warn);
        Self { children: HashMap::default(), alerts }
    }

    fn exited(&mut self, exit: &HelperExit, now: Now, board: &mut Board) {
        if self.children.len() >= MOST_REMEMBERED {
            let mut times: Vec<u64> =
                self.children.values().map(|child| child.exit.exited).collect();
            let median = *times.select_nth_unstable(MOST_REMEMBERED / 2).1;
            self.forget_until(median, now, board);
        }
        // When several threads of a helper exit together, each of them reports the exit.
        let started = exit.exited - exit.helper.duration_ns;
        if self.children.get(&exit.child).is_some_and(|known| known.exit.exited > started) {
            return;
        }
        let mut child =
            Child { exit: exit.clone(), reaper: None, victim: None, is_reported: false };
        if exit.auto_reaped {
            child.report(now, board);
        }
        if let Some(mut earlier) = self.children.insert(exit.child, child) {
            earlier.report(now, board);
        }
    }

    fn reaped(&mut self, wait: &Wait, now: Now, board: &mut Board) {
        let Some(child) = self.children.get_mut(&wait.child) else { return };
        if child.reaper.is_some() {
            // The helper was reaped before, so this wait was for a later process with the same pid.
            self.children.remove(&wait.child);
            return;
        }
        child.reaper = Some(wait.clone());
        child.report(now, board);
        self.judge(wait.child, now, board);
    }

    /// Raises the alert if this child's status is now known to have been stolen.
    fn judge(&mut self, key: u64, now: Now, board: &mut Board) {
        if let Some((exited, finding)) =
            self.children.get(&key).and_then(|child| Some((child.exit.exited, child.theft()?)))
        {
            self.children.remove(&key);
            self.alerts.raise((key, exited), now.monotonic, board, || finding);
        }
    }

    /// Writes the events of the helpers that had exited by `time`, without waiting for their reapers.
    fn report_until(&mut self, time: u64, now: Now, board: &mut Board) {
        for child in self.children.values_mut().filter(|child| child.exit.exited <= time) {
            child.report(now, board);
        }
    }

    fn forget_until(&mut self, time: u64, now: Now, board: &mut Board) {
        for (_, mut child) in self.children.extract_if(|_, child| child.exit.exited <= time) {
            child.report(now, board);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::{
        Helper, HelperExit, Helpers,
        Observation::{HelperExited, HelperMissed, HelperReaped},
        Process, SECOND, TheftCause, Wait,
    };
    use crate::detect::{Settings, trial::Trial};

    fn exited(auto_reaped: bool) -> Trial<Helpers> {
        let mut trial = Trial::new(Helpers::new(), Settings::default());
        let exit = HelperExit {
            child: 7,
            helper: Helper { exit_code: Some(0), ..Helper::default() },
            parent: Arc::default(),
            exited: SECOND,
            auto_reaped,
        };
        trial.show(SECOND, HelperExited(&exit));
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
        trial.show(SECOND, HelperMissed(&wait(1, true)));
        assert!(trial.take_types().is_empty());
        trial.show(SECOND, HelperReaped(&wait(2, false)));
        assert_eq!(trial.take_types(), ["helper", "alert"]);
        trial.show(SECOND, HelperMissed(&wait(1, true)));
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
        trial.show(SECOND, HelperMissed(&wait(1, true)));
        assert_eq!(trial.take_alerts()[0].1.cause, Some(TheftCause::SigchldIgnored));
    }

    #[test]
    fn waiting_twice_is_no_theft() {
        let mut trial = exited(false);
        trial.show(SECOND, HelperReaped(&wait(1, true)));
        trial.show(SECOND, HelperMissed(&wait(1, true)));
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
