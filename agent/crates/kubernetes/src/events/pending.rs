//! Folds repeated drafts into series, and keeps the writing of Events within a rate limit. No I/O happens here.
//!
//! A dead server can concern every pod on every node at once. So a node has [`BURST`] requests, and earns
//! one more in each [`REFILL_PERIOD`]. The last [`RESERVE`] are kept for the first Events of an alert, so
//! that one wide outage does not hide the next fault.

use std::time::Duration;

use foldhash::HashMap;
use mountscope_engine::{findings::Topic, metrics::EventCounts};
use mountscope_model::event::Time;
use tokio::time::Instant;

use super::draft::{Draft, Subject};

const BURST: u32 = 50;
const RESERVE: u32 = 10;
const REFILL_PERIOD: Duration = Duration::from_secs(5);
/// The API server deletes an Event after an hour. That of an alert which stays open is renewed this often.
const RENEWAL_PERIOD: Duration = Duration::from_secs(30 * 60);
/// An Event that is still unwritten this long after its alert has ended is given up.
const MAX_AGE: Duration = Duration::from_secs(10 * 60);
const MAX_SERIES: usize = 4096;

/// A request that is to be sent.
pub struct Write {
    pub draft: Draft,
    /// The name of the Event.
    pub name: String,
    pub count: u32,
    pub first: Time,
    pub last: Time,
    /// Whether the Event has been created, so that only its series is to be changed.
    pub exists: bool,
}

/// What is known of the alert that a draft comes from.
#[derive(Clone, Copy, Eq, PartialEq)]
pub enum AlertState {
    /// It was raised since the last review, and may have ended by now.
    Raised,
    Open,
}

pub enum Outcome {
    Written,
    /// The API server has deleted the Event, so it must be created again.
    Expired,
    /// The API server will never take it.
    Rejected,
}

struct Series {
    /// The latest, whose alert has the highest id.
    draft: Draft,
    /// Says which series came first, and is part of the Event's name.
    serial: u64,
    count: u32,
    first: Time,
    last: Time,
    counted_at: Instant,
    seen_at: Instant,
    is_open: bool,
    /// The count that needs no more writing.
    written_count: u32,
    exists: bool,
}

impl Series {
    fn is_waiting(&self) -> bool {
        self.written_count < self.count
    }
}

pub struct PendingEvents {
    series: HashMap<Subject, Series>,
    /// How many requests each alert has had.
    requests: HashMap<u64, u32>,
    /// When the rate limit will allow a full burst again, if nothing more is sent.
    full_at: Instant,
    latest_serial: u64,
    written: u64,
    dropped: u64,
}

impl PendingEvents {
    pub fn new(now: Instant) -> Self {
        Self {
            series: HashMap::default(),
            requests: HashMap::default(),
            full_at: now,
            latest_serial: Time::now().as_serial_number(),
            written: 0,
            dropped: 0,
        }
    }

    /// Forgets what is long over. Each draft of an alert that is still open must then be put in again.
    pub fn begin_review(&mut self, now: Instant) {
        let is_full = self.series.len() >= MAX_SERIES;
        self.series.retain(|_, series| {
            let was_open = std::mem::take(&mut series.is_open);
            let age = now - series.seen_at;
            if !series.is_waiting() {
                return was_open || !is_full && age < RENEWAL_PERIOD;
            }
            let is_kept = was_open || age < MAX_AGE;
            self.dropped += u64::from(!is_kept);
            is_kept
        });
        let alerts: foldhash::HashSet<u64> =
            self.series.values().map(|series| series.draft.alert).collect();
        self.requests.retain(|alert, _| alerts.contains(alert));
    }

    pub fn put(&mut self, draft: Draft, state: AlertState, now: Instant) {
        let is_open = state == AlertState::Open;
        let is_full = self.series.len() >= MAX_SERIES;
        match self.series.get_mut(&draft.subject) {
            Some(series) => {
                if draft.alert > series.draft.alert {
                    series.last = draft.raised;
                    series.counted_at = now;
                    series.draft = draft;
                    series.count += 1;
                } else if now - series.counted_at >= RENEWAL_PERIOD {
                    series.last = Time::now();
                    series.counted_at = now;
                    series.count += 1;
                }
                series.seen_at = now;
                series.is_open |= is_open;
            }
            // The draft of an open alert comes again at each review, and must not be counted each time.
            None if is_full => self.dropped += u64::from(!is_open),
            None => {
                self.latest_serial += 1;
                let series = Series {
                    serial: self.latest_serial,
                    count: 1,
                    first: draft.raised,
                    last: draft.raised,
                    counted_at: now,
                    seen_at: now,
                    is_open,
                    written_count: 0,
                    exists: false,
                    draft,
                };
                self.series.insert(series.draft.subject.clone(), series);
            }
        }
    }

    /// Gives the most urgent request, if there is one and the rate limit allows it, and counts it. New
    /// Events come before repeats, and among them those of the alert that has had the fewest requests.
    pub fn next(&mut self, now: Instant) -> Option<Write> {
        let requests =
            |series: &Series| self.requests.get(&series.draft.alert).copied().unwrap_or(0);
        let waiting = self.series.values().filter(|series| series.is_waiting());
        let series =
            waiting.min_by_key(|series| (series.exists, requests(series), series.serial))?;
        let limit =
            if series.exists || requests(series) >= RESERVE { BURST - RESERVE } else { BURST };
        let full_at = self.full_at.max(now) + REFILL_PERIOD;
        if full_at > now + REFILL_PERIOD * limit {
            return None;
        }
        self.full_at = full_at;
        let &Series { serial, count, first, last, exists, is_open, .. } = series;
        let mut draft = series.draft.clone();
        if !is_open && matches!(draft.subject.kind, Topic::Alert(_)) {
            draft.note.push_str(" It had ended when this was written.");
        }
        *self.requests.entry(draft.alert).or_default() += 1;
        // The name of an Event has at most 253 bytes, and each of its parts must end in a letter or a digit.
        let object = &draft.subject.object.name;
        let start = object[..object.floor_char_boundary(200)].trim_end_matches(['-', '.']);
        Some(Write { name: format!("{start}.{serial:x}"), draft, count, first, last, exists })
    }

    pub fn finish(&mut self, write: &Write, outcome: Outcome) {
        let Some(series) = self.series.get_mut(&write.draft.subject) else { return };
        match outcome {
            Outcome::Written => {
                series.exists = true;
                series.written_count = write.count;
                self.written += 1;
            }
            Outcome::Expired => series.exists = false,
            Outcome::Rejected => {
                series.written_count = write.count;
                self.dropped += 1;
            }
        }
    }

    pub fn counts(&self) -> EventCounts {
        let waiting = self.series.values().filter(|series| series.is_waiting()).count();
        EventCounts { written: self.written, dropped: self.dropped, waiting }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::{AlertState, Draft, Instant, Outcome, PendingEvents, Subject, Time, Write};
    use crate::events::draft::Object;
    use mountscope_model::event::AlertKind;

    fn draft(alert: u64, pod: usize) -> Draft {
        let namespace = "shop".to_owned();
        let name = format!("web-{pod}");
        let uid = pod.to_string();
        let object = Object { api_version: "v1", kind: "Pod", namespace, name, uid };
        let subject = Subject {
            object,
            kind: super::Topic::Alert(AlertKind::NfsUnresponsive),
            volume: None,
            cause: String::new(),
        };
        Draft { subject, alert, raised: Time(0), note: "It hangs.".to_owned() }
    }

    /// Reviews these open alerts, and writes all that the rate limit allows.
    fn review(pending_events: &mut PendingEvents, open: &[Draft], now: Instant) -> Vec<Write> {
        pending_events.begin_review(now);
        open.iter().for_each(|draft| pending_events.put(draft.clone(), AlertState::Open, now));
        let write = || {
            let write = pending_events.next(now)?;
            pending_events.finish(&write, Outcome::Written);
            Some(write)
        };
        std::iter::from_fn(write).collect()
    }

    #[test]
    fn a_wide_outage_keeps_to_the_rate_limit_and_leaves_room_for_the_next_alert() {
        let start = Instant::now();
        let mut pending_events = PendingEvents::new(start);
        let at = |seconds| start + Duration::from_secs(seconds);
        let mut open: Vec<Draft> = (0..500).map(|pod| draft(1, pod)).collect();
        assert_eq!(review(&mut pending_events, &open, start).len(), 40);
        let later: usize =
            (1..=60).map(|second| review(&mut pending_events, &open, at(second)).len()).sum();
        assert_eq!(later, 12);

        open.extend((500..503).map(|pod| draft(2, pod)));
        let next: Vec<u64> = review(&mut pending_events, &open, at(60))
            .iter()
            .map(|write| write.draft.alert)
            .collect();
        assert_eq!(next, [2, 2, 2]);

        // Each pod of the outage has its Event in the end, and one that is never written is counted.
        (13..600).for_each(|period| drop(review(&mut pending_events, &open, at(period * 5))));
        assert!(pending_events.series.values().all(|series| series.exists));
        review(&mut pending_events, &[], at(3000));
        let waiting = pending_events.counts().waiting as u64;
        review(&mut pending_events, &[], at(3600));
        assert!(
            waiting > 0
                && (pending_events.counts().waiting, pending_events.counts().dropped)
                    == (0, waiting)
        );
    }

    #[test]
    fn repeats_and_renewals_are_one_series() {
        let start = Instant::now();
        let mut pending_events = PendingEvents::new(start);
        let at = |minutes: u64| start + Duration::from_secs(minutes * 60);
        let mut written = Vec::new();
        for (minute, alerts) in
            [(0, &[1][..]), (1, &[1]), (2, &[]), (3, &[2, 3]), (4, &[2, 3]), (33, &[3])]
        {
            let open: Vec<Draft> = alerts.iter().map(|alert| draft(*alert, 0)).collect();
            written.extend(review(&mut pending_events, &open, at(minute)));
        }
        let counts: Vec<_> = written.iter().map(|write| (write.count, write.exists)).collect();
        assert_eq!(counts, [(1, false), (3, true), (4, true)]);
        assert!(written.iter().all(|write| write.name == written[0].name));
    }

    #[test]
    fn an_event_that_is_written_after_its_alert_has_ended_says_so() {
        let now = Instant::now();
        let mut pending_events = PendingEvents::new(now);
        pending_events.put(draft(1, 0), AlertState::Open, now);
        assert_eq!(pending_events.next(now).unwrap().draft.note, "It hangs.");
        assert!(
            review(&mut pending_events, &[], now)[0]
                .draft
                .note
                .ends_with("ended when this was written.")
        );
    }
}
