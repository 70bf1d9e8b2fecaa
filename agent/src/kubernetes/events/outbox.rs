//! Folds repeated notices into series, and keeps the writing of Events within a budget. No I/O happens here.
//!
//! A dead server can concern every pod on every node at once. So a node has [`BURST`] requests, and earns
//! one more in each [`REFILL_PERIOD`]. The last [`RESERVE`] are kept for the first Events of an alert, so
//! that one wide outage does not hide the next trouble.

use std::time::Duration;

use foldhash::HashMap;
use tokio::time::Instant;

use super::notice::{Notice, Subject};
use crate::{event::Time, metrics::EventCounts};

const BURST: u32 = 50;
const RESERVE: u32 = 10;
const REFILL_PERIOD: Duration = Duration::from_secs(5);
/// The API server deletes an Event after an hour. That of an alert which stays open is renewed this often.
const RENEWAL_PERIOD: Duration = Duration::from_secs(30 * 60);
/// An Event that is still unwritten this long after its alert has ended is given up.
const WORTH_TELLING_FOR: Duration = Duration::from_secs(10 * 60);
const MOST_SERIES: usize = 4096;

/// A request that is to be sent.
pub struct Write {
    pub notice: Notice,
    /// The name of the Event.
    pub name: String,
    pub count: u32,
    pub first: Time,
    pub last: Time,
    /// Whether the Event has been created, so that only its series is to be changed.
    pub exists: bool,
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
    notice: Notice,
    /// Says which series came first, and is part of the Event's name.
    serial: u64,
    count: u32,
    first: Time,
    last: Time,
    counted_at: Instant,
    seen_at: Instant,
    is_open: bool,
    /// The count that needs no more writing.
    settled: u32,
    exists: bool,
}

impl Series {
    fn is_waiting(&self) -> bool {
        self.settled < self.count
    }
}

pub struct Outbox {
    series: HashMap<Subject, Series>,
    /// How many requests each alert has had.
    spent: HashMap<u64, u32>,
    /// When the budget will be whole again if nothing more is sent.
    whole_at: Instant,
    latest_serial: u64,
    written: u64,
    dropped: u64,
}

impl Outbox {
    pub fn new(now: Instant) -> Self {
        Self {
            series: HashMap::default(),
            spent: HashMap::default(),
            whole_at: now,
            latest_serial: Time::now().as_serial_number(),
            written: 0,
            dropped: 0,
        }
    }

    /// Forgets what is long over. Each notice of an alert that is still open must then be put in again.
    pub fn begin_review(&mut self, now: Instant) {
        let is_crowded = self.series.len() >= MOST_SERIES;
        self.series.retain(|_, series| {
            let (was_open, age) = (std::mem::take(&mut series.is_open), now - series.seen_at);
            if !series.is_waiting() {
                return was_open || !is_crowded && age < RENEWAL_PERIOD;
            }
            self.dropped += u64::from(!was_open && age >= WORTH_TELLING_FOR);
            was_open || age < WORTH_TELLING_FOR
        });
        let alerts: foldhash::HashSet<u64> =
            self.series.values().map(|it| it.notice.alert).collect();
        self.spent.retain(|alert, _| alerts.contains(alert));
    }

    /// `is_open` is false for the notice that comes with the raising of an alert, which may have ended since.
    pub fn put(&mut self, notice: Notice, is_open: bool, now: Instant) {
        let is_full = self.series.len() >= MOST_SERIES;
        match self.series.get_mut(&notice.subject) {
            Some(series) => {
                if notice.alert > series.notice.alert {
                    (series.last, series.counted_at, series.notice) = (notice.raised, now, notice);
                    series.count += 1;
                } else if now - series.counted_at >= RENEWAL_PERIOD {
                    (series.last, series.counted_at) = (Time::now(), now);
                    series.count += 1;
                }
                (series.seen_at, series.is_open) = (now, series.is_open || is_open);
            }
            // The notice of an open alert comes again at each review, and must not be counted each time.
            None if is_full => self.dropped += u64::from(!is_open),
            None => {
                self.latest_serial += 1;
                let series = Series {
                    serial: self.latest_serial,
                    count: 1,
                    first: notice.raised,
                    last: notice.raised,
                    counted_at: now,
                    seen_at: now,
                    is_open,
                    settled: 0,
                    exists: false,
                    notice,
                };
                self.series.insert(series.notice.subject.clone(), series);
            }
        }
    }

    /// Takes the most urgent request out of the budget, if there is one and the budget allows it. New
    /// Events come before repeats, and among them those of the alert that has had the fewest requests.
    pub fn next(&mut self, now: Instant) -> Option<Write> {
        let spent = |series: &Series| self.spent.get(&series.notice.alert).copied().unwrap_or(0);
        let waiting = self.series.values().filter(|series| series.is_waiting());
        let series = waiting.min_by_key(|series| (series.exists, spent(series), series.serial))?;
        let limit = if series.exists || spent(series) >= RESERVE { BURST - RESERVE } else { BURST };
        let whole_at = self.whole_at.max(now) + REFILL_PERIOD;
        if whole_at > now + REFILL_PERIOD * limit {
            return None;
        }
        self.whole_at = whole_at;
        let &Series { serial, count, first, last, exists, is_open, .. } = series;
        let mut notice = series.notice.clone();
        if !is_open {
            notice.note.push_str(" It had ended when this was written.");
        }
        *self.spent.entry(notice.alert).or_default() += 1;
        // The name of an Event has at most 253 bytes, and each of its parts must end in a letter or a digit.
        let object = &notice.subject.object.name;
        let start = object[..object.floor_char_boundary(200)].trim_end_matches(['-', '.']);
        Some(Write { name: format!("{start}.{serial:x}"), notice, count, first, last, exists })
    }

    pub fn finish(&mut self, write: &Write, outcome: Outcome) {
        let Some(series) = self.series.get_mut(&write.notice.subject) else { return };
        match outcome {
            Outcome::Written => {
                (series.exists, series.settled) = (true, write.count);
                self.written += 1;
            }
            Outcome::Expired => series.exists = false,
            Outcome::Rejected => {
                series.settled = write.count;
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

    use super::{Instant, Notice, Outbox, Outcome, Subject, Time, Write};
    use crate::{event::AlertKind, kubernetes::events::notice::Object};

    fn notice(alert: u64, pod: usize) -> Notice {
        let (namespace, name, uid) = ("shop".to_owned(), format!("web-{pod}"), pod.to_string());
        let object = Object { api_version: "v1", kind: "Pod", namespace, name, uid };
        let subject = Subject {
            object,
            kind: AlertKind::NfsUnresponsive,
            volume: None,
            cause: String::new(),
        };
        Notice { subject, alert, raised: Time(0), note: "It hangs.".to_owned() }
    }

    /// Reviews these open alerts, and writes all that the budget allows.
    fn review(outbox: &mut Outbox, open: &[Notice], now: Instant) -> Vec<Write> {
        outbox.begin_review(now);
        open.iter().for_each(|notice| outbox.put(notice.clone(), true, now));
        let write = || {
            let write = outbox.next(now)?;
            outbox.finish(&write, Outcome::Written);
            Some(write)
        };
        std::iter::from_fn(write).collect()
    }

    #[test]
    fn a_wide_outage_keeps_to_the_budget_and_leaves_room_for_the_next_alert() {
        let start = Instant::now();
        let (mut outbox, at) = (Outbox::new(start), |seconds| start + Duration::from_secs(seconds));
        let mut open: Vec<Notice> = (0..500).map(|pod| notice(1, pod)).collect();
        assert_eq!(review(&mut outbox, &open, start).len(), 40);
        let later: usize =
            (1..=60).map(|second| review(&mut outbox, &open, at(second)).len()).sum();
        assert_eq!(later, 12);

        open.extend((500..503).map(|pod| notice(2, pod)));
        let next: Vec<u64> =
            review(&mut outbox, &open, at(60)).iter().map(|it| it.notice.alert).collect();
        assert_eq!(next, [2, 2, 2]);

        // Each pod of the outage has its Event in the end, and one that is never written is counted.
        (13..600).for_each(|period| drop(review(&mut outbox, &open, at(period * 5))));
        assert!(outbox.series.values().all(|series| series.exists));
        review(&mut outbox, &[], at(3000));
        let waiting = outbox.counts().waiting as u64;
        review(&mut outbox, &[], at(3600));
        assert!(waiting > 0 && (outbox.counts().waiting, outbox.counts().dropped) == (0, waiting));
    }

    #[test]
    fn repeats_and_renewals_are_one_series() {
        let start = Instant::now();
        let (mut outbox, at) =
            (Outbox::new(start), |minutes: u64| start + Duration::from_secs(minutes * 60));
        let mut written = Vec::new();
        for (minute, alerts) in
            [(0, &[1][..]), (1, &[1]), (2, &[]), (3, &[2, 3]), (4, &[2, 3]), (33, &[3])]
        {
            let open: Vec<Notice> = alerts.iter().map(|alert| notice(*alert, 0)).collect();
            written.extend(review(&mut outbox, &open, at(minute)));
        }
        let counts: Vec<_> = written.iter().map(|write| (write.count, write.exists)).collect();
        assert_eq!(counts, [(1, false), (3, true), (4, true)]);
        assert!(written.iter().all(|write| write.name == written[0].name));
    }

    #[test]
    fn an_event_that_is_written_after_its_alert_has_ended_says_so() {
        let now = Instant::now();
        let mut outbox = Outbox::new(now);
        outbox.put(notice(1, 0), true, now);
        assert_eq!(outbox.next(now).unwrap().notice.note, "It hangs.");
        assert!(
            review(&mut outbox, &[], now)[0].notice.note.ends_with("ended when this was written.")
        );
    }
}
