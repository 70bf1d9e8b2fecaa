//! Runs one detector in a unit test, with a clock that the test sets.

use std::time::Duration;

use mountscope_model::{
    event::{Facts, Payload},
    table::Table,
};
use mountscope_sys::clock::{Monotonic, Now};

use super::{
    detector::{Context, Detector, Observation, Settings},
    open_alerts::OpenAlerts,
};

pub const SECOND: Duration = Duration::from_secs(1);

/// The instant at which the machine has been up for this long.
pub fn at(uptime: Duration) -> Monotonic {
    Monotonic::ZERO + uptime
}

pub struct Trial<D> {
    pub detector: D,
    pub open_alerts: OpenAlerts,
    pub table: Table,
    pub settings: Settings,
}

impl<D: Detector> Trial<D> {
    pub fn new(detector: D, settings: Settings) -> Self {
        Self { detector, open_alerts: OpenAlerts::default(), table: Table::default(), settings }
    }

    /// Shows the detector an observation when the machine has been up for `uptime`.
    pub fn show(&mut self, uptime: Duration, seen: Observation<'_>) {
        let now = Now { monotonic: at(uptime), ..Now::read() };
        let context = Context { now, table: &self.table, settings: self.settings };
        self.detector.observe(&seen, &context, &mut self.open_alerts);
    }

    pub fn check(&mut self, uptime: Duration) {
        self.show(uptime, Observation::Check(&[]));
    }

    /// The type of each event since the last look.
    pub fn take_types(&mut self) -> Vec<&'static str> {
        self.open_alerts.take_events().iter().map(|event| event.body.payload.name()).collect()
    }

    /// The type and the facts of each alert event since the last look.
    pub fn take_alerts(&mut self) -> Vec<(&'static str, Facts)> {
        let summarise = |payload: Payload| match (payload.name(), payload) {
            (name, Payload::Alert { alert } | Payload::AlertCleared { alert }) => {
                Some((name, alert.facts))
            }
            _ => None,
        };
        self.open_alerts
            .take_events()
            .into_iter()
            .filter_map(|event| summarise(event.body.payload))
            .collect()
    }
}
