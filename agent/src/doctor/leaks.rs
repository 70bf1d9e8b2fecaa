//! Finds leaks of mounts. A daemon has watched the table grow, and has an alert for each. Without one,
//! only a leak that grows during the examination can be told from a large table.

use std::time::Duration;

use foldhash::{HashMap, HashSet};
use tokio::time::{Instant, sleep_until};

use super::report::{Finding, Kind, MOST_LISTED};
use crate::{
    answers::OpenAlert,
    engine::{Fields, Handle},
    event::{AlertKind, Text},
    table::{Entry, Pattern, Uid},
    units,
};

/// When the table is looked at again, in milliseconds. A pattern must have grown at each look.
const LOOKS: [u64; 4] = [300, 1200, 2100, 3000];
const REMEDY: &str =
    "find out why their maker does not clean up, and unmount those that are no longer needed";

pub fn from_alerts(alerts: &[OpenAlert]) -> Vec<Finding> {
    let finding = |OpenAlert { alert, process, .. }: &OpenAlert| {
        let facts = Some(&alert.facts).filter(|_| alert.kind == AlertKind::MountLeak)?;
        let maker = process.as_ref().map_or_else(|| "something".to_owned(), ToString::to_string);
        Some(finding(&maker, facts.pattern.as_ref()?, facts.count?, facts.targets.clone()?))
    };
    alerts.iter().filter_map(finding).collect()
}

/// `entries` are the table as it was at `began`.
pub async fn by_watching(
    engine: &Handle,
    entries: &[Entry],
    began: Instant,
    deadline: Instant,
) -> Vec<Finding> {
    let mut suspects = by_pattern(entries);
    suspects.retain(|_, all| all.len() >= Pattern::of(&all[0].mount).most_expected());
    for time in LOOKS.map(|milliseconds| began + Duration::from_millis(milliseconds)) {
        if suspects.is_empty() || time > deadline {
            return Vec::new();
        }
        sleep_until(time).await;
        let mut now =
            by_pattern(&engine.current_table(Fields::Known, |it| it.table.select(|_| true)).await);
        now.retain(|key, all| {
            let present: HashSet<Uid> = all.iter().map(|entry| entry.mount.uid).collect();
            let has_only_grown = |before: &Vec<Entry>| {
                before.len() < all.len()
                    && before.iter().all(|entry| present.contains(&entry.mount.uid))
            };
            suspects.get(key).is_some_and(has_only_grown)
        });
        suspects = now;
    }
    let finding = |all: Vec<Entry>| {
        let targets =
            all.iter().rev().take(MOST_LISTED).map(|entry| entry.mount.target.clone()).collect();
        let maker = "something that `mountscope trace` can name";
        finding(maker, &Pattern::of(&all[0].mount).text(), all.len() as u64, targets)
    };
    suspects.into_values().map(finding).collect()
}

fn by_pattern(entries: &[Entry]) -> HashMap<u64, Vec<Entry>> {
    let mut groups = HashMap::<u64, Vec<Entry>>::default();
    for entry in entries.iter().filter(|entry| !entry.covered) {
        groups.entry(Pattern::of(&entry.mount).key()).or_default().push(entry.clone());
    }
    groups
}

fn finding(maker: &str, pattern: &Text, count: u64, targets: Vec<Text>) -> Finding {
    let count = units::count(count);
    let message = format!(
        "{maker} keeps making mounts like {pattern} and unmounts none, and there are {count} by now"
    );
    Finding::new(Kind::Leak, message, REMEDY).on(targets, Vec::new())
}
