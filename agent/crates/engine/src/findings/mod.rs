//! The one set of open findings. `doctor`, `why`, `status`, the alerts, the metrics and Kubernetes Events are
//! all views of it. No I/O happens here.
//!
//! The detectors on the event loop open and end their findings one by one. The judges of the crate `diagnosis`
//! hand in all of theirs together. Either way a fault keeps its id and its start for as long as it lasts, and is
//! raised as an alert once and cleared once, however often it is seen.

mod draft;
mod fixes;
#[cfg(test)]
mod tests;
mod views;

use std::{collections::BTreeMap, mem};

pub use draft::{Affected, AffectedContainer, AlertPlan, Draft, Heading, Id, Sufferers};
pub use fixes::Offer;
pub(crate) use fixes::views_of;
use mountscope_model::event::{AlertKind, Event, Text, Time};
use mountscope_sys::clock::{Monotonic, Now};
pub use views::{AlertReport, FindingReport, Topic};

pub(crate) use self::views::AlertSnapshot;

/// While this many findings are open, no further one is opened.
pub const MAX_OPEN: usize = 4096;

#[derive(Clone, Copy, Eq, PartialEq)]
enum Author {
    Detector,
    Judge,
}

/// Which findings a view has.
#[derive(Clone, Copy, Eq, PartialEq)]
pub enum Shown {
    /// Those that the daemon reports unasked.
    Open,
    /// Those whose fault was there at the latest look, whatever the daemon's scope.
    Present,
}

struct Entry {
    draft: Draft,
    author: Author,
    since: Time,
    first_seen: Monotonic,
    last_seen: Monotonic,
    /// When its fault went, and why that is known.
    ended: Option<(Monotonic, &'static str)>,
}

impl Entry {
    fn began(&self) -> Monotonic {
        self.draft.began.unwrap_or(self.first_seen)
    }

    fn settles_at(&self) -> Monotonic {
        self.first_seen + self.draft.settles_after
    }

    fn is_settled(&self) -> bool {
        self.last_seen >= self.settles_at()
    }

    fn is_open(&self, now: Monotonic) -> bool {
        let lingers_for = self.draft.kind.properties().lingers_for;
        self.is_settled() && self.ended.is_none_or(|(ended, _)| now - ended < lingers_for)
    }

    /// The time at which the fault must still be seen for this alert to be raised.
    fn due(&self, plan: &AlertPlan) -> Option<Monotonic> {
        let after = plan.after.filter(|_| self.ended.is_none())?;
        Some((self.began() + after).max(self.settles_at()))
    }
}

struct RaisedAlert {
    kind: AlertKind,
    subject: Id,
    target: Option<Text>,
    time: Time,
    findings: Vec<Id>,
}

/// What is waiting to be published.
pub(crate) enum News {
    Event(Event),
    Raised(AlertSnapshot),
    Cleared(AlertSnapshot, &'static str),
}

#[derive(Default)]
pub struct Findings {
    entries: BTreeMap<Id, Entry>,
    /// The open alerts by their ids, which puts the oldest first.
    alerts: BTreeMap<u64, RaisedAlert>,
    latest_alert: u64,
    news: Vec<News>,
    next_due: Option<Monotonic>,
    has_lingering: bool,
}

impl Findings {
    /// Opens a detector's finding, and gives its id unless too many are open.
    pub(crate) fn open(&mut self, draft: Draft, now: Now) -> Option<Id> {
        let id = self.put(draft, Author::Detector, now);
        self.review(now);
        id
    }

    /// Brings a detector's finding up to date. The event that clears its alert shows that too.
    pub(crate) fn amend(&mut self, id: Id, change: impl FnOnce(&mut Draft)) {
        if let Some(entry) = self.entries.get_mut(&id) {
            change(&mut entry.draft);
        }
    }

    /// Ends a detector's finding. `why` tells the operator why it is over.
    pub(crate) fn end(&mut self, id: Id, why: &'static str, now: Now) {
        if let Some(entry) = self.entries.get_mut(&id) {
            entry.ended = Some((now.monotonic, why));
        }
        self.review(now);
    }

    /// Takes in all that the judges find now, and ends what they no longer find. Gives how many had to be left out.
    pub(crate) fn replace_judged(&mut self, mut drafts: Vec<Draft>, now: Now) -> usize {
        let found: foldhash::HashSet<Id> = drafts.iter().map(|draft| draft.id).collect();
        for (id, entry) in &mut self.entries {
            if entry.author == Author::Judge && entry.ended.is_none() && !found.contains(id) {
                entry.ended = Some((now.monotonic, views::why_over(entry.draft.kind)));
            }
        }
        // Any user can make faults in a namespace of their own, so those come last if there is no room for all.
        drafts.sort_by_key(|draft| (draft.affected.host_paths().next().is_none(), draft.kind));
        let left_out = drafts
            .into_iter()
            .map(|draft| self.put(draft, Author::Judge, now))
            .filter(Option::is_none)
            .count();
        self.review(now);
        left_out
    }

    /// Has an event published that is not an alert.
    pub(crate) fn report(&mut self, event: Event) {
        self.news.push(News::Event(event));
    }

    pub(crate) fn take_news(&mut self) -> Vec<News> {
        mem::take(&mut self.news)
    }

    /// Ends the findings that have lingered long enough.
    pub(crate) fn let_time_pass(&mut self, now: Now) {
        if self.has_lingering {
            self.review(now);
        }
    }

    /// When the judges must look again, for a fault to become a finding or an alert in time.
    pub(crate) fn next_due(&self) -> Option<Monotonic> {
        self.next_due
    }

    /// The faults that have been seen, and have not lasted long enough to be findings, each with when it will have.
    pub(crate) fn unsettled(&self) -> Vec<(Draft, Monotonic)> {
        let unsettled = self.entries.values().filter(|entry| !entry.is_settled());
        unsettled.map(|entry| (entry.draft.clone(), entry.settles_at())).collect()
    }

    pub(crate) fn drafts(&self) -> impl Iterator<Item = &Draft> {
        self.entries.values().map(|entry| &entry.draft)
    }

    /// The findings, each with its start.
    pub(crate) fn shown(
        &self,
        shown: Shown,
        now: Monotonic,
    ) -> impl Iterator<Item = (&Draft, Time)> {
        let is_shown = move |entry: &&Entry| match shown {
            Shown::Open => entry.is_open(now) && entry.draft.is_in_scope,
            Shown::Present => entry.is_settled() && entry.ended.is_none(),
        };
        self.entries.values().filter(is_shown).map(|entry| (&entry.draft, entry.since))
    }

    pub(crate) fn alert_kinds(&self) -> Vec<AlertKind> {
        self.alerts.values().map(|alert| alert.kind).collect()
    }

    /// The open alerts, oldest first.
    pub(crate) fn alerts(&self, now: Monotonic) -> Vec<AlertSnapshot> {
        self.alerts.iter().filter_map(|(id, alert)| self.snapshot(*id, alert, now)).collect()
    }

    fn put(&mut self, mut draft: Draft, author: Author, now: Now) -> Option<Id> {
        let id = draft.id;
        let seen = draft.seen.unwrap_or(now.monotonic);
        if let Some(entry) = self.entries.get_mut(&id) {
            // A detector has watched the fault happen, so it knows more of it than a judge.
            if author == Author::Detector || entry.author == Author::Judge {
                draft.is_in_scope |= entry.draft.is_in_scope;
                *entry = Entry {
                    draft,
                    author,
                    last_seen: seen.max(entry.last_seen),
                    ended: None,
                    ..*entry
                };
            }
        } else if self.entries.len() < MAX_OPEN {
            let since = now.wall_time_of(draft.began.unwrap_or(now.monotonic)).into();
            // A broken layer is a fault by itself, so one reading of it is enough.
            let first_seen = if draft.is_from_below { seen } else { now.monotonic };
            self.entries.insert(
                id,
                Entry { draft, author, since, first_seen, last_seen: seen, ended: None },
            );
        } else {
            return None;
        }
        Some(id)
    }

    /// Raises and clears alerts to match the findings, and forgets the findings that are over.
    fn review(&mut self, now: Now) {
        let mut planned = BTreeMap::<(AlertKind, Id), Vec<(&Entry, &AlertPlan)>>::new();
        for entry in self
            .entries
            .values()
            .filter(|entry| entry.is_open(now.monotonic) && entry.draft.is_in_scope)
        {
            for plan in &entry.draft.alerts {
                planned.entry((plan.kind, plan.subject)).or_default().push((entry, plan));
            }
        }
        let ids = |plans: &[(&Entry, &AlertPlan)]| {
            plans.iter().map(|(entry, _)| entry.draft.id).collect()
        };
        let mut news = Vec::new();
        let mut alerts = BTreeMap::new();
        for (id, alert) in mem::take(&mut self.alerts) {
            if let Some(plans) = planned.remove(&(alert.kind, alert.subject)) {
                alerts.insert(id, RaisedAlert { findings: ids(&plans), ..alert });
            } else if let Some(snapshot) = self.snapshot(id, &alert, now.monotonic) {
                let ended =
                    alert.findings.iter().find_map(|finding| self.entries.get(finding)?.ended);
                news.push(News::Cleared(
                    snapshot,
                    ended.map_or("that part of the fault has gone", |(_, why)| why),
                ));
            }
        }
        let unsettled =
            self.entries.values().filter(|entry| !entry.is_settled() && entry.ended.is_none());
        let mut times: Vec<Monotonic> = unsettled.map(Entry::settles_at).collect();
        for ((kind, subject), plans) in planned {
            if plans
                .iter()
                .any(|(entry, plan)| entry.due(plan).is_some_and(|due| due <= entry.last_seen))
            {
                self.latest_alert += 1;
                let target = plans[0].1.target.clone();
                let alert = RaisedAlert {
                    kind,
                    subject,
                    target,
                    time: now.wall.into(),
                    findings: ids(&plans),
                };
                news.extend(
                    self.snapshot(self.latest_alert, &alert, now.monotonic).map(News::Raised),
                );
                alerts.insert(self.latest_alert, alert);
            } else {
                times.extend(plans.iter().filter_map(|(entry, plan)| entry.due(plan)));
            }
        }
        self.alerts = alerts;
        self.news.append(&mut news);
        self.next_due = times.into_iter().min();
        self.entries.retain(|_, entry| entry.ended.is_none() || entry.is_open(now.monotonic));
        self.has_lingering = self.entries.values().any(|entry| entry.ended.is_some());
    }

    fn snapshot(&self, id: u64, alert: &RaisedAlert, now: Monotonic) -> Option<AlertSnapshot> {
        let mut entries: Vec<&Entry> =
            alert.findings.iter().filter_map(|id| self.entries.get(id)).collect();
        entries.sort_by(|first, second| {
            first.draft.affected.targets.first().cmp(&second.draft.affected.targets.first())
        });
        let began = entries.iter().map(|entry| entry.began()).min()?;
        let mut draft = entries
            .iter()
            .find(|entry| !entry.draft.affected.is_empty())
            .unwrap_or(&entries[0])
            .draft
            .clone();
        draft.affected = Affected::default();
        entries.iter().for_each(|entry| draft.affected.merge(entry.draft.affected.clone()));
        if let Some(target) = &alert.target {
            draft.affected = Affected::at_home(vec![target.clone()]);
            draft.facts.target = Some(target.clone());
        }
        Some(AlertSnapshot { id, kind: alert.kind, raised: alert.time, age: now - began, draft })
    }
}
