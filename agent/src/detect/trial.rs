//! Runs one detector in a unit test, with a clock that the test sets.

use super::{
    board::Board,
    detector::{Context, Detector, Observation, Settings},
};
use crate::{
    event::{Facts, Payload},
    sys::clock::Now,
    table::Table,
};

pub struct Trial<D> {
    pub detector: D,
    pub board: Board,
    pub table: Table,
    pub settings: Settings,
}

impl<D: Detector> Trial<D> {
    pub fn new(detector: D, settings: Settings) -> Self {
        Self { detector, board: Board::default(), table: Table::default(), settings }
    }

    /// Shows the detector an observation at the time `now`.
    pub fn show(&mut self, now: u64, seen: Observation<'_>) {
        let now = Now { monotonic: now, ..Now::read() };
        let context = Context { now, table: &self.table, settings: self.settings };
        self.detector.observe(&seen, &context, &mut self.board);
    }

    pub fn check(&mut self, now: u64) {
        self.show(now, Observation::Check(&[]));
    }

    /// The type of each event since the last look.
    pub fn take_types(&mut self) -> Vec<&'static str> {
        self.board.take_events().iter().map(|event| event.body.payload.name()).collect()
    }

    /// The type and the facts of each alert event since the last look.
    pub fn take_alerts(&mut self) -> Vec<(&'static str, Facts)> {
        let summarise = |payload: Payload| match (payload.name(), payload) {
            (name, Payload::Alert { alert } | Payload::AlertCleared { alert }) => {
                Some((name, alert.facts))
            }
            _ => None,
        };
        self.board.take_events().into_iter().filter_map(|it| summarise(it.body.payload)).collect()
    }
}
