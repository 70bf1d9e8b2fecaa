//! The table keeper: it owns the mount table and the source that feeds it.
//!
//! The keeper knows whether the table can be trusted. When the source may have missed a change, it
//! marks the table as stale and has it read afresh, which we call a resync. When a source keeps
//! failing, it replaces that source with `rescan`.

mod origins;
mod recent_mounts;

use std::{
    collections::VecDeque,
    sync::Arc,
    time::{Duration, Instant},
};

use mountscope_bpf::probes::{MountState, Probes, Record, calls::TracedCall};
use mountscope_model::{
    errors::one_line,
    event::TableSource,
    table::{Cause, Change, Dev, Mount, Table, Uid},
};
use mountscope_sys::clock::{Monotonic, Now};
use tokio::sync::Notify;

use self::{origins::Origins, recent_mounts::RecentMounts};
use crate::sources::{
    Freshness, Mountinfo, Progress, Rescan, Source, SourceError, Throttle, Touched, cpu_time,
};

/// A source is given up when this many resyncs in a row have failed.
const MAX_FAILED_RESYNCS: u32 = 3;
/// The limit is higher for resyncs that lost records, because heavy churn alone can spoil many.
const MAX_DISTURBED_RESYNCS: u32 = 100;
/// A failed resync is counted as this much work, so that the next one waits for a while.
const COST_OF_FAILURE: Duration = Duration::from_millis(125);
const MAX_DEPARTURES: usize = 1024;

pub struct Keeper {
    table: Table,
    source: Source,
    mountinfo: Mountinfo,
    /// Wakes the event loop. `rescan` needs it if it has to take over.
    wake: Arc<Notify>,
    origins: Origins,
    pub recent_mounts: RecentMounts,
    /// The last mounts of the filesystems that have left the table, oldest first, and when each did.
    /// A container may still have such a filesystem, and only this says where it came from.
    departures: VecDeque<(Arc<Mount>, Monotonic)>,
    /// No departure since this time is missing from that list.
    departures_from: Monotonic,
    /// Why the table is due to be read afresh, if it is.
    stale: Option<String>,
    resyncs: Throttle,
    /// How many resyncs since the last good one have failed, and how many were spoilt by lost records.
    failed_resyncs: u32,
    disturbed_resyncs: u32,
    undescribed: u64,
}

/// What became of a resync that was due.
pub enum Resynced {
    Done {
        reason: String,
    },
    /// It will be tried again.
    Failed,
    /// It has failed so often that `rescan` has taken this source's place, and will try next.
    SourceGivenUp {
        source: TableSource,
        error: SourceError,
    },
}

impl Keeper {
    /// `source` must have loaded `table` already.
    pub fn new(table: Table, source: Source, mountinfo: Mountinfo, wake: Arc<Notify>) -> Self {
        Self {
            table,
            source,
            mountinfo,
            wake,
            origins: Origins::default(),
            recent_mounts: RecentMounts::default(),
            departures: VecDeque::new(),
            departures_from: Now::read().monotonic,
            stale: None,
            // After each resync comes a pause of four times its cost, and of at least 50 ms.
            resyncs: Throttle::new(4, Duration::from_millis(50)),
            failed_resyncs: 0,
            disturbed_resyncs: 0,
            undescribed: 0,
        }
    }

    pub fn table(&self) -> &Table {
        &self.table
    }

    pub fn source(&self) -> &Source {
        &self.source
    }

    /// How often the daemon has read its own mountinfo.
    pub fn mountinfo_reads(&self) -> u64 {
        self.mountinfo.reads()
    }

    /// Who made a mount, and when. This is `None` for a mount that is older than the daemon.
    pub fn origin_of(&self, mount: Uid) -> Option<&Cause> {
        self.origins.of(mount)
    }

    /// Whether the table is known not to have had this filesystem at any time from `since` on.
    pub fn has_never_had(&self, dev: Dev, since: Monotonic) -> bool {
        self.departures_from < since
            && self.source.kind() != TableSource::Rescan
            && self.table.of_dev(dev).next().is_none()
            && self.departure_of(dev).is_none_or(|(_, when)| when < since)
    }

    pub fn departure_of(&self, dev: Dev) -> Option<(Arc<Mount>, Monotonic)> {
        self.departures.iter().rfind(|(mount, _)| mount.dev == dev).cloned()
    }

    pub fn departures_since(&self, since: Monotonic) -> Vec<Arc<Mount>> {
        let recent = self.departures.iter().rev().take_while(|(_, when)| *when >= since);
        recent.map(|(mount, _)| mount.clone()).collect()
    }

    /// How many mounts have come and gone, and are not reported yet for want of a description.
    pub fn undescribed(&self) -> u64 {
        self.undescribed
    }

    pub fn is_stale(&self) -> bool {
        self.stale.is_some()
    }

    /// Has the table read afresh as soon as its throttle allows. The first reason is the one reported.
    pub fn mark_stale(&mut self, reason: &str) {
        self.stale.get_or_insert_with(|| reason.to_owned());
    }

    /// Has the source ask the kernel about these mounts again, when it next settles.
    pub fn touch(&mut self, touched: Touched, cause: &Cause) {
        self.source.touch(touched, cause, &self.table);
    }

    /// Shows the source a whole batch of records, before they are handled one by one.
    pub fn preview(&mut self, batch: &[Record]) {
        self.source.preview(batch, &mut self.table);
    }

    pub fn apply(&mut self, state: &MountState) {
        self.source.apply(state, &mut self.table);
    }

    pub fn detach_probes(&mut self) {
        self.source.detach_probes();
    }

    /// Takes note of a call that has exited. Its arguments never change the table: they only tell the
    /// source which mounts to look at again. `is_unreported_move` says that the call moved a mount and
    /// that no record has reported the move.
    pub fn note_call(
        &mut self,
        traced: &TracedCall,
        at_home: bool,
        is_unreported_move: bool,
        now: Now,
    ) {
        let call = &traced.call;
        let in_step = self.source.is_in_step();
        let touched = Touched::by(traced, at_home, &self.table, in_step)
            .or((at_home && in_step && is_unreported_move).then_some(Touched::UnreportedMove));
        if let Some(touched) = touched {
            let cause = Cause {
                time: Some(now.wall_time_of(call.ended()).into()),
                call: Some(call.id),
                process: Some(traced.process.clone()),
            };
            self.touch(touched, &cause);
        }
        if at_home {
            self.origins.note_call(traced);
        }
    }

    /// Lets the source finish the work that this iteration's records have given it.
    pub fn settle(
        &mut self,
        probes: Option<&mut Probes>,
        freshness: Option<Freshness>,
    ) -> Progress {
        let progress =
            self.source.settle(&mut self.table, probes, freshness).unwrap_or_else(|error| {
                self.mark_stale(&one_line(&error));
                Progress::default()
            });
        self.undescribed = progress.undescribed;
        progress.resync.inspect(|reason| self.mark_stale(reason));
        progress
    }

    /// Takes the oldest change to the table that has not been published yet.
    pub fn take_change(&mut self, now: Now) -> Option<(Change, Cause)> {
        let (change, cause) = self.table.take_change()?;
        self.origins.note_change(&change, &cause, now);
        self.recent_mounts.note_change(&change, &cause, now);
        if let Change::Removed(entry) = &change
            && self.table.of_dev(entry.mount.dev).next().is_none()
        {
            if self.departures.len() >= MAX_DEPARTURES {
                self.departures_from =
                    self.departures.pop_front().map_or(now.monotonic, |(_, when)| when);
            }
            self.departures.push_back((entry.mount.clone(), now.monotonic));
        }
        Some((change, cause))
    }

    /// When the stale table may next be read afresh. This is `None` unless the table is stale.
    pub fn next_resync(&self) -> Option<Instant> {
        self.is_stale().then(|| self.resyncs.next())
    }

    /// Reads the table afresh, if it is stale and the throttle for resyncs allows that now.
    pub fn resync_if_due(&mut self, probes: Option<&mut Probes>) -> Option<Resynced> {
        let reason = self.stale.take_if(|_| self.resyncs.is_due())?;
        let (result, cost) = cpu_time(|| self.source.resync(&mut self.table, probes));
        self.resyncs.spend(cost);
        let Err(error) = result else {
            self.failed_resyncs = 0;
            self.disturbed_resyncs = 0;
            return Some(Resynced::Done { reason });
        };
        self.stale = Some(reason);
        if matches!(error, SourceError::Disturbed) {
            self.disturbed_resyncs += 1;
        } else {
            tracing::error!("cannot read the mount table afresh: {}", one_line(&error));
            self.resyncs.spend(COST_OF_FAILURE);
            self.failed_resyncs += 1;
        }
        let is_hopeless = self.failed_resyncs >= MAX_FAILED_RESYNCS
            || self.disturbed_resyncs >= MAX_DISTURBED_RESYNCS;
        // A source gives way to `rescan` even if the operator asked for it by name.
        let source = self.source.kind();
        if is_hopeless
            && source != TableSource::Rescan
            && let Ok(rescan) = Rescan::new(self.mountinfo.clone(), self.wake.clone())
        {
            self.source = Source::Rescan(rescan.into());
            return Some(Resynced::SourceGivenUp { source, error });
        }
        Some(Resynced::Failed)
    }
}
