//! Folds repeated drafts into series, and chooses which to write next. No I/O happens here.

use std::time::Duration;

use foldhash::{HashMap, HashSet};
use mountscope_engine::{findings::Topic, metrics::EventCounts};
use mountscope_model::{backoff::Backoff, event::Time};
use tokio::time::Instant;

use super::{
    budget::Budget,
    draft::{Draft, Subject},
};

/// The pause for a namespace in which a request has failed.
const NAMESPACE_BACKOFF: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(120));
/// The API server deletes an Event after an hour. That of an alert which stays open is renewed this often.
const RENEWAL_PERIOD: Duration = Duration::from_secs(30 * 60);
/// An Event that is still unwritten this long after its alert has ended is given up.
const MAX_AGE: Duration = Duration::from_secs(10 * 60);
const MAX_SERIES: usize = 4096;
/// Each kind of alert has room for this many series, even when the others have taken [`MAX_SERIES`].
const ROOM_FOR_EACH_KIND: usize = 64;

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
    /// Whether all that is left to write is that the alert is still open.
    is_renewal: bool,
    /// How many of its requests have failed in a row.
    failures: u32,
}

impl Series {
    fn is_waiting(&self) -> bool {
        self.written_count < self.count
    }
}

/// The pause of a namespace whose latest request has failed.
struct Pause {
    until: Instant,
    backoff: Backoff,
}

pub struct PendingEvents {
    series: HashMap<Subject, Series>,
    series_by_kind: HashMap<Topic, usize>,
    budget: Budget,
    refusing: HashMap<String, Pause>,
    latest_serial: u64,
    written: u64,
    dropped: u64,
}

impl PendingEvents {
    pub fn new(now: Instant) -> Self {
        Self {
            series: HashMap::default(),
            series_by_kind: HashMap::default(),
            budget: Budget::new(now),
            refusing: HashMap::default(),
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
        self.series_by_kind.clear();
        for subject in self.series.keys() {
            *self.series_by_kind.entry(subject.kind).or_default() += 1;
        }
        self.budget
            .forget_all_but(&self.series.values().map(|series| series.draft.alert).collect());
        let waiting = self.series.iter().filter(|(_, series)| series.is_waiting());
        let namespaces: HashSet<&String> =
            waiting.map(|(subject, _)| &subject.object.namespace).collect();
        self.refusing.retain(|namespace, _| namespaces.contains(namespace));
    }

    pub fn put(&mut self, draft: Draft, state: AlertState, now: Instant) {
        let is_open = state == AlertState::Open;
        let of_kind = self.series_by_kind.entry(draft.subject.kind).or_default();
        let is_full = self.series.len() >= MAX_SERIES && *of_kind >= ROOM_FOR_EACH_KIND;
        match self.series.get_mut(&draft.subject) {
            Some(series) => {
                if draft.alert > series.draft.alert {
                    series.last = draft.raised;
                    series.counted_at = now;
                    series.draft = draft;
                    series.is_renewal = false;
                    series.count += 1;
                } else if now - series.counted_at >= RENEWAL_PERIOD {
                    series.is_renewal |= !series.is_waiting();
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
                // What was refused in this namespace may have been another object, so a new one is tried at once.
                if let Some(pause) = self.refusing.get_mut(&draft.subject.object.namespace) {
                    pause.until = now;
                }
                *of_kind += 1;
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
                    is_renewal: false,
                    failures: 0,
                    draft,
                };
                self.series.insert(series.draft.subject.clone(), series);
            }
        }
    }

    /// Gives the most urgent request that the rate limit allows, if there is one, and counts it. Renewals come last.
    pub fn next(&mut self, now: Instant) -> Option<Write> {
        if self.budget.is_spent(now) {
            return None;
        }
        let is_plenty_left = self.budget.has_more_than_reserve(now);
        let may_go =
            |series: &&Series| match self.refusing.get(&series.draft.subject.object.namespace) {
                Some(pause) => pause.until <= now && is_plenty_left,
                None => is_plenty_left || !series.is_renewal && self.budget.is_news(&series.draft),
            };
        let waiting = self.series.values().filter(|series| series.is_waiting());
        let series = waiting.filter(may_go).min_by_key(|series| {
            let (kind, namespace, alert) = self.budget.shares(&series.draft);
            (series.is_renewal, kind, namespace, series.failures, alert, series.serial)
        })?;
        self.budget.spend(&series.draft, now);
        let &Series { serial, count, first, last, exists, is_open, .. } = series;
        let mut draft = series.draft.clone();
        if !is_open && matches!(draft.subject.kind, Topic::Alert(_)) {
            draft.note.push_str(" It had ended when this was written.");
        }
        // The name of an Event has at most 253 bytes, and each of its parts must end in a letter or a digit.
        let object = &draft.subject.object.name;
        let start = object[..object.floor_char_boundary(200)].trim_end_matches(['-', '.']);
        Some(Write { name: format!("{start}.{serial:x}"), draft, count, first, last, exists })
    }

    pub fn finish(&mut self, write: &Write, outcome: Outcome) {
        self.refusing.remove(&write.draft.subject.object.namespace);
        self.budget.count_answer(&write.draft);
        let Some(series) = self.series.get_mut(&write.draft.subject) else { return };
        series.failures = 0;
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

    /// Keeps a request that has failed for later, and lets its namespace pause while the others go on.
    pub fn refuse(&mut self, write: &Write, now: Instant) {
        let subject = &write.draft.subject;
        let first = Pause { until: now, backoff: NAMESPACE_BACKOFF };
        let pause = self.refusing.entry(subject.object.namespace.clone()).or_insert(first);
        pause.until = now + pause.backoff.next_delay();
        if let Some(series) = self.series.get_mut(subject) {
            series.failures = series.failures.saturating_add(1);
        }
    }

    pub fn is_any_refused(&self) -> bool {
        !self.refusing.is_empty()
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
    fn a_crowd_of_alerts_that_fills_the_queue_leaves_room_for_another_kind() {
        let now = Instant::now();
        let mut pending_events = PendingEvents::new(now);
        let mut open: Vec<Draft> = (0..5000).map(|pod| draft(pod as u64 / 50, pod)).collect();
        assert_eq!(review(&mut pending_events, &open, now).len(), 40);
        // The second is the same disk, which fails again.
        for (alert, count) in [(100, 1), (101, 2)] {
            let mut disk = draft(alert, 0);
            disk.subject.kind = super::Topic::Alert(AlertKind::FilesystemFailed);
            open.push(disk);
            let written = review(&mut pending_events, &open, now);
            assert_eq!(
                Vec::from_iter(written.iter().map(|write| (write.draft.alert, write.count))),
                [(alert, count)]
            );
        }
    }

    #[test]
    fn a_namespace_that_refuses_is_tried_ever_less_often_and_holds_up_no_other() {
        let start = Instant::now();
        let mut pending_events = PendingEvents::new(start);
        let mut open: Vec<Draft> = (0..530).map(|pod| draft(1, pod)).collect();
        open[..500]
            .iter_mut()
            .for_each(|draft| draft.subject.object.namespace = "strict".to_owned());
        open.iter().for_each(|draft| pending_events.put(draft.clone(), AlertState::Open, start));
        let mut refusals = 0;
        for now in (0..600).map(|second| start + Duration::from_secs(second)) {
            while let Some(write) = pending_events.next(now) {
                if write.draft.subject.object.namespace == "strict" {
                    pending_events.refuse(&write, now);
                    refusals += 1;
                } else {
                    pending_events.finish(&write, Outcome::Written);
                }
            }
            assert_eq!(pending_events.counts().written, 30);
        }
        assert!((10..15).contains(&refusals), "{refusals}");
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
