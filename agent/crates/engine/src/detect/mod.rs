//! The detectors: observations and a clock go in, and alerts come out. No I/O happens here.
//!
//! Each kind of fault has a [`Detector`] in a file of its own, and a line in [`detectors`].

mod detector;
mod filesystems;
mod helpers;
mod leak;
mod nfs;
mod open_alerts;
mod pileup;
mod servers;
mod storm;
mod stuck;
#[cfg(test)]
mod test_harness;
mod timeouts;
mod unflushed;

use std::mem;

use mountscope_model::{
    event::{Alert, AlertKind, Event, Health},
    table::{Dev, Mount, Table},
};
use mountscope_sys::clock::Now;

pub use self::{
    detector::{CheckState, Observation, Protocol, ServerConnection, Settings},
    pileup::{MIN_STACK_HEIGHT, NEARLY_FULL},
    unflushed::UnflushedWrites,
};
use self::{
    detector::{Context, Detector},
    filesystems::SickFilesystems,
    open_alerts::OpenAlerts,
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
        Box::new(unflushed::WritesAtRisk::new()),
    ]
}

/// The detectors, and their open alerts.
pub struct Detectors {
    pub settings: Settings,
    detectors: Vec<Box<dyn Detector>>,
    open_alerts: OpenAlerts,
}

impl Detectors {
    pub fn new(settings: Settings) -> Self {
        Self { settings, detectors: detectors(), open_alerts: OpenAlerts::default() }
    }

    /// Shows an observation to every detector, and gives the events that they want published.
    pub fn observe(&mut self, seen: &Observation<'_>, table: &Table, now: Now) -> Vec<Event> {
        self.observe_early(seen, table, now);
        self.open_alerts.take_events()
    }

    /// As [`Self::observe`], for before the stream has begun. The events come with the next observation.
    pub fn observe_early(&mut self, seen: &Observation<'_>, table: &Table, now: Now) {
        let context = Context { now, table, settings: self.settings };
        for detector in &mut self.detectors {
            detector.observe(seen, &context, &mut self.open_alerts);
        }
    }

    /// Whether a detector has asked for the fields that only filesystems can print.
    pub fn take_request_for_complete_table(&mut self) -> bool {
        mem::take(&mut self.open_alerts.requests.complete_table)
    }

    /// The filesystems that detectors want a health check of.
    pub fn take_health_check_requests(&mut self) -> Vec<Dev> {
        mem::take(&mut self.open_alerts.requests.health_checks)
    }

    /// The events that raised the open alerts, oldest first, with their ages as of `now`.
    pub fn open_alerts(&self, now: Now) -> Vec<Event> {
        self.open_alerts.open_alerts(now.monotonic)
    }

    /// The open alerts about the filesystem of `mount`, whether or not they list that mount.
    pub fn alerts_about(&self, mount: &Mount) -> impl Iterator<Item = &Alert> {
        self.detectors
            .iter()
            .filter_map(|detector| self.open_alerts.alert(detector.alert_about(mount)?))
    }
}
