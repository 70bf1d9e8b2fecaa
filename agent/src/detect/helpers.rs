//! `helper` events, and `child_stolen`: a wait for a helper found that its status had gone.

use std::sync::Arc;

use foldhash::HashMap;

use super::{Board, Finding, SECOND, Subject};
use crate::{
    event::{Facts, Helper, Process, TheftCause},
    probes::{HelperExit, Wait},
};

/// A helper that nobody has reaped by then is reported all the same.
const REAP_PATIENCE: u64 = 5 * SECOND;
/// After this, its pid may be another process's.
const REMEMBERED_FOR: u64 = 300 * SECOND;
const MOST_REMEMBERED: usize = 8192;
/// A theft is over at once. Its alert stays this long, so that `status` and metrics show it.
const ALERT_LASTS: u64 = 10 * SECOND;

struct Child {
    exit: HelperExit,
    reaper: Option<Wait>,
    /// Its record can come before the reaper's.
    victim: Option<Wait>,
    is_reported: bool,
}

/// A helper, its parent, and when it exited.
pub type Ended = (Helper, Arc<Process>, u64);

#[derive(Default)]
pub struct Helpers {
    children: HashMap<u64, Child>,
    ended: Vec<Ended>,
}

impl Child {
    fn helper(&self) -> Helper {
        Helper {
            reaped_by: self.reaper.as_ref().map(|reaper| Process::clone(&reaper.waiter)),
            ..self.exit.helper.clone()
        }
    }

    fn report(&mut self) -> Option<Ended> {
        (!std::mem::replace(&mut self.is_reported, true))
            .then(|| (self.helper(), self.exit.parent.clone(), self.exit.exited))
    }

    fn theft(&self) -> Option<Finding> {
        let (victim, helper) = (self.victim.as_ref()?, self.helper());
        let (cause, explanation) = match &self.reaper {
            // One that asked for this child and got it has lost nothing by asking again.
            Some(reaper) if reaper.by_name && reaper.thread == victim.thread => return None,
            Some(reaper) => {
                let thread = reaper.waiter.tid.map(|tid| format!("thread {tid}")).unwrap_or_else(|| "another thread".to_owned());
                (TheftCause::CompetingWait, format!("{thread} of the same process took the status first, so make its reaper leave other code's children alone"))
            }
            None if self.exit.auto_reaped => (TheftCause::SigchldIgnored, "the kernel discarded the status because SIGCHLD is ignored or has SA_NOCLDWAIT, so reset that signal".to_owned()),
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

impl Helpers {
    pub fn exited(&mut self, exit: HelperExit) {
        if self.children.len() >= MOST_REMEMBERED {
            let mut times: Vec<u64> =
                self.children.values().map(|child| child.exit.exited).collect();
            let median = *times.select_nth_unstable(MOST_REMEMBERED / 2).1;
            self.forget_until(median);
        }
        let mut child = Child { exit, reaper: None, victim: None, is_reported: false };
        // Threads that exit together each report it.
        if self.children.get(&child.exit.child).is_some_and(|known| {
            known.exit.exited > child.exit.exited - child.exit.helper.duration_ns
        }) {
            return;
        }
        if child.exit.auto_reaped {
            self.ended.extend(child.report());
        }
        self.ended.extend(
            self.children.insert(child.exit.child, child).and_then(|mut earlier| earlier.report()),
        );
    }

    pub fn reaped(&mut self, wait: Wait, now: u64, board: &mut Board) {
        let key = wait.child;
        let Some(child) = self.children.get_mut(&key) else { return };
        if child.reaper.is_some() {
            // This is a later process with the same pid.
            self.children.remove(&key);
            return;
        }
        child.reaper = Some(wait);
        self.ended.extend(child.report());
        self.judge(key, now, board);
    }

    pub fn missed(&mut self, wait: Wait, now: u64, board: &mut Board) {
        let key = wait.child;
        self.children.entry(key).and_modify(|child| child.victim = Some(wait));
        self.judge(key, now, board);
    }

    fn judge(&mut self, key: u64, now: u64, board: &mut Board) {
        if let Some((exited, finding)) =
            self.children.get(&key).and_then(|child| Some((child.exit.exited, child.theft()?)))
        {
            self.children.remove(&key);
            board.raise(Subject::Child { child: key, exited }, now, || finding);
        }
    }

    pub fn tick(&mut self, now: u64, board: &mut Board) {
        self.report_until(now.saturating_sub(REAP_PATIENCE));
        self.forget_until(now.saturating_sub(REMEMBERED_FOR));
        board.clear_if(now, "it happened once, ten seconds ago", |subject, open_for| {
            matches!(subject, Subject::Child { .. }) && open_for >= ALERT_LASTS
        });
    }

    /// Stops waiting for the reapers of those that exited by `time`.
    pub fn report_until(&mut self, time: u64) {
        self.ended.extend(
            self.children
                .values_mut()
                .filter(|child| child.exit.exited <= time)
                .filter_map(Child::report),
        );
    }

    fn forget_until(&mut self, time: u64) {
        self.ended.extend(
            self.children
                .extract_if(|_, child| child.exit.exited <= time)
                .filter_map(|(_, mut child)| child.report()),
        );
    }

    pub fn take_ended(&mut self) -> Vec<Ended> {
        std::mem::take(&mut self.ended)
    }
}

#[cfg(test)]
mod tests {
    use super::{Arc, Board, Helper, HelperExit, Helpers, Process, SECOND, TheftCause, Wait};

    fn exited(auto_reaped: bool) -> (Helpers, Board) {
        let mut helpers = Helpers::default();
        helpers.exited(HelperExit {
            child: 7,
            helper: Helper { exit_code: Some(0), ..Helper::default() },
            parent: Arc::default(),
            exited: SECOND,
            auto_reaped,
        });
        (helpers, Board::default())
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
        let (mut helpers, mut board) = exited(false);
        helpers.missed(wait(1, true), SECOND, &mut board);
        assert!(board.take_events().is_empty());
        helpers.reaped(wait(2, false), SECOND, &mut board);
        helpers.missed(wait(1, true), SECOND, &mut board);
        helpers.tick(11 * SECOND, &mut board);
        let thieves: Vec<_> = board
            .take_summary()
            .into_iter()
            .map(|(name, facts)| (name, facts.helper.unwrap().reaped_by.unwrap().tid))
            .collect();
        assert_eq!(thieves, [("alert", Some(2)), ("alert.cleared", Some(2))]);
        assert_eq!(helpers.take_ended().len(), 1);
    }

    #[test]
    fn an_ignored_sigchld_is_a_theft_only_once_somebody_waits() {
        let (mut helpers, mut board) = exited(true);
        assert_eq!((helpers.take_ended().len(), board.take_events().len()), (1, 0));
        helpers.missed(wait(1, true), SECOND, &mut board);
        assert_eq!(board.take_summary()[0].1.cause, Some(TheftCause::SigchldIgnored));
    }

    #[test]
    fn waiting_twice_is_no_theft() {
        let (mut helpers, mut board) = exited(false);
        helpers.reaped(wait(1, true), SECOND, &mut board);
        helpers.missed(wait(1, true), SECOND, &mut board);
        assert!(board.take_events().is_empty());
    }

    #[test]
    fn a_zombie_is_reported_without_its_reaper_after_a_while() {
        let (mut helpers, mut board) = exited(false);
        let reported = [5, 6, 7].map(|seconds| {
            helpers.tick(seconds * SECOND, &mut board);
            helpers.take_ended().len()
        });
        assert_eq!(reported, [0, 1, 0]);
    }
}
