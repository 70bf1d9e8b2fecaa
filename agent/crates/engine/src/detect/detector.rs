//! What a detector is, and what it is shown.

use std::time::Duration;

use mountscope_bpf::probes::{
    Measurement, Report,
    calls::{CallInFlight, DroppedCalls, TracedCall},
};
use mountscope_model::{
    event::Event,
    table::{Cause, Mount, Table},
};
use mountscope_sys::clock::Now;

use crate::findings::Findings;

/// A finding about something that is over at once stays open this long, so that `status` and the metrics
/// show it.
pub const BRIEF_FINDING_LASTS: Duration = Duration::from_secs(10);
/// The most mounts, and the most processes, that a detector keeps for one finding.
pub const MAX_NAMED: usize = 100;

/// Watches for one kind of fault, and opens and ends its findings.
///
/// A detector runs on the event loop. It must therefore do no I/O, must be quick, and must bound
/// whatever it remembers. It takes the time from the [`Context`], so that a test can set the clock.
pub trait Detector: Send {
    /// Is called with every observation. A detector matches those that it needs and ignores the rest.
    fn observe(&mut self, seen: &Observation<'_>, context: &Context<'_>, findings: &mut Findings);
}

/// Something that has happened, or that has been measured.
pub enum Observation<'a> {
    /// A mount syscall has exited.
    Call(&'a TracedCall),
    /// A caller's calls come so fast that the probes have only counted these.
    Flood(&'a DroppedCalls),
    /// A mount is in the table, with who made it if that is known. At the start, each existing mount
    /// is shown in this way too.
    Mounted(&'a Mount, Option<&'a Cause>),
    /// A mount has left the table.
    Unmounted(&'a Mount),
    /// A probe has reported something that is neither a call nor a change, such as the exit of a helper.
    Reported(&'a Report),
    /// The diagnosis has charged some errors to a mount, and made this `io.error` event of them.
    FileError(&'a Event),
    /// One of the executor's operations has changed its state, as this event says.
    Operation(&'a Event),
    /// The regular check has come, which it does at least twice a second. A detector uses it to notice
    /// that time has passed. It brings the calls that have not returned, in the order of their ids.
    Check(&'a [CallInFlight]),
    /// What one kind of probe has in its maps. This follows each check while that kind is attached.
    Measured(&'a Measurement<'a>),
    /// The daemon is stopping, so a detector must now report whatever it has held back.
    End,
}

/// What a detector may look at while it handles an observation.
pub struct Context<'a> {
    pub now: Now,
    pub table: &'a Table,
    pub settings: Settings,
}

#[derive(Clone, Copy, Default)]
pub struct Settings {
    /// The value of `--stuck-after`.
    pub stuck_after: Duration,
    /// The inode of the mount namespace that the table is of.
    pub home_ns: u32,
    /// The value of fs.mount-max, or zero if it could not be read.
    pub mount_max: u64,
}
