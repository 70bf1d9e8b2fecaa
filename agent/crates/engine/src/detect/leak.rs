//! `mount_leak`: mounts on ever new paths of one pattern keep growing in number, and none of them goes.
//!
//! A burst is no leak, and neither is a node that fills up with pods. So the growth must go on for a
//! while, and mounts that belong to pods or containers must outnumber what any node runs.

use std::{sync::Arc, time::Duration};

use foldhash::HashMap;
use mountscope_model::{
    event::{AlertKind, Facts, Level, Process, Text},
    table::{Mount, Pattern},
    units,
};
use mountscope_sys::clock::Monotonic;

use super::{
    detector::{Context, Detector, MAX_NAMED, Observation},
    open_alerts::{Alerts, NewAlert, OpenAlerts},
};

/// The growth must have taken place in this many different seconds.
const SECONDS_OF_GROWTH: u32 = 8;
/// A leak is over when it has not grown for this long, or for ten of its usual intervals if that is longer.
const QUIET: Duration = Duration::from_secs(600);
const MAX_STREAKS: usize = 4096;

/// The mounts of one pattern that have been made since one of them last went.
struct Streak {
    began: Monotonic,
    grew: Monotonic,
    gained: usize,
    seconds: u32,
    /// How many mounts the pattern had before the streak. Counting them is slow, and is done once.
    earlier: Option<usize>,
    /// The newest first.
    targets: Vec<Text>,
}

pub struct Leaks {
    alerts: Alerts<u64>,
    /// By the hash of their pattern.
    streaks: HashMap<u64, Streak>,
}

impl Detector for Leaks {
    fn observe(
        &mut self,
        seen: &Observation<'_>,
        context: &Context<'_>,
        open_alerts: &mut OpenAlerts,
    ) {
        let now = context.now.monotonic;
        match seen {
            // A mount that is older than the daemon has no origin, and is not known to be growth. One
            // that is stacked on another is left to `pileup`.
            Observation::Mounted(mount, Some(origin))
                if context.table.count_at(&mount.target) == 1 =>
            {
                self.mounted(mount, origin.process.as_ref(), context, open_alerts);
            }
            Observation::Unmounted(mount) if !self.streaks.is_empty() => {
                let key = Pattern::of(mount).key();
                self.streaks.remove(&key);
                self.alerts.clear(&key, now, open_alerts, "such mounts are being unmounted");
            }
            Observation::Check(_) => {
                let has_stopped = |streak: &Streak| {
                    let interval = (streak.grew - streak.began)
                        / u32::try_from(streak.gained).unwrap_or(u32::MAX);
                    now - streak.grew >= QUIET.max(10 * interval)
                };
                let why =
                    "no more such mounts are being made, though the leaked ones are still there";
                let streaks = &self.streaks;
                self.alerts.clear_if(now, open_alerts, why, |key, _| {
                    streaks.get(key).is_none_or(has_stopped)
                });
            }
            _ => {}
        }
    }
}

impl Leaks {
    pub fn new() -> Self {
        Self { alerts: Alerts::new(AlertKind::MountLeak, Level::Warn), streaks: HashMap::default() }
    }

    fn mounted(
        &mut self,
        mount: &Mount,
        maker: Option<&Arc<Process>>,
        context: &Context<'_>,
        open_alerts: &mut OpenAlerts,
    ) {
        let pattern = Pattern::of(mount);
        let now = context.now.monotonic;
        let key = pattern.key();
        if self.streaks.len() >= MAX_STREAKS {
            let mut lengths: Vec<usize> =
                self.streaks.values().map(|streak| streak.gained).collect();
            let median = *lengths.select_nth_unstable(MAX_STREAKS / 2).1;
            self.streaks.retain(|_, streak| streak.gained > median);
        }
        let new = || Streak {
            began: now,
            grew: now,
            gained: 0,
            seconds: 1,
            earlier: None,
            targets: Vec::new(),
        };
        let streak = self.streaks.entry(key).or_insert_with(new);
        let second_of = |time: Monotonic| (time - Monotonic::ZERO).as_secs();
        streak.seconds += u32::from(second_of(now) > second_of(streak.grew));
        streak.grew = now;
        streak.gained += 1;
        if streak.seconds < SECONDS_OF_GROWTH || streak.gained < pattern.max_expected() / 2 {
            return;
        }
        let earlier = *streak.earlier.get_or_insert_with(|| {
            let all = context.table.select(|other| Pattern::of(other).key() == key);
            let newest = all.iter().rev().take(MAX_NAMED);
            streak.targets = newest.map(|entry| entry.mount.target.clone()).collect();
            all.len().saturating_sub(streak.gained)
        });
        let count = (earlier + streak.gained) as u64;
        if count < pattern.max_expected() as u64 {
            return;
        }
        if streak.targets.first() != Some(&mount.target) {
            streak.targets.insert(0, mount.target.clone());
            streak.targets.truncate(MAX_NAMED);
        }
        self.alerts.raise(key, now, open_alerts, || NewAlert {
            message: format!(
                "{} keeps making mounts like {} and unmounts none, and there are {} of them by now: find \
                 out why it does not clean up, and unmount those that are no longer needed",
                maker.map_or_else(|| "something".to_owned(), ToString::to_string),
                pattern.text(),
                units::count(count)
            ),
            facts: Facts {
                pattern: Some(pattern.text()),
                targets: Some(streak.targets.clone()),
                pods: Some(Vec::new()),
                count: Some(count),
                age_ns: Some(units::nanoseconds(now - streak.began)),
                ..Facts::default()
            },
            process: maker.cloned(),
        });
        self.alerts.amend(&key, open_alerts, |facts| {
            facts.count = Some(count);
            facts.targets = Some(streak.targets.clone());
        });
    }
}

#[cfg(test)]
mod tests {
    use super::{Duration, Leaks, Mount, Observation, QUIET};
    use crate::detect::{
        Settings,
        test_harness::{SECOND, Trial},
    };
    use mountscope_model::table::{Cause, Uid};

    /// Makes `count` mounts, `interval` apart, and unmounts each one whose number is a multiple of `gone`.
    fn grow(target: fn(u32) -> String, count: u32, interval: Duration, gone: u32) -> Trial<Leaks> {
        let mut trial = Trial::new(Leaks::new(), Settings::default());
        let cause = Cause::default();
        for number in 1..=count {
            let target = target(number).into();
            let mount = Mount { uid: Uid(number.into()), id: number, target, ..Mount::default() };
            trial.table.put(mount.clone(), &cause);
            trial.show(number * interval, Observation::Mounted(&mount, Some(&cause)));
            if number % gone == 0 {
                trial.table.remove(mount.uid, &cause);
                trial.show(number * interval, Observation::Unmounted(&mount));
            }
        }
        trial
    }

    #[test]
    fn only_lasting_growth_without_any_unmount_is_a_leak() {
        let job = |number| format!("/run/jobs/job-{number}/data");
        let mut leak = grow(job, 200, SECOND, 999);
        let (_, facts) = leak.take_alerts().pop().unwrap();
        assert_eq!((facts.pattern, facts.count), (Some("/run/jobs/*/*".into()), Some(128)));
        leak.check(200 * SECOND + QUIET);
        assert_eq!(leak.take_types(), ["alert.cleared"]);

        assert!(grow(job, 2000, SECOND / 1000, 9999).take_types().is_empty(), "a burst");
        assert!(grow(job, 2000, SECOND, 50).take_types().is_empty(), "some go");
    }

    #[test]
    fn a_node_that_fills_with_pods_is_no_leak_until_they_are_too_many() {
        let token = |number| {
            format!("/var/lib/kubelet/pods/{number:032x}/volumes/kubernetes.io~projected/t")
        };
        assert!(grow(token, 500, SECOND, 9999).take_types().is_empty());
        assert_eq!(grow(token, 1100, SECOND, 9999).take_types(), ["alert"]);
    }
}
