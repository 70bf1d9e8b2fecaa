//! Runs one detector in a unit test, with a clock that the test sets.

use std::{sync::LazyLock, time::Duration};

use mountscope_model::{
    event::{Event, Facts, Payload},
    table::Table,
};
use mountscope_sys::clock::{Monotonic, Now};

use super::detector::{Context, Detector, Observation, Settings};
use crate::{
    findings::{Findings, News},
    workload::Names,
};

pub const SECOND: Duration = Duration::from_secs(1);

/// The instant at which the machine has been up for this long.
pub fn at(uptime: Duration) -> Monotonic {
    Monotonic::ZERO + uptime
}

pub struct Trial<D> {
    pub detector: D,
    pub findings: Findings,
    pub table: Table,
    pub settings: Settings,
}

impl<D: Detector> Trial<D> {
    pub fn new(detector: D, settings: Settings) -> Self {
        Self { detector, findings: Findings::default(), table: Table::default(), settings }
    }

    /// Shows the detector an observation when the machine has been up for `uptime`.
    pub fn show(&mut self, uptime: Duration, seen: Observation<'_>) {
        let now = Now { monotonic: at(uptime), ..Now::read() };
        let context = Context { now, table: &self.table, settings: self.settings };
        self.detector.observe(&seen, &context, &mut self.findings);
    }

    pub fn check(&mut self, uptime: Duration) {
        self.show(uptime, Observation::Check(&[]));
    }

    pub fn take_events(&mut self) -> Vec<Event> {
        static NAMES: LazyLock<Names> = LazyLock::new(|| Names::start("/no/such/directory".into()));
        let to_event = |news| match news {
            News::Event(event) => event,
            News::Raised(alert) => alert.to_event(None, &NAMES.lock()),
            News::Cleared(alert, why) => alert.to_event(Some(why), &NAMES.lock()),
        };
        self.findings.take_news().into_iter().map(to_event).collect()
    }

    /// The type of each event since the last look.
    pub fn take_types(&mut self) -> Vec<&'static str> {
        self.take_events().iter().map(|event| event.body.payload.name()).collect()
    }

    /// The type and the facts of each alert event since the last look.
    pub fn take_alerts(&mut self) -> Vec<(&'static str, Facts)> {
        let summarise = |payload: Payload| match (payload.name(), payload) {
            (name, Payload::Alert { alert } | Payload::AlertCleared { alert }) => {
                Some((name, alert.facts))
            }
            _ => None,
        };
        self.take_events().into_iter().filter_map(|event| summarise(event.body.payload)).collect()
    }
}
