//! Finds out what is missing from a stream, such as lost events, filtered calls and unreadable
//! lines, and writes the notes that warn a report's reader about it.

use mountscope_model::{
    event::{CallFilter, CallSource},
    units::counted,
};

use super::{
    Record,
    bounded::{Groups, add},
    saved::Tally,
};

#[derive(Default)]
pub struct Coverage {
    pub lost: u64,
    lost_uncounted: bool,
    only_notable: bool,
    only_home: bool,
    untraced: bool,
    /// For each run of a daemon, whether its `ready` event said which calls it logs.
    origins: Groups<u64, bool, 4096>,
    /// How many runs of a daemon have not said which calls they log.
    silent_origins: usize,
}

impl Coverage {
    pub fn add(&mut self, record: &Record) {
        if let Some(lost) = &record.lost {
            add(&mut self.lost, lost.count.unwrap_or(1));
            self.lost_uncounted |= lost.count.is_none();
        }
        let calls = record.ready.as_ref().and_then(|ready| ready.calls);
        let source = record.ready.as_ref().and_then(|ready| ready.call_source);
        self.only_notable |= calls == Some(CallFilter::Notable);
        self.only_home |= calls == Some(CallFilter::Home);
        self.untraced |= source == Some(CallSource::None);
        let origin = record.origin();
        if self.origins.existing(origin).is_none() {
            self.silent_origins += 1;
        }
        let said = self.origins.entry(origin);
        if calls.is_some() && !std::mem::replace(said, true) {
            self.silent_origins = self.silent_origins.saturating_sub(1);
        }
    }

    /// Whether the stream leaves calls out, or `None` if it lacks a `ready` event that would say.
    pub fn filtered(&self) -> Option<bool> {
        let filtered = self.only_notable || self.only_home;
        (filtered || self.silent_origins == 0).then_some(filtered)
    }

    pub fn notes(&self, input: Option<&Tally>) -> Vec<String> {
        let mut notes = Vec::new();
        if self.lost > 0 {
            let at_least = if self.lost_uncounted { "at least " } else { "" };
            let lost = counted(self.lost, "event");
            notes.push(format!("The stream lost {at_least}{lost}, so counts may be too low."));
        }
        let Some(input) = input else { return notes };
        let filter = match self.filtered() {
            Some(true) if self.only_notable => Some(
                "The stream was filtered (--calls notable): it has only failed and slow calls, \
                 so counts are too low and percentiles too high.",
            ),
            Some(true) => Some(
                "The stream was filtered (--calls home): it lacks routine calls, and has at most a sum of those that \
                 set up each container.",
            ),
            Some(false) => None,
            None => Some(
                "The stream may have been filtered: it lacks the `ready` event, which says which \
                 calls the daemon logs.",
            ),
        };
        notes.extend(filter.map(str::to_owned));
        if self.untraced {
            notes.push("A daemon that wrote this stream could not trace calls.".to_owned());
        }
        notes.extend(input.note());
        notes
    }
}
