//! The open alerts. Each alert is raised once and cleared once, however often a detector
//! sees its fault.
//!
//! The [`OpenAlerts`] holds the alerts of all detectors. Each detector keeps an [`Alerts`] of its own, which
//! finds its alerts in it by their subject: the call, server or path that each is about.

use std::{collections::BTreeMap, hash::Hash, mem, sync::Arc, time::Duration};

use foldhash::HashMap;
use mountscope_model::{
    event::{Alert, AlertKind, Event, Facts, Level, Payload, Process},
    table::Dev,
    units,
};
use mountscope_sys::clock::Monotonic;

/// While this many alerts are open, no further one is raised.
const MAX_OPEN: usize = 4096;

/// What a detector has to say when it raises an alert.
pub struct NewAlert {
    pub facts: Facts,
    pub process: Option<Arc<Process>>,
    /// What is wrong, and what to do next.
    pub message: String,
}

/// The I/O that detectors want done, since they may do none themselves.
#[derive(Default)]
pub struct Requests {
    /// The table should get the fields that only filesystems can print, such as an NFS server's address.
    pub complete_table: bool,
    /// These filesystems should get a health check.
    pub health_checks: Vec<Dev>,
}

struct Open {
    /// When the alert was raised.
    raised: Monotonic,
    event: Event,
}

#[derive(Default)]
pub struct OpenAlerts {
    /// The open alerts by their ids, which puts the oldest first.
    open: BTreeMap<u64, Open>,
    latest_id: u64,
    /// The events that are waiting to be published.
    events: Vec<Event>,
    pub requests: Requests,
}

impl OpenAlerts {
    /// The events that raised the open alerts, oldest first, with their ages as of `now`.
    pub fn open_alerts(&self, now: Monotonic) -> Vec<Event> {
        self.open.values().map(|open| open.as_of(now)).collect()
    }

    pub fn alert(&self, id: u64) -> Option<&Alert> {
        let Payload::Alert { alert } = &self.open.get(&id)?.event.body.payload else { return None };
        Some(alert)
    }

    /// Has an event published that is not an alert.
    pub fn report(&mut self, event: Event) {
        self.events.push(event);
    }

    pub fn take_events(&mut self) -> Vec<Event> {
        mem::take(&mut self.events)
    }
}

impl Open {
    fn as_of(&self, now: Monotonic) -> Event {
        let mut event = self.event.clone();
        if let Payload::Alert { alert } = &mut event.body.payload {
            alert.facts.age_ns =
                alert.facts.age_ns.map(|age| age + units::nanoseconds(now - self.raised));
        }
        event
    }
}

/// One detector's open alerts of one kind. A subject has one alert at a time.
pub struct Alerts<Subject> {
    kind: AlertKind,
    level: Level,
    ids: HashMap<Subject, u64>,
}

impl<Subject: Eq + Hash> Alerts<Subject> {
    pub fn new(kind: AlertKind, level: Level) -> Self {
        Self { kind, level, ids: HashMap::default() }
    }

    pub fn is_open(&self, subject: &Subject) -> bool {
        self.ids.contains_key(subject)
    }

    pub fn id_of(&self, subject: &Subject) -> Option<u64> {
        self.ids.get(subject).copied()
    }

    pub fn subjects(&self) -> impl Iterator<Item = &Subject> {
        self.ids.keys()
    }

    /// Raises an alert, unless its subject has one already. `describe` is called only if it is raised.
    pub fn raise(
        &mut self,
        subject: Subject,
        now: Monotonic,
        open_alerts: &mut OpenAlerts,
        describe: impl FnOnce() -> NewAlert,
    ) {
        if self.is_open(&subject) || open_alerts.open.len() >= MAX_OPEN {
            return;
        }
        let NewAlert { facts, process, message } = describe();
        open_alerts.latest_id += 1;
        let alert =
            Box::new(Alert { id: open_alerts.latest_id.to_string(), kind: self.kind, facts });
        let event = Event::now(Payload::Alert { alert }).by(process).at_level(self.level, message);
        open_alerts.events.push(event.clone());
        open_alerts.open.insert(open_alerts.latest_id, Open { raised: now, event });
        self.ids.insert(subject, open_alerts.latest_id);
    }

    /// Brings the facts of an open alert up to date. `status` shows them, and so does the event that
    /// clears the alert.
    pub fn amend(
        &self,
        subject: &Subject,
        open_alerts: &mut OpenAlerts,
        change: impl FnOnce(&mut Facts),
    ) {
        let open = self.ids.get(subject).and_then(|id| open_alerts.open.get_mut(id));
        if let Some(Payload::Alert { alert }) = open.map(|open| &mut open.event.body.payload) {
            change(&mut alert.facts);
        }
    }

    /// Clears the alert of this subject, if it has one. `why` tells the operator why it is over.
    pub fn clear(
        &mut self,
        subject: &Subject,
        now: Monotonic,
        open_alerts: &mut OpenAlerts,
        why: &str,
    ) {
        if let Some(id) = self.ids.remove(subject) {
            clear(id, now, open_alerts, why);
        }
    }

    /// Clears each alert for which `is_over` is true. It is given the alert's subject, and for how long
    /// the alert has been open.
    pub fn clear_if(
        &mut self,
        now: Monotonic,
        open_alerts: &mut OpenAlerts,
        why: &str,
        is_over: impl Fn(&Subject, Duration) -> bool,
    ) {
        let open_for =
            |id: &u64| open_alerts.open.get(id).map_or(Duration::ZERO, |open| now - open.raised);
        let ended = self.ids.extract_if(|subject, id| is_over(subject, open_for(id)));
        for id in ended.map(|(_, id)| id).collect::<Vec<u64>>() {
            clear(id, now, open_alerts, why);
        }
    }
}

fn clear(id: u64, now: Monotonic, open_alerts: &mut OpenAlerts, why: &str) {
    let Some(Event { body, .. }) = open_alerts.open.remove(&id).map(|open| open.as_of(now)) else {
        return;
    };
    if let Payload::Alert { alert } = body.payload {
        let message = format!("{} is over: {why}", alert.kind);
        let cleared = Event::now(Payload::AlertCleared { alert }).by(body.process);
        open_alerts.events.push(cleared.at_level(Level::Info, message));
    }
}
