//! Adds up how long helpers such as `mount` ran, and how much of that they spent in mount calls.
//! The difference is the helper's own overhead.

use std::cmp::Reverse;

use mountscope_model::event::{Helper, Text};

use super::{
    Record,
    bounded::{Groups, NAME_BYTES, Recent, add, clip},
    latency::{Latency, Outcome},
    report::{HelperRow, OTHERS},
};

#[derive(Default)]
pub struct Helpers {
    /// The time that each process which may be a helper has spent in calls, by [`Record::origin`]
    /// and pid. Only the event at its exit says for sure that a process was a helper.
    running: Recent<(u64, u32), u64, 8192>,
    /// For each helper's name, how long its runs took, and their total time in calls.
    ended: Groups<Text, (Latency, u64), 64>,
}

impl Helpers {
    /// Adds to the time that the record's process has spent in calls, if its name suggests a
    /// helper.
    pub fn credit(&mut self, record: &Record, syscall_ns: u64) {
        if let Some(process) = &record.process
            && let Some((pid, comm)) = process.pid.zip(process.comm.as_ref())
            && comm.windows(5).any(|word| word == b"mount")
        {
            add(self.running.entry((record.origin(), pid)), syscall_ns);
        }
    }

    pub fn add(&mut self, record: &Record, helper: &Helper) {
        let syscall_ns = helper.pid.map_or(0, |pid| self.running.take(&(record.origin(), pid)));
        let (latency, sum) = self.ended.entry(clip(&helper.name, NAME_BYTES));
        let outcome = match helper.exit_code {
            Some(0) => Outcome::Done,
            _ if helper.expected_failure => Outcome::RoutineFailure,
            _ => Outcome::Failure,
        };
        latency.record(helper.duration_ns, outcome);
        add(sum, syscall_ns.min(helper.duration_ns));
        // The record's process is the helper's parent, which may be a helper too: `mount` runs
        // `mount.nfs` and waits for it. So the parent is credited with the same time in calls.
        self.credit(record, syscall_ns);
    }

    pub fn into_rows(self) -> Vec<HelperRow> {
        let rows = self.ended.into_rows().map(|(name, (latency, syscall_ns))| HelperRow {
            name: name.unwrap_or(OTHERS.into()),
            latency: latency.summary(),
            syscall_ns,
        });
        let mut rows: Vec<HelperRow> = rows.collect();
        rows.sort_by_key(|row| Reverse(row.latency.total_ns));
        rows
    }
}
