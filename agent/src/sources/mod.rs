//! The ways of keeping the table equal to the kernel's. Only a source changes the table.

mod budget;
mod fanotify;
mod hooks;
mod printed;
mod rescan;
mod snapshot;
mod sweep;
mod touched;
mod uids;

use std::{
    io,
    time::{Duration, Instant},
};

pub use budget::{Budget, cpu_time};
pub use fanotify::Fanotify;
pub use hooks::Hooks;
use nix::errno::Errno;
pub use rescan::Rescan;
pub use snapshot::{Mountinfo, read_table};
pub use touched::{Touched, resolve_target};
pub use uids::Uids;

use crate::{
    event::TableSource,
    probes::{MountState, ProbeError, Probes, Record},
    table::{Cause, Table, mountinfo::LineError},
};

/// In a stack this high, asking about every mount would take quadratic time.
const PILE: usize = 64;

/// The most that one turn spends on looking again at changed mounts.
const REFRESH_TIME: Duration = Duration::from_millis(50);

#[derive(Debug, thiserror::Error)]
pub enum SourceError {
    #[error("cannot read mountinfo")]
    Read(#[from] io::Error),
    #[error("cannot parse a line of mountinfo")]
    Line(#[from] LineError),
    #[error("fanotify has no mount events here")]
    Fanotify(#[source] Errno),
    #[error("cannot ask the kernel about mounts by id")]
    Statmount(#[source] Errno),
    #[error("records were lost while the table was being read")]
    Disturbed,
    #[error("the paths of mount {0} are too long for the probes")]
    Undescribable(u32),
    #[error("the daemon's root directory is not a mount point")]
    NoRoot,
    #[error("{0}")]
    Disagrees(String),
    #[error("the self-test failed at {step}")]
    SelfTest {
        step: &'static str,
        #[source]
        cause: Box<SourceError>,
    },
    #[error(transparent)]
    Io(io::Error),
    #[error(transparent)]
    Probe(#[from] ProbeError),
}

/// A query that is waiting for the table.
#[derive(Clone, Copy)]
pub struct Demand {
    /// It must see every call that returned before this.
    pub asked: Instant,
    /// It wants the fields that only a filesystem can print, too.
    pub complete: bool,
}

/// How a source stands at the end of a turn.
#[derive(Default)]
pub struct Progress {
    /// Changes that happened but could not be reported.
    pub lost: u64,
    /// The kernel dropped changes, and did not count them.
    pub overflowed: bool,
    /// Why the table may have missed a change.
    pub resync: Option<&'static str>,
    /// The demand cannot be met before then.
    pub not_before: Option<Instant>,
    /// It has more to do then.
    pub next_turn: Option<Instant>,
}

impl Progress {
    /// The turn's time ran out. Queries wait for the next, which comes at once.
    fn mark_unfinished(&mut self) {
        self.next_turn = Some(Instant::now());
        self.not_before = self.not_before.max(self.next_turn);
    }
}

/// In each turn, a source sees a batch of the probes' records, and then settles.
pub trait Source: Send {
    fn kind(&self) -> TableSource;

    /// Whether, at a call's record, the table is as it was at that call's exit.
    fn is_in_step(&self) -> bool;

    /// Reads the whole table afresh.
    fn resync(&mut self, table: &mut Table, probes: Option<&mut Probes>)
    -> Result<(), SourceError>;

    /// A look at the whole batch, before its records come one by one.
    fn preview(&mut self, _batch: &[Record], _table: &mut Table) {}

    fn apply(&mut self, _state: &MountState, _table: &mut Table) {}

    /// A call changed mounts in a way that the kernel sends no notice of.
    fn touch(&mut self, touched: Touched, cause: &Cause, table: &Table);

    fn settle(
        &mut self,
        table: &mut Table,
        probes: Option<&mut Probes>,
        demand: Option<Demand>,
    ) -> Result<Progress, SourceError>;

    /// How many mounts have come and gone, and still wait for a description.
    fn undescribed(&self) -> u64 {
        0
    }
}
