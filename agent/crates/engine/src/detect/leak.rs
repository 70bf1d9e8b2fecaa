//! `leak`: mounts on ever new paths of one pattern keep growing in number, because some or all of them are never
//! unmounted.
//!
//! A burst is no leak, and neither is a node that fills up with pods. So the growth must go on for a while, and
//! mounts that belong to pods or containers must outnumber what any node runs. Nor is a backlog a leak: there the
//! oldest mounts are the ones that go.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use foldhash::HashMap;
use mountscope_model::{
    event::{Facts, FindingKind, Process, Text},
    remedy::Remedy,
    table::{Mount, Pattern, Uid},
    units,
};
use mountscope_sys::clock::Monotonic;

use super::{
    detector::{Context, Detector, MAX_NAMED, Observation},
    opened::Opened,
};
use crate::findings::{Affected, Draft, Findings};

/// The number of mounts must have reached a new peak in this many different seconds.
const SECONDS_OF_GROWTH: u32 = 8;
/// A leak is over when it has not grown for this long, or for ten of its usual intervals if that is longer.
const QUIET: Duration = Duration::from_secs(600);
const MAX_STREAKS: usize = 4096;

/// The growth of one pattern.
#[derive(Default)]
struct Streak {
    began: Monotonic,
    grew: Monotonic,
    seconds: u32,
    /// The mounts that were made during the streak and are still there, the oldest first.
    left: VecDeque<Uid>,
    /// How many mounts from before the streak have gone.
    older_gone: usize,
    /// How many of its own mounts have gone when they were the oldest.
    gone_in_turn: usize,
    peak: usize,
    /// How many mounts the pattern had before the streak. Counting them is slow, and is done once.
    earlier: Option<usize>,
}

impl Streak {
    fn gained(&self) -> usize {
        self.left.len().saturating_sub(self.older_gone)
    }

    fn count(&self) -> usize {
        (self.earlier.unwrap_or(0) + self.left.len()).saturating_sub(self.older_gone)
    }

    fn add(&mut self, mount: Uid, now: Monotonic) {
        self.left.insert(self.left.partition_point(|other| *other < mount), mount);
        if self.gained() > self.peak {
            let second_of = |time: Monotonic| (time - Monotonic::ZERO).as_secs();
            self.seconds += u32::from(self.peak == 0 || second_of(now) > second_of(self.grew));
            self.peak = self.gained();
            self.grew = now;
        }
    }

    fn remove(&mut self, mount: Uid) {
        match self.left.binary_search(&mount) {
            Ok(index) => {
                self.left.remove(index);
                self.gone_in_turn += usize::from(index == 0);
            }
            Err(_) => self.older_gone += 1,
        }
    }

    fn is_backlog(&self) -> bool {
        (self.gone_in_turn + self.older_gone) * 4 > self.gained()
    }

    fn has_stopped(&self, now: Monotonic) -> bool {
        let interval =
            (self.grew - self.began) / u32::try_from(self.peak.max(1)).unwrap_or(u32::MAX);
        now - self.grew >= QUIET.max(10 * interval)
    }
}

#[derive(Default)]
pub(super) struct Leaks {
    opened: Opened<u64>,
    /// By the hash of their pattern.
    streaks: HashMap<u64, Streak>,
}

impl Detector for Leaks {
    fn observe(&mut self, seen: &Observation<'_>, context: &Context<'_>, findings: &mut Findings) {
        let table = context.table;
        match seen {
            // A mount that is older than the daemon has no origin, and is not known to be growth. One that is
            // stacked on another is left to `pileup`, and an automounter cleans up by itself.
            Observation::Mounted(mount, Some(origin))
                if table.count_at(&mount.target) == 1 && !table.is_under_automounter(mount) =>
            {
                self.mounted(mount, origin.process.as_ref(), context, findings);
            }
            Observation::Unmounted(mount) if !self.streaks.is_empty() => {
                self.unmounted(mount, context, findings)
            }
            Observation::Check(_) => {
                let why =
                    "no more such mounts are being made, though the leaked ones are still there";
                self.opened.end_if(context.now, findings, why, |key, _| {
                    self.streaks
                        .get(key)
                        .is_none_or(|streak| streak.has_stopped(context.now.monotonic))
                });
                for (key, streak) in &self.streaks {
                    self.opened.amend(key, findings, |draft| {
                        if let Some(current) = describe(streak, draft.process.clone(), context) {
                            *draft = current;
                        }
                    });
                }
            }
            _ => {}
        }
    }
}

impl Leaks {
    fn mounted(
        &mut self,
        mount: &Mount,
        maker: Option<&Arc<Process>>,
        context: &Context<'_>,
        findings: &mut Findings,
    ) {
        let pattern = Pattern::of(mount);
        let now = context.now.monotonic;
        let key = pattern.key();
        if self.streaks.len() >= MAX_STREAKS {
            let mut lengths: Vec<usize> = self.streaks.values().map(Streak::gained).collect();
            let median = *lengths.select_nth_unstable(MAX_STREAKS / 2).1;
            self.streaks.retain(|_, streak| streak.gained() > median);
        }
        let streak =
            self.streaks.entry(key).or_insert_with(|| Streak { began: now, ..Streak::default() });
        streak.add(mount.uid, now);
        let is_growing =
            streak.seconds >= SECONDS_OF_GROWTH && streak.grew == now && !streak.is_backlog();
        if is_growing && streak.gained() >= pattern.max_expected() / 2 {
            let gained = streak.gained();
            streak.earlier.get_or_insert_with(|| {
                let all =
                    context.table.entries().filter(|other| Pattern::of(&other.mount).key() == key);
                all.count().saturating_sub(gained)
            });
            if streak.count() >= pattern.max_expected()
                && !self.opened.is_open(&key)
                && let Some(draft) = describe(streak, maker.cloned(), context)
            {
                self.opened.open(key, context.now, findings, || draft);
            }
        }
        self.opened.amend(&key, findings, |draft| draft.facts.count = Some(streak.count() as u64));
    }

    fn unmounted(&mut self, mount: &Mount, context: &Context<'_>, findings: &mut Findings) {
        let pattern = Pattern::of(mount);
        let key = pattern.key();
        let Some(streak) = self.streaks.get_mut(&key) else { return };
        streak.remove(mount.uid);
        self.opened.amend(&key, findings, |draft| draft.facts.count = Some(streak.count() as u64));
        let is_over = if self.opened.is_open(&key) {
            streak.count() < pattern.max_expected() / 2
        } else {
            // The number of mounts is going up and down, as it does with the load on a node.
            streak.peak - streak.gained() > (streak.peak / 4).max(16)
        };
        if is_over || streak.gained() == 0 {
            self.streaks.remove(&key);
            self.opened.end(&key, context.now, findings, "the leaked mounts have been unmounted");
        }
    }
}

fn describe(streak: &Streak, maker: Option<Arc<Process>>, context: &Context<'_>) -> Option<Draft> {
    let newest = || streak.left.iter().rev().filter_map(|uid| context.table.get(*uid));
    let targets = newest().take(MAX_NAMED).map(|mount| mount.target.clone()).collect();
    let draft = finding(&Pattern::of(newest().next()?), streak.count(), targets, maker);
    Some(Draft { began: Some(streak.began), ..draft })
}

/// The finding for a pattern that has `count` mounts. `targets` are the newest of them.
pub fn finding(
    pattern: &Pattern<'_>,
    count: usize,
    targets: Vec<Text>,
    maker: Option<Arc<Process>>,
) -> Draft {
    let problem = format!(
        "{} keeps making mounts like {} and leaves them behind, and there are {} of them by now",
        maker.as_ref().map_or_else(|| "something".to_owned(), ToString::to_string),
        pattern.text(),
        units::count(count as u64)
    );
    let advice = "find out why it does not clean up, and unmount those that are no longer needed";
    Draft {
        remedies: vec![Remedy::advice(advice)],
        affected: Affected::at_home(targets),
        facts: Facts {
            pattern: Some(pattern.text()),
            count: Some(count as u64),
            ..Facts::default()
        },
        process: maker,
        ..Draft::new(FindingKind::Leak, pattern.key(), problem)
    }
}

#[cfg(test)]
mod tests {
    use mountscope_model::table::{Cause, Uid};

    use super::{Duration, Leaks, Mount, Observation, QUIET};
    use crate::detect::{
        Settings,
        test_harness::{SECOND, Trial},
    };

    fn job(number: u32) -> String {
        format!("/run/jobs/job-{number}/data")
    }

    fn unmount(trial: &mut Trial<Leaks>, number: u32, time: Duration) {
        let mount = trial.table.get(Uid(number.into())).unwrap().clone();
        trial.table.remove(mount.uid, &Cause::default());
        trial.show(time, Observation::Unmounted(&mount));
    }

    /// Makes `count` mounts, `interval` apart. After each, `goes` gives the number of one to unmount.
    fn grow(
        target: fn(u32) -> String,
        count: u32,
        interval: Duration,
        goes: fn(u32) -> Option<u32>,
    ) -> Trial<Leaks> {
        let mut trial = Trial::new(Leaks::default(), Settings::default());
        let cause = Cause::default();
        for number in 1..=count {
            let target = target(number).into();
            let mount = Mount { uid: Uid(number.into()), id: number, target, ..Mount::default() };
            trial.table.put(mount.clone(), &cause);
            trial.show(number * interval, Observation::Mounted(&mount, Some(&cause)));
            if let Some(gone) = goes(number) {
                unmount(&mut trial, gone, number * interval);
            }
        }
        trial
    }

    #[test]
    fn lasting_growth_is_a_leak_until_it_stops() {
        let mut leak = grow(job, 200, SECOND, |_| None);
        let (_, facts) = leak.take_alerts().pop().unwrap();
        assert_eq!((facts.pattern, facts.count), (Some("/run/jobs/*/*".into()), Some(128)));
        leak.check(200 * SECOND + QUIET);
        assert_eq!(leak.take_types(), ["alert.cleared"]);
        assert!(grow(job, 2000, SECOND / 1000, |_| None).take_types().is_empty(), "a burst");
    }

    #[test]
    fn mounts_that_are_left_behind_are_a_leak_however_many_others_go() {
        type Goes = fn(u32) -> Option<u32>;
        let cases: [(&str, Goes, bool); 6] = [
            ("nine in ten stay", |number| (number % 10 == 0).then_some(number), true),
            ("one in ten stays", |number| (number % 10 != 0).then_some(number), true),
            (
                "one in two stays, and the others take a while",
                |number| (number > 6 && number % 2 == 0).then(|| number - 6),
                true,
            ),
            ("all go", Some, false),
            (
                "each goes after 100 others have come",
                |number| number.checked_sub(100).filter(|gone| *gone > 0),
                false,
            ),
            ("a backlog grows", |number| (number % 2 == 0).then_some(number / 2), false),
        ];
        for (name, goes, is_leak) in cases {
            let types = grow(job, 2000, SECOND, goes).take_types();
            assert_eq!(types, Vec::from_iter(is_leak.then_some("alert")), "{name}");
        }
    }

    #[test]
    fn a_leak_ends_only_when_most_of_it_has_been_unmounted() {
        let mut leak = grow(job, 1200, SECOND, |_| None);
        assert_eq!(leak.take_types(), ["alert"]);
        (1..=1100).for_each(|number| unmount(&mut leak, number, 1201 * SECOND));
        assert!(leak.take_types().is_empty());
        (1101..=1150).for_each(|number| unmount(&mut leak, number, 1202 * SECOND));
        assert_eq!(leak.take_types(), ["alert.cleared"]);
    }

    #[test]
    fn a_node_that_fills_with_pods_is_no_leak_until_they_are_too_many() {
        let token = |number| {
            format!("/var/lib/kubelet/pods/{number:032x}/volumes/kubernetes.io~projected/t")
        };
        assert!(grow(token, 500, SECOND, |_| None).take_types().is_empty());
        assert_eq!(grow(token, 1100, SECOND, |_| None).take_types(), ["alert"]);
    }
}
