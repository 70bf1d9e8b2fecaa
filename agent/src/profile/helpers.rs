//! The time that helpers such as `mount` ran, beside the time of the calls that they made.

use std::cmp::Reverse;

use super::{
    Record,
    bounded::{Groups, NAME_BYTES, Recent, add, clip},
    latency::Latency,
    report::{HelperRow, OTHERS},
};
use crate::event::{Helper, Text};

#[derive(Default)]
pub struct Helpers {
    /// Time in calls, by origin and pid, of what may turn out to be a helper.
    running: Recent<(u64, u32), u64, 8192>,
    ended: Groups<Text, (Latency, u64), 64>,
}

impl Helpers {
    /// Counts time in calls for the record's process.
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
        latency.record(helper.duration_ns, helper.exit_code != Some(0));
        add(sum, syscall_ns.min(helper.duration_ns));
        // `mount` runs `mount.nfs`, and waits for its calls too.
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
