//! Keeps the daemon's mount table equal to the kernel's. Only a *source* changes the table.
//!
//! There are three sources, of which one is in use at a time. `fanotify` serves Linux 6.15 and
//! later, `hooks` serves older kernels, and `rescan` works without the probes. They share these
//! parts:
//!
//! - `contract` says what a source must do.
//! - `touched` works out which mounts a call may have changed.
//! - `reconciliation` asks the kernel about every mount, and `throttle` limits the CPU time of such work.
//! - `snapshot` reads mountinfo, and `printed` builds the same text from the kernel's raw values.
//! - `uids` names the mounts for which the kernel gives no unique id.

mod contract;
mod error;
mod fanotify;
mod hooks;
mod mountinfo_fields;
mod reconciliation;
mod rescan;
mod snapshot;
mod throttle;
mod touched;
mod uids;

use contract::EventSource;
pub use contract::{Freshness, Progress};
pub use error::SourceError;
pub use fanotify::Fanotify;
pub use hooks::Hooks;
use mountscope_bpf::probes::{MountState, Probes, Record};
use mountscope_model::{
    event::TableSource,
    table::{Cause, Table},
};
pub use rescan::Rescan;
pub use snapshot::{Mountinfo, read_table, table_from};
pub use throttle::{Throttle, cpu_time};
pub use touched::{Touched, resolve_target};
pub use uids::Uids;

/// The source that is in use. See [`EventSource`] for the meaning of its methods.
pub enum Source {
    Events {
        source: Box<dyn EventSource>,
        kind: TableSource,
        is_in_step: bool,
    },
    /// The last resort, which re-reads mountinfo. It needs no probes and takes no records.
    Rescan(Box<Rescan>),
}

impl From<Fanotify> for Source {
    fn from(source: Fanotify) -> Self {
        let kind = TableSource::Fanotify;
        let is_in_step = source.has_sightings();
        Self::Events { source: Box::new(source), kind, is_in_step }
    }
}

impl From<Hooks> for Source {
    fn from(source: Hooks) -> Self {
        Self::Events { source: Box::new(source), kind: TableSource::Hooks, is_in_step: true }
    }
}

impl Source {
    pub fn kind(&self) -> TableSource {
        if let Self::Events { kind, .. } = self { *kind } else { TableSource::Rescan }
    }

    /// Whether the source is *in step* with the calls, which means that changes to mounts come
    /// through the same ring buffer as calls. When the record of a call is handled, the table is
    /// then exactly as it was when that call exited.
    pub fn is_in_step(&self) -> bool {
        matches!(self, Self::Events { is_in_step: true, .. })
    }

    pub fn resync(
        &mut self,
        table: &mut Table,
        probes: Option<&mut Probes>,
    ) -> Result<(), SourceError> {
        match self {
            Self::Events { source, .. } => {
                source.resync(table, probes.ok_or(SourceError::NoProbes)?)
            }
            Self::Rescan(rescan) => rescan.resync(table),
        }
    }

    pub fn preview(&mut self, batch: &[Record], table: &mut Table) {
        if let Self::Events { source, .. } = self {
            source.preview(batch, table);
        }
    }

    pub fn apply(&mut self, state: &MountState, table: &mut Table) {
        if let Self::Events { source, .. } = self {
            source.apply(state, table);
        }
    }

    pub fn detach_probes(&mut self) {
        if let Self::Events { source, .. } = self {
            source.detach_probes();
        }
    }

    pub fn touch(&mut self, touched: Touched, cause: &Cause, table: &Table) {
        match self {
            Self::Events { source, .. } => source.touch(touched, cause, table),
            Self::Rescan(rescan) => rescan.note_change(),
        }
    }

    pub fn settle(
        &mut self,
        table: &mut Table,
        probes: Option<&mut Probes>,
        freshness: Option<Freshness>,
    ) -> Result<Progress, SourceError> {
        match self {
            Self::Events { source, .. } => {
                source.settle(table, probes.ok_or(SourceError::NoProbes)?, freshness)
            }
            Self::Rescan(rescan) => rescan.settle(table, freshness),
        }
    }
}
