//! The board of open alerts. Each alert is raised once and cleared once, however often a detector
//! sees its trouble.
//!
//! The [`Board`] holds the alerts of all detectors. Each detector keeps an [`Alerts`] of its own, which
//! finds its alerts on the board by their subject: the call, server or path that each is about.

use std::{collections::BTreeMap, hash::Hash, mem, sync::Arc};

use foldhash::HashMap;

use crate::{
    event::{Alert, AlertKind, Event, Facts, Level, Payload, Process},
    table::Dev,
};

/// While this many alerts are open, no further one is raised.
const MOST_OPEN: usize = 4096;

/// What a detector has to say when it raises an alert.
pub struct Finding {
    pub facts: Facts,
    pub process: Option<Arc<Process>>,
    /// What is wrong, and what to do next.
    pub message: String,
}

/// The I/O that detectors want done, since they may do none themselves.
#[derive(Default)]
pub struct Wishes {
    /// The table should get the fields that only filesystems can print, such as an NFS server's address.
    pub complete_table: bool,
    /// These filesystems should be asked for a sign of life.
    pub health_probes: Vec<Dev>,
}

struct Open {
    /// When the alert was raised, on the monotonic clock.
    raised: u64,
    event: Event,
}

#[derive(Default)]
pub struct Board {
    /// The open alerts by their ids, which puts the oldest first.
    open: BTreeMap<u64, Open>,
    latest_id: u64,
    /// The events that are waiting to be published.
    events: Vec<Event>,
    pub wishes: Wishes,
}

impl Board {
    /// The events that raised the open alerts, oldest first, with their ages as of `now`.
    pub fn open_alerts(&self, now: u64) -> Vec<Event> {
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
    fn as_of(&self, now: u64) -> Event {
        let mut event = self.event.clone();
        if let Payload::Alert { alert } = &mut event.body.payload {
            alert.facts.age_ns =
                alert.facts.age_ns.map(|age| age + now.saturating_sub(self.raised));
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
        now: u64,
        board: &mut Board,
        describe: impl FnOnce() -> Finding,
    ) {
        if self.is_open(&subject) || board.open.len() >= MOST_OPEN {
            return;
        }
        let Finding { facts, process, message } = describe();
        board.latest_id += 1;
        let alert = Box::new(Alert { id: board.latest_id.to_string(), kind: self.kind, facts });
        let event = Event::now(Payload::Alert { alert }).by(process).at_level(self.level, message);
        board.events.push(event.clone());
        board.open.insert(board.latest_id, Open { raised: now, event });
        self.ids.insert(subject, board.latest_id);
    }

    /// Brings the facts of an open alert up to date. `status` shows them, and so does the event that
    /// clears the alert.
    pub fn amend(&self, subject: &Subject, board: &mut Board, change: impl FnOnce(&mut Facts)) {
        let open = self.ids.get(subject).and_then(|id| board.open.get_mut(id));
        if let Some(Payload::Alert { alert }) = open.map(|open| &mut open.event.body.payload) {
            change(&mut alert.facts);
        }
    }

    /// Clears the alert of this subject, if it has one. `why` tells the operator why it is over.
    pub fn clear(&mut self, subject: &Subject, now: u64, board: &mut Board, why: &str) {
        if let Some(id) = self.ids.remove(subject) {
            clear(id, now, board, why);
        }
    }

    /// Clears each alert for which `is_over` is true. It is given the alert's subject, and for how long
    /// the alert has been open.
    pub fn clear_if(
        &mut self,
        now: u64,
        board: &mut Board,
        why: &str,
        is_over: impl Fn(&Subject, u64) -> bool,
    ) {
        let open_for = |id: &u64| board.open.get(id).map_or(0, |it| now.saturating_sub(it.raised));
        let ended = self.ids.extract_if(|subject, id| is_over(subject, open_for(id)));
        for id in ended.map(|(_, id)| id).collect::<Vec<u64>>() {
            clear(id, now, board, why);
        }
    }
}

fn clear(id: u64, now: u64, board: &mut Board, why: &str) {
    let Some(Event { body, .. }) = board.open.remove(&id).map(|open| open.as_of(now)) else {
        return;
    };
    if let Payload::Alert { alert } = body.payload {
        let message = format!("{} is over: {why}", alert.kind);
        let cleared = Event::now(Payload::AlertCleared { alert }).by(body.process);
        board.events.push(cleared.at_level(Level::Info, message));
    }
}
