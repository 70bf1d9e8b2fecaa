//! Finds leaks of mounts. A daemon has watched the table grow, and has an alert for each. Without one,
//! only a leak that grows during the examination can be told from a large table.

use std::time::Duration;

use foldhash::{HashMap, HashSet};
use mountscope_engine::{Fields, Handle, View};
use mountscope_model::{
    answers::{
        OpenAlert, Unchecked,
        doctor::{Finding, Kind, MAX_LISTED, Report},
    },
    event::{AlertKind, Text},
    table::{Entry, Pattern, Uid},
    units,
};
use tokio::time::{Instant, sleep_until, timeout_at};

/// When the table is sampled again, in milliseconds. A pattern must have grown in each sample.
const SAMPLE_TIMES_MS: [u64; 4] = [300, 1200, 2100, 3000];
const REMEDY: &str =
    "find out why their creator does not clean up, and unmount those that are no longer needed";

/// Mounts by the key of their [`Pattern`].
type Groups = HashMap<u64, Vec<Entry>>;

pub fn from_alerts(alerts: &[OpenAlert]) -> Report {
    let finding = |OpenAlert { alert, process, .. }: &OpenAlert| {
        let facts = Some(&alert.facts).filter(|_| alert.kind == AlertKind::MountLeak)?;
        let creator = process.as_ref().map_or_else(|| "something".to_owned(), ToString::to_string);
        Some(finding(&creator, facts.pattern.as_ref()?, facts.count?, facts.targets.clone()?))
    };
    Report { findings: alerts.iter().filter_map(finding).collect(), ..Report::default() }
}

/// `entries` are the table as it was at `began`.
pub async fn by_watching(
    engine: &Handle,
    entries: &[Entry],
    began: Instant,
    deadline: Instant,
) -> Report {
    let mut suspects = suspects_among(entries);
    for time in SAMPLE_TIMES_MS.map(|milliseconds| began + Duration::from_millis(milliseconds)) {
        if suspects.is_empty() {
            break;
        }
        let Some(entries) = table_at(engine, time, deadline).await else {
            let unchecked = suspects.values().map(|mounts| undecided(mounts)).collect();
            return Report { unchecked, ..Report::default() };
        };
        suspects = still_growing(&suspects, &entries);
    }
    let finding = |mounts: Vec<Entry>| {
        let creator = "something that `mountscope trace` can name";
        finding(
            creator,
            &Pattern::of(&mounts[0].mount).text(),
            mounts.len() as u64,
            newest_targets(&mounts),
        )
    };
    let mut leaks = Vec::from_iter(suspects.into_values());
    leaks.sort_by_key(|mounts| mounts[0].mount.uid);
    Report { findings: leaks.into_iter().map(finding).collect(), ..Report::default() }
}

/// The patterns that have more mounts than a healthy node is expected to have.
fn suspects_among(entries: &[Entry]) -> Groups {
    let mut groups = by_pattern(entries);
    groups.retain(|_, mounts| mounts.len() >= Pattern::of(&mounts[0].mount).max_expected());
    groups
}

/// Those of the `suspects` that have gained a mount and lost none, now that the table has these `entries`.
fn still_growing(suspects: &Groups, entries: &[Entry]) -> Groups {
    let mut groups = by_pattern(entries);
    groups.retain(|key, mounts| {
        let Some(before) = suspects.get(key) else { return false };
        let present: HashSet<Uid> = mounts.iter().map(|entry| entry.mount.uid).collect();
        let has_lost_none = before.iter().all(|entry| present.contains(&entry.mount.uid));
        has_lost_none && mounts.len() > before.len()
    });
    groups
}

/// The table as it is at `time`, unless that cannot be had by the deadline.
async fn table_at(engine: &Handle, time: Instant, deadline: Instant) -> Option<Vec<Entry>> {
    if time > deadline {
        return None;
    }
    sleep_until(time).await;
    let if_current = |view: &View<'_>| (!view.position.stale).then(|| view.table.select(|_| true));
    timeout_at(deadline, engine.current_table(Fields::Known, if_current)).await.ok()?
}

fn undecided(mounts: &[Entry]) -> Unchecked {
    let reason = format!(
        "the time ran out before the {} mounts like {} could be told from a leak",
        units::count(mounts.len() as u64),
        Pattern::of(&mounts[0].mount).text()
    );
    Unchecked { reason, targets: newest_targets(mounts) }
}

fn newest_targets(mounts: &[Entry]) -> Vec<Text> {
    mounts.iter().rev().take(MAX_LISTED).map(|entry| entry.mount.target.clone()).collect()
}

fn by_pattern(entries: &[Entry]) -> Groups {
    let mut groups = Groups::default();
    for entry in entries.iter().filter(|entry| !entry.covered) {
        groups.entry(Pattern::of(&entry.mount).key()).or_default().push(entry.clone());
    }
    groups
}

fn finding(creator: &str, pattern: &Text, count: u64, targets: Vec<Text>) -> Finding {
    let count = units::count(count);
    let message = format!(
        "{creator} keeps making mounts like {pattern} and unmounts none, and there are {count} by now"
    );
    Finding::new(Kind::Leak, message, REMEDY).on(targets, Vec::new())
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use serde_json::json;

    use super::{Entry, from_alerts, still_growing, suspects_among};
    use crate::fixtures::{alert, assert_says, summaries, table};

    /// A table with a mount in `directory` for each of the `numbers`.
    fn entries(directory: &str, numbers: Range<u32>) -> Vec<Entry> {
        let line =
            |number| format!("{} 1 0:50 / {directory}/job{number} rw - tmpfs tmpfs rw", number + 2);
        table(&Vec::from_iter(numbers.map(line))).select(|_| true)
    }

    #[test]
    fn a_leak_is_a_large_group_of_like_mounts_that_only_grows() {
        #[rustfmt::skip]
        let cases = [
            ("grows", "/run", 0..128, 0..129, true),
            ("is small", "/run", 0..127, 0..129, false),
            ("stays", "/run", 0..200, 0..200, false),
            ("shrinks", "/run", 0..200, 0..199, false),
            ("grows, but is cleaned up too", "/run", 0..200, 1..300, false),
            ("is as large as pods make it", "/kubelet/pods", 0..200, 0..300, false),
            ("is larger than pods make it", "/kubelet/pods", 0..1024, 0..1025, true),
        ];
        for (name, directory, before, after, is_leak) in cases {
            let suspects = suspects_among(&entries(directory, before));
            let leaks = still_growing(&suspects, &entries(directory, after));
            assert_eq!(leaks.len(), usize::from(is_leak), "{name}");
        }
    }

    #[test]
    fn a_leak_alert_becomes_a_finding_that_names_the_process() {
        #[rustfmt::skip]
        let cases = [
            ("mount_leak", json!({"pid": 7, "comm": "backup"}), Some("backup[7] keeps making mounts like /run/*")),
            ("mount_leak", json!(null), Some("something keeps making mounts like /run/*")),
            ("mount_pileup", json!(null), None),
        ];
        for (kind, process, words) in cases {
            let members = json!({
                "kind": kind, "process": process, "pattern": "/run/*", "count": 9, "targets": ["/run/a"],
            });
            let findings = from_alerts(&[alert(members)]).findings;
            assert_eq!(summaries(&findings), Vec::from_iter(words.map(|_| "leak /run/a")));
            findings
                .iter()
                .zip(words)
                .for_each(|(finding, words)| assert_says(&finding.message, words));
        }
    }
}
