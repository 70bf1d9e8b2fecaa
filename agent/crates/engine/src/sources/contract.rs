//! What a source must do, and the types that it exchanges with its caller, the table's keeper.

use std::time::{Duration, Instant};

use mountscope_bpf::probes::{MountState, Probes, Record};
use mountscope_model::table::{Cause, Table};

use super::{error::SourceError, touched::Touched};

/// The most time that one iteration of the event loop spends asking the kernel about changed mounts.
pub const REFRESH_TIME: Duration = Duration::from_millis(50);

/// A source that follows the kernel change by change, with the help of the probes.
///
/// In each iteration of the loop it is shown the batch of records with `preview`. It then gets the records
/// about mounts one by one with `apply`, mixed with calls of `touch`. The iteration ends with `settle`.
pub trait EventSource: Send {
    /// Reads the whole table afresh. Mounts that are still there must keep their uids.
    fn resync(&mut self, table: &mut Table, probes: &mut Probes) -> Result<(), SourceError>;

    /// Looks ahead at a whole batch of records, before they are handled one by one.
    fn preview(&mut self, _batch: &[Record], _table: &mut Table) {}

    /// Changes the table according to what a probe saw of one mount.
    fn apply(&mut self, state: &MountState, table: &mut Table);

    /// Notes that mounts may have changed in a way that no record reports, as by a remount.
    fn touch(&mut self, touched: Touched, cause: &Cause, table: &Table);

    /// Detaches the probes that the source owns. It is not used afterwards.
    fn detach_probes(&mut self) {}

    /// Does the work that the iteration has left, such as asking the kernel about the touched mounts.
    fn settle(
        &mut self,
        table: &mut Table,
        probes: &mut Probes,
        freshness: Option<Freshness>,
    ) -> Result<Progress, SourceError>;
}

/// What a waiting query needs of the table.
#[derive(Clone, Copy)]
pub struct Freshness {
    /// The table must show the effect of every call that returned before this time.
    pub asked: Instant,
    /// Whether the query also needs the fields that only a filesystem's own code can print, such as
    /// the options of its superblock.
    pub complete: bool,
}

/// What a source tells the keeper at the end of an iteration.
#[derive(Default)]
pub struct Progress {
    /// How many changes happened but could not be reported.
    pub lost: u64,
    /// Whether the kernel has dropped changes without counting them.
    pub overflowed: bool,
    /// How many mounts have come and gone, and still wait for a record that describes them.
    pub undescribed: u64,
    /// If the table may have missed a change and must be read afresh, this is the reason.
    pub resync: Option<&'static str>,
    /// If the table does not meet the query's [`Freshness`] yet, this is when the query must ask
    /// again.
    pub not_before: Option<Instant>,
    /// When the source needs its next iteration, even if no record arrives before then.
    pub next_iteration: Option<Instant>,
}

impl Progress {
    /// Says that the iteration's time ran out. The next iteration comes at once, and queries wait for it.
    pub(super) fn mark_unfinished(&mut self) {
        self.next_iteration = Some(Instant::now());
        self.not_before = self.not_before.max(self.next_iteration);
    }
}
