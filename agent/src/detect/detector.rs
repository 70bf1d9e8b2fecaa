//! What a detector is, and what it is shown.

use mountscope_abi::ServerState;

use super::board::Board;
use crate::{
    event::{NfsTimeout, Process, Text},
    probes::{CallInFlight, HelperExit, NfsServer, ShedCalls, TracedCall, Wait},
    sys::clock::Now,
    table::{Cause, Dev, Mount, Table},
    vitals::Condition,
};

/// One second in nanoseconds, which is the unit of every time and duration that a detector handles.
pub const SECOND: u64 = 1_000_000_000;
/// An alert about something that is over at once stays open this long, so that `status` and the metrics
/// show it.
pub const BRIEF_ALERT_LASTS: u64 = 10 * SECOND;
/// The most mounts, and the most processes, that one alert lists.
pub const MOST_NAMED: usize = 100;

/// Watches for one kind of trouble, and raises and clears its alerts on the [`Board`].
///
/// A detector runs on the event loop. It must therefore do no I/O, must be quick, and must bound
/// whatever it remembers. It takes the time from the [`Context`], so that a test can set the clock.
pub trait Detector: Send {
    /// Is called with every observation. A detector matches those that it needs and ignores the rest.
    fn observe(&mut self, seen: &Observation<'_>, context: &Context<'_>, board: &mut Board);

    /// The id of this detector's open alert about the filesystem of `mount`, if it has one.
    fn alert_about(&self, _mount: &Mount) -> Option<u64> {
        None
    }
}

/// Something that has happened, or that has been measured.
pub enum Observation<'a> {
    /// A mount syscall has exited.
    Call(&'a TracedCall),
    /// A caller's calls come so fast that the probes have only counted these.
    Flood(&'a ShedCalls),
    /// A mount is in the table, with who made it if that is known. At the start, each existing mount
    /// is shown in this way too.
    Mounted(&'a Mount, Option<&'a Cause>),
    /// A mount has left the table.
    Unmounted(&'a Mount),
    /// A mount helper, such as `umount` or `mount.nfs`, has exited.
    HelperExited(&'a HelperExit),
    /// A wait has taken the exit status of a helper.
    HelperReaped(&'a Wait),
    /// A wait for a helper has failed with ECHILD.
    HelperMissed(&'a Wait),
    NfsTimeout(&'a NfsTimeout),
    /// The regular check has come, which it does at least twice a second. A detector uses it to notice
    /// that time has passed. It brings the calls that have not returned, in the order of their ids.
    Check(&'a [CallInFlight]),
    /// What the probes know of each NFS server. This follows each check while NFS is traced.
    NfsServers {
        states: &'a [(NfsServer, ServerState)],
        /// Finds the processes that wait for a server. That is slow, so call it only for an alert.
        waiters_of: &'a dyn Fn(NfsServer) -> Vec<Process>,
    },
    /// The condition of each filesystem that is on a disk, is FUSE or is SMB. This follows each check.
    Filesystems(&'a [Condition]),
    /// The state of each connection to a FUSE or an SMB server. This follows each check.
    Connections(&'a [Connection]),
    /// The executor has unpublished a volume that it could not flush. The warning says why.
    Unflushed {
        target: &'a Text,
        warning: &'a str,
    },
    /// The daemon is stopping, so a detector must now report whatever it has held back.
    End,
}

/// One look at a filesystem's connection to its server.
pub struct Connection {
    pub dev: Dev,
    pub protocol: Protocol,
    /// How many requests wait for the server. The request of our own health probe is among them.
    pub waiting: u32,
    pub probe: ProbeState,
}

#[derive(Clone, Copy, Eq, PartialEq)]
pub enum Protocol {
    Fuse,
    Smb,
}

/// How our own health probe of a filesystem stands.
#[derive(Clone, Copy, Eq, PartialEq)]
pub enum ProbeState {
    /// None is under way.
    Idle,
    /// None is under way, and the latest ended with an error that says that the server does not work.
    Failed,
    /// One is under way, and is waiting for something other than the server, such as a CPU.
    Starting,
    Waiting {
        since: u64,
    },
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
    pub stuck_after: u64,
    /// The inode of the mount namespace that the table is of.
    pub home_ns: u32,
    /// Whether trouble that does not touch the home namespace is to be ignored.
    pub home_only: bool,
    /// The value of fs.mount-max, or zero if it could not be read.
    pub mount_max: u64,
}
