//! The open alerts. Each is raised once and cleared once, however often a detector says so.

use std::sync::Arc;

use foldhash::HashMap;

use crate::{
    event::{Alert, AlertKind, CallId, Event, Facts, Level, Payload, Process, Text},
    probes::NfsServer,
    table::Dev,
};

/// Beyond this, a further alert waits until one has cleared.
const MOST_OPEN: usize = 4096;

/// What an alert is about. One subject has one alert at a time.
#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub enum Subject {
    Call(CallId),
    Nfs(NfsServer),
    Fuse(Dev),
    Child { child: u64, exited: u64 },
    Retries(super::storm::Attempted),
    Stack(Text),
    Namespace(u32),
}

pub struct Finding {
    pub facts: Facts,
    pub process: Option<Arc<Process>>,
    /// What is wrong, and what to do next.
    pub message: String,
}

#[derive(Default)]
pub struct Board {
    /// With the time at which each was raised.
    open: HashMap<Subject, (u64, Event)>,
    raised: u64,
    events: Vec<Event>,
}

impl Board {
    pub fn is_open(&self, subject: &Subject) -> bool {
        self.open.contains_key(subject)
    }

    pub fn subjects(&self) -> impl Iterator<Item = &Subject> {
        self.open.keys()
    }

    /// Oldest first, with their ages as of `now`.
    pub fn open_alerts(&self, now: u64) -> Vec<Event> {
        let mut open: Vec<&(u64, Event)> = self.open.values().collect();
        open.sort_by_key(|(raised, _)| *raised);
        open.into_iter()
            .map(|(raised, event)| aged(event.clone(), now.saturating_sub(*raised)))
            .collect()
    }

    pub fn raise(&mut self, subject: Subject, now: u64, describe: impl FnOnce() -> Finding) {
        if self.is_open(&subject) || self.open.len() >= MOST_OPEN {
            return;
        }
        let (kind, level) = match subject {
            Subject::Call(_) => (AlertKind::CallStuck, Level::Error),
            Subject::Nfs(_) => (AlertKind::NfsUnresponsive, Level::Error),
            Subject::Fuse(_) => (AlertKind::FuseUnresponsive, Level::Error),
            Subject::Child { .. } => (AlertKind::ChildStolen, Level::Warn),
            Subject::Retries(_) => (AlertKind::RetryStorm, Level::Warn),
            Subject::Stack(_) | Subject::Namespace(_) => (AlertKind::MountPileup, Level::Warn),
        };
        let Finding { facts, process, message } = describe();
        self.raised += 1;
        let alert = Box::new(Alert { id: self.raised.to_string(), kind, facts });
        let event = Event::now(Payload::Alert { alert }).by(process).at_level(level, message);
        self.events.push(event.clone());
        self.open.insert(subject, (now, event));
    }

    /// Brings an open alert's facts up to date, for `status` and for when it is cleared.
    pub fn amend(&mut self, subject: &Subject, change: impl FnOnce(&mut Facts)) {
        if let Some(Payload::Alert { alert }) =
            self.open.get_mut(subject).map(|(_, event)| &mut event.body.payload)
        {
            change(&mut alert.facts);
        }
    }

    pub fn clear(&mut self, subject: &Subject, now: u64, why: &str) {
        let Some((raised, event)) = self.open.remove(subject) else { return };
        let event = aged(event, now.saturating_sub(raised));
        if let Payload::Alert { alert } = event.body.payload {
            let message = format!("{} is over: {why}", alert.kind);
            self.events.push(
                Event::now(Payload::AlertCleared { alert })
                    .by(event.body.process)
                    .at_level(Level::Info, message),
            );
        }
    }

    /// Clears each alert that is `over`, which is given its subject and how long it has been open.
    pub fn clear_if(&mut self, now: u64, why: &str, over: impl Fn(&Subject, u64) -> bool) {
        let ended: Vec<Subject> = self
            .open
            .iter()
            .filter(|(subject, (raised, _))| over(subject, now.saturating_sub(*raised)))
            .map(|(subject, _)| subject.clone())
            .collect();
        ended.iter().for_each(|subject| self.clear(subject, now, why));
    }

    pub fn take_events(&mut self) -> Vec<Event> {
        std::mem::take(&mut self.events)
    }

    /// The events so far, as (type, facts).
    #[cfg(test)]
    pub fn take_summary(&mut self) -> Vec<(&'static str, Facts)> {
        let summarise = |event: Event| match (event.body.payload.name(), event.body.payload) {
            (name, Payload::Alert { alert } | Payload::AlertCleared { alert }) => {
                (name, alert.facts)
            }
            _ => panic!("not an alert"),
        };
        self.take_events().into_iter().map(summarise).collect()
    }

    #[cfg(test)]
    pub fn take_types(&mut self) -> Vec<&'static str> {
        self.take_summary().into_iter().map(|(name, _)| name).collect()
    }
}

fn aged(mut event: Event, by: u64) -> Event {
    if let Payload::Alert { alert } = &mut event.body.payload {
        alert.facts.age_ns = alert.facts.age_ns.map(|age| age + by);
    }
    event
}
