//! Follows each finding from the alert that raises it to the event that clears it.

use std::collections::BTreeMap;

use mountscope_model::event::{Level, Text, Time};

use super::{
    EventType, Record,
    bounded::{NAME_BYTES, PATH_BYTES, clip},
    record::Alert,
    report::{Ending, FindingRow},
};

pub const MAX_FINDINGS: usize = 1000;
/// How many pods, claims and mounts of a finding are kept.
const MAX_NAMES: usize = 8;

#[derive(Default)]
pub struct Findings {
    /// By the node, and the alert's id or else its kind. Each has the origin of its alert.
    open: BTreeMap<(String, String), (u64, FindingRow)>,
    ended: Vec<FindingRow>,
    pub left_out: u64,
}

impl Findings {
    pub fn add(&mut self, record: &Record) {
        if record.ready.is_some() {
            let is_outlived = |(node, _): &(String, String),
                               (origin, _): &mut (u64, FindingRow)| {
                *node == record.node && *origin != record.origin()
            };
            let outlived = self.open.extract_if(.., is_outlived);
            self.ended
                .extend(outlived.map(|(_, (_, row))| row.ended(record.time, Ending::Restart)));
        }
        let Some(alert) = &record.alert else { return };
        let key = (record.node.clone(), alert.id.clone().unwrap_or_else(|| alert.kind.to_string()));
        let is_cleared = record.kind == EventType::AlertCleared;
        let row = match self.open.remove(&key) {
            Some((_, row)) => row,
            None if self.make_room(record) => row(record, alert),
            None => return self.left_out += u64::from(!is_cleared),
        };
        if is_cleared {
            self.ended.push(row.ended(record.time, Ending::Cleared));
        } else {
            self.open.insert(key, (record.origin(), row));
        }
    }

    /// Says whether there is room for a new finding. An alert takes that of a warning which has ended, and an error
    /// that of any finding which has.
    fn make_room(&mut self, record: &Record) -> bool {
        if self.open.len() + self.ended.len() < MAX_FINDINGS {
            return true;
        }
        let warning = self.ended.iter().position(|row| row.level != Level::Error);
        let any = (record.level == Some(Level::Error) && !self.ended.is_empty()).then_some(0);
        let Some(index) = warning.or(any).filter(|_| record.kind == EventType::Alert) else {
            return false;
        };
        self.ended.remove(index);
        self.left_out += 1;
        true
    }

    /// The errors come first, and among equals the earliest.
    pub fn into_rows(self) -> Vec<FindingRow> {
        let mut rows = self.ended;
        rows.extend(self.open.into_values().map(|(_, row)| row));
        rows.sort_by_key(|row| (row.level != Level::Error, row.since));
        rows
    }
}

impl FindingRow {
    fn ended(self, time: Time, ending: Ending) -> Self {
        Self { until: Some(time), ending: Some(ending), ..self }
    }
}

fn row(record: &Record, alert: &Alert) -> FindingRow {
    let kind = alert.finding.map_or_else(|| alert.kind.to_string(), |kind| kind.to_string());
    // The event that clears an alert is always at `info`.
    let level = record.level.filter(|level| *level != Level::Info);
    let usual_level = || Some(alert.finding?.level());
    let pods =
        alert.pods.as_deref().filter(|pods| !pods.is_empty()).unwrap_or(record.pod.as_slice());
    let targets =
        alert.targets.as_deref().filter(|all| !all.is_empty()).unwrap_or(alert.target.as_slice());
    FindingRow {
        node: record.node.clone(),
        kind,
        level: level.or_else(usual_level).unwrap_or(Level::Warn),
        since: Time(record.time.0.saturating_sub_unsigned(alert.age_ns.unwrap_or(0))),
        until: None,
        ending: None,
        message: record
            .message
            .as_ref()
            .map(|message| message[..message.floor_char_boundary(PATH_BYTES)].to_owned()),
        pods: names(pods),
        claims: names(alert.claims.as_deref().unwrap_or_default()),
        targets: targets
            .iter()
            .take(MAX_NAMES)
            .map(|target| clip(target, 2 * NAME_BYTES))
            .collect(),
    }
}

fn names(all: &[impl ToString]) -> Vec<Text> {
    all.iter().take(MAX_NAMES).map(|name| clip(&name.to_string().into(), NAME_BYTES)).collect()
}
