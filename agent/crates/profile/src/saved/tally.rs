//! Counts what a saved stream held, and says what had to be skipped.

use mountscope_model::units::{count, counted};
use serde::Serialize;

use super::MAX_EVENT_BYTES;

/// How many events a saved stream had, and how many of its lines were skipped for which reason. A JSON value that is
/// laid out over several lines counts as one.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Tally {
    pub events: u64,
    /// The sum of the next four. Blank lines are not counted.
    pub skipped: u64,
    pub not_events: u64,
    pub unreadable: u64,
    pub too_long: u64,
    /// The entries of a journal whose message `journalctl -o json` has replaced with null.
    pub emptied: u64,
    /// What is wrong with the first event that is valid JSON and cannot be read.
    #[serde(skip)]
    pub first_problem: Option<String>,
}

#[derive(Clone, Copy)]
pub enum Reason {
    NotAnEvent,
    Unreadable,
    TooLong,
    Emptied,
}

impl Tally {
    pub(super) fn skip(&mut self, reason: Reason) {
        self.skipped += 1;
        *match reason {
            Reason::NotAnEvent => &mut self.not_events,
            Reason::Unreadable => &mut self.unreadable,
            Reason::TooLong => &mut self.too_long,
            Reason::Emptied => &mut self.emptied,
        } += 1;
    }

    /// A sentence on the skipped lines, if there are any.
    pub fn note(&self) -> Option<String> {
        let limit = format!("longer than {} KiB", MAX_EVENT_BYTES / 1024);
        let reasons = [
            (self.not_events, "with no event"),
            (self.unreadable, "cut short or not understood"),
            (self.too_long, &limit),
            (
                self.emptied,
                "that journalctl has emptied, as it does from 4 KiB on unless it is given `--all`",
            ),
        ];
        let reasons = reasons.iter().filter(|(lines, _)| *lines > 0);
        let reasons =
            Vec::from_iter(reasons.map(|(lines, why)| format!("{} {why}", count(*lines))));
        (self.skipped > 0)
            .then(|| format!("Skipped {}: {}.", counted(self.skipped, "line"), reasons.join(", ")))
    }
}
