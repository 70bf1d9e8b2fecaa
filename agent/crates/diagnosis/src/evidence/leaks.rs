//! Looks for a leak of mounts where no daemon has watched the table grow. Only a leak that grows during the
//! examination can then be told from a large table.

use std::time::Duration;

use foldhash::HashMap;
use mountscope_engine::{Fields, Handle, View, detect::leak, findings::Draft};
use mountscope_model::{
    answers::{Finding, Unchecked},
    event::Text,
    table::{Entry, Pattern},
    units,
};
use tokio::time::{Instant, sleep_until, timeout_at};

/// When the table is sampled again, in milliseconds. A pattern must have grown in each sample.
const SAMPLE_TIMES_MS: [u64; 4] = [300, 1200, 2100, 3000];

/// Mounts by the key of their [`Pattern`], each in the order in which they were made.
type Groups = HashMap<u64, Vec<Entry>>;

/// Gives the leaks, or those groups of mounts that there was no time to tell from one.
pub async fn watch(engine: &Handle, deadline: Instant) -> Result<Vec<Draft>, Vec<Unchecked>> {
    let began = Instant::now();
    let mut suspects = suspects_among(&engine.last_table(|table| table.select(|_| true)));
    for time in SAMPLE_TIMES_MS.map(|milliseconds| began + Duration::from_millis(milliseconds)) {
        if suspects.is_empty() {
            break;
        }
        let Some(entries) = table_at(engine, time, deadline).await else {
            return Err(suspects.values().map(|mounts| undecided(mounts)).collect());
        };
        suspects = still_growing(&suspects, &entries);
    }
    let finding = |mounts: &Vec<Entry>| {
        leak::finding(&Pattern::of(&mounts[0].mount), mounts.len(), newest_targets(mounts), None)
    };
    Ok(suspects.values().map(finding).collect())
}

/// The patterns that have more mounts than a healthy node is expected to have.
fn suspects_among(entries: &[Entry]) -> Groups {
    let mut groups = by_pattern(entries);
    groups.retain(|_, mounts| mounts.len() >= Pattern::of(&mounts[0].mount).max_expected());
    groups
}

/// Those of the `suspects` that have grown and have kept their oldest mount, now that the table has these `entries`.
/// In a backlog the oldest would go first.
fn still_growing(suspects: &Groups, entries: &[Entry]) -> Groups {
    let mut groups = by_pattern(entries);
    groups.retain(|key, mounts| {
        suspects.get(key).is_some_and(|before| {
            mounts.len() > before.len() && mounts[0].mount.uid == before[0].mount.uid
        })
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
    mounts.iter().rev().take(Finding::MAX_LISTED).map(|entry| entry.mount.target.clone()).collect()
}

fn by_pattern(entries: &[Entry]) -> Groups {
    let mut groups = Groups::default();
    for entry in entries.iter().filter(|entry| !entry.covered) {
        groups.entry(Pattern::of(&entry.mount).key()).or_default().push(entry.clone());
    }
    groups
}

#[cfg(test)]
mod tests {
    use super::{Entry, still_growing, suspects_among};
    use crate::fixtures::table;

    /// A table with a mount in `directory` for each of the `numbers`.
    fn entries(directory: &str, numbers: Vec<u32>) -> Vec<Entry> {
        let line =
            |number| format!("{} 1 0:50 / {directory}/job{number} rw - tmpfs tmpfs rw", number + 2);
        table(&Vec::from_iter(numbers.into_iter().map(line))).select(|_| true)
    }

    #[test]
    fn a_leak_is_a_large_group_of_like_mounts_that_grows_and_keeps_its_oldest() {
        let all = Vec::from_iter;
        #[rustfmt::skip]
        let cases = [
            ("grows", "/run", 0..128, all(0..129), true),
            ("is small", "/run", 0..127, all(0..129), false),
            ("stays", "/run", 0..200, all(0..200), false),
            ("shrinks", "/run", 0..200, all(0..199), false),
            ("is a backlog", "/run", 0..200, all(1..300), false),
            ("grows, and loses its newest", "/run", 0..200, (0..199).chain(200..300).collect(), true),
            ("is as large as pods make it", "/kubelet/pods", 0..200, all(0..300), false),
            ("is larger than pods make it", "/kubelet/pods", 0..1024, all(0..1025), true),
        ];
        for (name, directory, before, after, is_leak) in cases {
            let suspects = suspects_among(&entries(directory, before.collect()));
            let leaks = still_growing(&suspects, &entries(directory, after));
            assert_eq!(leaks.len(), usize::from(is_leak), "{name}");
        }
    }
}
