//! Builds the report's account of what the size of the mount table has cost, from the probes' totals at
//! the start and the end of the period.

use std::{cmp::Reverse, collections::BTreeMap};

use mountscope_model::{
    answers::{Counters, Reader},
    event::Text,
};

use super::report::{CostRow, ReaderRow, TableCost};

/// What each program has spent during the period. Processes of the same name share a row, so that a
/// script which runs `findmnt` in a loop shows as one.
pub fn callers(before: &Counters, after: &Counters) -> Vec<CostRow> {
    let key = |reader: &Reader| (reader.process.pid, reader.process.comm.clone());
    let sums = |reader: &Reader| [reader.reads, reader.read_ns, reader.copies, reader.copy_ns];
    let mut earlier = BTreeMap::<_, [u64; 4]>::new();
    for reader in &before.readers {
        let pooled = earlier.entry(key(reader)).or_default();
        pooled.iter_mut().zip(sums(reader)).for_each(|(sum, more)| *sum = sum.saturating_add(more));
    }
    let mut rows = BTreeMap::<Option<Text>, CostRow>::new();
    for reader in &after.readers {
        // Processes outside the daemon's pid namespace have no pid, so several can share a key.
        // Their earlier sums are pooled, and each of those is subtracted only once.
        let mut spent = sums(reader);
        for (spent, credit) in spent.iter_mut().zip(earlier.entry(key(reader)).or_default()) {
            (*spent, *credit) = (spent.saturating_sub(*credit), credit.saturating_sub(*spent));
        }
        if spent != [0; 4] {
            let name = reader.process.comm.clone();
            let row = rows.entry(name.clone()).or_insert(CostRow { name, ..CostRow::default() });
            row.pid = reader.process.pid.filter(|_| row.processes == 0);
            row.processes += 1;
            let totals = [&mut row.reads, &mut row.read_ns, &mut row.copies, &mut row.copy_ns];
            totals.into_iter().zip(spent).for_each(|(sum, more)| *sum = sum.saturating_add(more));
        }
    }
    let mut rows: Vec<CostRow> = rows.into_values().collect();
    rows.sort_by_key(|row| Reverse(row.read_ns.saturating_add(row.copy_ns)));
    rows
}

/// Those of the callers that have read the table, the most frequent first.
pub fn readers(callers: &[CostRow], period_ns: u64) -> Vec<ReaderRow> {
    let rows = callers.iter().filter(|row| row.reads > 0).map(|row| ReaderRow {
        name: row.name.clone(),
        pid: row.pid,
        processes: row.processes,
        reads: row.reads,
        per_second: row.reads as f64 * 1e9 / period_ns.max(1) as f64,
    });
    let mut rows: Vec<ReaderRow> = rows.collect();
    rows.sort_by_key(|row| Reverse(row.reads));
    rows
}

/// This is `None` if the daemon is too old to have measured it.
pub fn total(callers: Vec<CostRow>, after: &Counters) -> Option<TableCost> {
    let groups = after.groups.clone()?;
    let sum = |of: fn(&CostRow) -> u64| callers.iter().map(of).fold(0, u64::saturating_add);
    Some(TableCost {
        mounts: groups.iter().map(|group| group.mounts).sum(),
        read_ns: sum(|row| row.read_ns),
        copy_ns: sum(|row| row.copy_ns),
        callers,
        groups,
    })
}
