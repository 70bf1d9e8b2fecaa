//! Adds up the events that are left out on purpose, and writes the `lost` events that count them.
//!
//! A caller gets its first report soon, and later ones at growing intervals, so that the reports do not
//! become a flood themselves.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use foldhash::HashMap;
use mountscope_model::{
    event::{Event, Level, Lost, Payload, Process, Suppression, Text},
    units,
};

const FIRST_INTERVAL: Duration = Duration::from_secs(1);
const MAX_INTERVAL: Duration = Duration::from_secs(60);
/// Further callers share one sum, whose reports name nobody.
const MAX_CALLERS: usize = 64;

/// Which reports are wanted.
#[derive(Clone, Copy, Eq, PartialEq)]
pub enum Reports {
    Due,
    /// A stream is about to end, so no count may be held back.
    All,
}

struct Sum {
    process: Option<Arc<Process>>,
    /// Describes one of the events.
    example: String,
    count: u64,
    latest: Instant,
    due: Instant,
    interval: Duration,
}

/// The key is the reason for the suppression, with the uid and the name of the process.
#[derive(Default)]
pub struct SuppressedEvents(HashMap<(Suppression, Option<u32>, Option<Text>), Sum>);

impl SuppressedEvents {
    pub fn add(
        &mut self,
        why: Suppression,
        process: &Arc<Process>,
        count: u64,
        example: impl FnOnce() -> String,
        now: Instant,
    ) {
        let own = (why, process.uid, process.comm.clone());
        let has_room = self.0.len() < MAX_CALLERS || self.0.contains_key(&own);
        let sum = self.0.entry(if has_room { own } else { (why, None, None) }).or_insert(Sum {
            process: None,
            example: String::new(),
            count: 0,
            latest: now,
            due: now + FIRST_INTERVAL,
            interval: FIRST_INTERVAL,
        });
        if sum.count == 0 {
            (sum.process, sum.example) = (has_room.then(|| process.clone()), example());
        }
        (sum.count, sum.latest) = (sum.count + count, now);
    }

    pub fn take_reports(&mut self, which: Reports, now: Instant) -> Vec<Event> {
        let mut reports = Vec::new();
        self.0.retain(|&(why, ..), sum| {
            // Slow retries must not each end the sum, or each would get a report of its own.
            let pause =
                if why == Suppression::Repeats { 5 * FIRST_INTERVAL } else { FIRST_INTERVAL };
            let is_over = now - sum.latest >= pause;
            if sum.count > 0 && (is_over || now >= sum.due || which == Reports::All) {
                reports.push(sum.take_report(why));
                sum.interval = (sum.interval * 2).min(MAX_INTERVAL);
                sum.due = now + sum.interval;
            }
            !is_over
        });
        reports
    }
}

impl Sum {
    fn take_report(&mut self, why: Suppression) -> Event {
        let count = std::mem::take(&mut self.count);
        let who = self.process.as_ref().map_or("several callers".to_owned(), |process| {
            let user = process.uid.map(|uid| format!(" of uid {uid}")).unwrap_or_default();
            format!("{process}{user}")
        });
        let (level, reason) = match why {
            Suppression::Flood => (Level::Warn, "they come too fast: fix or stop that caller"),
            Suppression::Repeats => (Level::Info, "they repeat failures that have been logged"),
            Suppression::Container => {
                (Level::Info, "that container is busy: `--calls all` logs them")
            }
        };
        let message = format!(
            "{} by {who}, such as {}, had to be left out, because {reason}",
            units::counted(count, "event"),
            self.example
        );
        let r#where = <&str>::from(why).to_owned();
        let lost =
            Lost { count: Some(count), r#where, calls: None, first_seq: None, last_seq: None };
        Event::now(Payload::Lost { lost }).by(self.process.clone()).at_level(level, message)
    }
}

#[cfg(test)]
mod tests {
    use super::{Arc, Duration, Instant, Payload, Reports, SuppressedEvents, Suppression};

    #[test]
    fn an_hour_of_repeats_is_counted_exactly_in_about_one_report_a_minute() {
        let mut suppressed = SuppressedEvents::default();
        let start = Instant::now();
        let mut counts = Vec::new();
        for second in 0..3610 {
            let now = start + Duration::from_secs(second);
            if second < 3600 && second % 2 == 0 {
                suppressed.add(Suppression::Repeats, &Arc::default(), 3, String::new, now);
            }
            for report in suppressed.take_reports(Reports::Due, now) {
                let Payload::Lost { lost } = report.body.payload else { panic!() };
                counts.extend(lost.count);
            }
        }
        assert_eq!(counts.iter().sum::<u64>(), 5400);
        assert!((60..70).contains(&counts.len()) && suppressed.0.is_empty(), "{counts:?}");
    }
}
