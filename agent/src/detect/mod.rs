//! Diagnosis: observations and a clock go in, and alerts come out. No I/O happens here.
//!
//! Each kind of trouble has a [`Detector`] in a file of its own, and a line in [`detectors`].

mod board;
mod detector;
mod filesystems;
mod helpers;
mod leak;
mod nfs;
mod pileup;
mod servers;
mod storm;
mod stuck;
mod timeouts;
#[cfg(test)]
mod trial;
mod unflushed;

use std::mem;

use self::{
    board::Board,
    detector::{Context, Detector},
    filesystems::SickFilesystems,
};
pub use self::{
    detector::{Connection, Observation, ProbeState, Protocol, Settings},
    pileup::{NEARLY_FULL, PILE},
};
use crate::{
    event::{Alert, AlertKind, Event, Health},
    sys::clock::Now,
    table::{Dev, Mount, Table},
};

/// Every detector. They are shown each observation in this order.
fn detectors() -> Vec<Box<dyn Detector>> {
    vec![
        Box::new(stuck::StuckCalls::new()),
        Box::new(helpers::Helpers::new()),
        Box::new(storm::Storms::new()),
        Box::new(pileup::Pileups::new()),
        Box::new(timeouts::Timeouts::default()),
        Box::new(nfs::SilentServers::new()),
        Box::new(servers::HungServers::new(Protocol::Fuse)),
        Box::new(servers::HungServers::new(Protocol::Smb)),
        Box::new(SickFilesystems::new(
            AlertKind::FilesystemFailed,
            &[Health::Failed, Health::ReadOnly],
        )),
        Box::new(SickFilesystems::new(AlertKind::FilesystemStalled, &[Health::Stalled])),
        Box::new(SickFilesystems::new(AlertKind::FuseDisconnected, &[Health::Disconnected])),
        Box::new(leak::Leaks::new()),
        Box::new(unflushed::UnflushedWrites::new()),
    ]
}

/// The detectors, and the board on which they keep their alerts.
pub struct Diagnosis {
    pub settings: Settings,
    detectors: Vec<Box<dyn Detector>>,
    board: Board,
}

impl Diagnosis {
    pub fn new(settings: Settings) -> Self {
        Self { settings, detectors: detectors(), board: Board::default() }
    }

    /// Shows an observation to every detector, and gives the events that they want published.
    pub fn observe(&mut self, seen: &Observation<'_>, table: &Table, now: Now) -> Vec<Event> {
        self.observe_early(seen, table, now);
        self.board.take_events()
    }

    /// As [`Self::observe`], for before the stream has begun. The events come with the next observation.
    pub fn observe_early(&mut self, seen: &Observation<'_>, table: &Table, now: Now) {
        let context = Context { now, table, settings: self.settings };
        for detector in &mut self.detectors {
            detector.observe(seen, &context, &mut self.board);
        }
    }

    /// Whether a detector has asked for the fields that only filesystems can print.
    pub fn take_wish_for_complete_table(&mut self) -> bool {
        mem::take(&mut self.board.wishes.complete_table)
    }

    /// The filesystems that detectors want asked for a sign of life.
    pub fn take_wishes_for_probes(&mut self) -> Vec<Dev> {
        mem::take(&mut self.board.wishes.health_probes)
    }

    /// The events that raised the open alerts, oldest first, with their ages as of `now`.
    pub fn open_alerts(&self, now: Now) -> Vec<Event> {
        self.board.open_alerts(now.monotonic)
    }

    /// The open alerts about the filesystem of `mount`, whether or not they list that mount.
    pub fn alerts_about(&self, mount: &Mount) -> impl Iterator<Item = &Alert> {
        self.detectors.iter().filter_map(|detector| self.board.alert(detector.alert_about(mount)?))
    }
}
