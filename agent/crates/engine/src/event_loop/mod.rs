//! The event loop: it takes the probes' records, and hands each to the part that needs it.
//!
//! The [`Tracer`] finishes calls, the [`Keeper`] keeps the table, the [`Detectors`] find faults and the
//! [`Publisher`] writes events. Those parts know nothing of each other. The rest of the program reaches
//! them only through a [`Handle`]. A command that finds no daemon runs an engine of its own.

mod assembly;
mod checks;
mod handle;
mod options;
mod pace;
mod setup;
mod symptom_probes;
mod table_changes;

use std::time::{Duration, Instant};

pub use assembly::SetupError;
pub use handle::{Fields, Handle, Subscription, View};
use mountscope_bpf::{
    kernel::Kernel,
    probes::{Losses, Probes, Record, calls::TracedCall},
};
use mountscope_model::{
    answers::Unchecked,
    errors::one_line,
    event::{CallId, Event, Payload, Resync},
    features::Features,
    table::Change,
};
use mountscope_sys::{clock::Now, procfs::Procfs};
pub use options::{Descendants, Options, ProbeFamily, RETURN_INSTANCES, Scope, SymptomDelays};
pub use symptom_probes::SymptomProbes;
pub use table_changes::TableChanges;
use tokio::sync::mpsc;

use self::{checks::Checks, pace::Pace};
use crate::{
    detect::{Detectors, Observation},
    findings::{AlertReport, News},
    publisher::{Publisher, Reports},
    sources::Freshness,
    table_keeper::{Keeper, Resynced},
    tracer::Tracer,
};

/// The longest that the loop sleeps.
const TICK: Duration = Duration::from_millis(500);
/// How soon to look again for a record that another CPU is still writing.
const RECORD_WAIT: Duration = Duration::from_millis(1);

struct Engine {
    tracer: Tracer,
    keeper: Keeper,
    detectors: Detectors,
    publisher: Publisher,
    features: Features,
    procfs: Procfs,
    kernel: Option<Kernel>,
    /// These wait here until the diagnosis takes them.
    symptom_probes: SymptomProbes,
    table_changes: TableChanges,
    /// Is sent each alert as it is raised.
    alert_follower: Option<mpsc::Sender<AlertReport>>,
    /// What the diagnosis has had to leave out, as of its latest look.
    unchecked: Vec<Unchecked>,
    checks: Checks,
    pace: Pace,
}

/// What is left to do after an iteration.
struct Iteration {
    /// The loop has more work at this time, even if nothing new happens.
    next: Instant,
    /// Set if the table is not yet good enough for the query that asked. It must ask again at this time.
    not_before: Option<Instant>,
}

impl Iteration {
    fn come_back_by(&mut self, time: Instant) {
        self.next = self.next.min(time);
    }

    fn hold_queries_until(&mut self, time: Option<Instant>) {
        self.not_before = self.not_before.max(time);
    }
}

impl Engine {
    /// Takes in everything that has happened so far. `freshness` is given if a query is waiting.
    fn iterate(&mut self, freshness: Option<Freshness>) -> Iteration {
        let now = Now::read();
        let mut records = Vec::new();
        let mut iteration = Iteration { next: Instant::now() + TICK, not_before: None };
        if let Some(probes) = &mut self.tracer.probes {
            let written = probes.written();
            records = probes.take_records(now);
            iteration.not_before =
                (!probes.has_read(written)).then(|| Instant::now() + RECORD_WAIT);
        }

        self.pace.note(&records);
        let lost_calls = self.tracer.probes.as_ref().map_or(0, |probes| probes.losses().calls);
        self.publisher.with_routine_work(|routine| routine.preview(&records, lost_calls));
        self.keeper.preview(&records);
        self.publish_changes(now);
        for record in records {
            self.take_in(record, now);
        }
        self.check_losses(freshness.is_some());
        self.settle(freshness, now, &mut iteration);
        self.resync_if_due(now, &mut iteration);
        if let Some((ended, next)) = self.tracer.check_teardowns(now) {
            self.publish_all(ended);
            iteration.come_back_by(next);
        }
        iteration.come_back_by(self.check_if_due(now));
        self.publisher.requesters.forget_ended_before(now.wall.into());
        // A query's iteration has taken the records that would have woken the loop, which wakes the sinks.
        if freshness.is_some() {
            self.wake_for_news();
        }
        iteration
    }

    fn take_in(&mut self, record: Record, now: Now) {
        match record {
            Record::Mount(state) => {
                self.keeper.apply(&state);
                // The first change is the record's own. The rest are mounts that it covers or uncovers.
                if let Some((change, Some(call))) = self.publish_change(now) {
                    self.tracer.calls.note_effect(call, &change.entry().mount);
                }
                self.publish_changes(now);
            }
            Record::Call(traced) => self.take_in_call(*traced, now),
            Record::Base(base) => self.tracer.calls.note_base(*base),
            Record::Return(returned) => {
                let event = self.tracer.returned(returned, now);
                self.publish_all(event);
            }
            Record::Report(report) => self.observe(&Observation::Reported(&report), now),
        }
    }

    fn take_in_call(&mut self, mut traced: TracedCall, now: Now) {
        let coverage = self.tracer.coverage;
        let calls = &mut self.tracer.calls;
        let at_home = traced.call.mnt_ns == coverage.home_ns;
        self.keeper.note_call(&traced, at_home, calls.is_unreported_move(&traced.call), now);
        if coverage.includes(traced.call.mnt_ns) {
            let table = self.keeper.table();
            let in_step = self.keeper.source().is_in_step();
            calls.locate(&mut traced, at_home.then_some(table), in_step);
            self.detectors.observe(&Observation::Call(&traced), table, now);
            // An alert is published after the call that has caused it.
            let event = calls.exited(traced, now);
            self.publish_all(event);
            self.publish_news();
        }
    }

    /// Takes in the calls that the probes have counted instead of reporting them.
    fn take_in_dropped_calls(&mut self, now: Now) {
        for dropped in
            self.tracer.probes.as_mut().map(Probes::take_dropped_calls).unwrap_or_default()
        {
            self.publisher.count_dropped(&dropped);
            self.observe(&Observation::Flood(&dropped), now);
        }
    }

    fn check_losses(&mut self, is_for_query: bool) {
        let probes = self.tracer.probes.as_mut();
        let losses = probes.map(|probes| probes.take_losses(is_for_query)).unwrap_or_default();
        if losses != Losses::default() {
            let count = losses.calls + losses.changes + losses.others;
            self.publisher.publish_loss(Some(count), losses.calls);
        }
        // A lost call counts too, because it may have been the only sign of a change of flags.
        if losses.calls + losses.changes > 0 {
            // What each call in flight is known to have mounted or unmounted may now be incomplete.
            self.tracer.calls.forget_effects();
            self.keeper.mark_stale("the probes' records were lost");
        }
    }

    fn settle(&mut self, freshness: Option<Freshness>, now: Now, iteration: &mut Iteration) {
        let progress = self.keeper.settle(self.tracer.probes.as_mut(), freshness);
        if progress.overflowed || progress.lost > 0 {
            self.publisher.publish_loss((!progress.overflowed).then_some(progress.lost), 0);
        }
        iteration.hold_queries_until(progress.not_before);
        iteration.come_back_by(progress.next_iteration.unwrap_or(iteration.next));
        self.publish_changes(now);
    }

    fn resync_if_due(&mut self, now: Now, iteration: &mut Iteration) {
        match self.keeper.resync_if_due(self.tracer.probes.as_mut()) {
            Some(Resynced::Done { reason }) => {
                // Records that came during the resync must be taken in before any query is answered.
                iteration.hold_queries_until(Some(Instant::now()));
                iteration.come_back_by(Instant::now());
                self.publisher.publish(Event::now(Payload::Resync { resync: Resync { reason } }));
                self.publish_changes(now);
            }
            Some(Resynced::SourceGivenUp { source, error }) => {
                let remedy = "restart the daemon once the cause has gone";
                self.features.off(&source.to_string(), one_line(&error), remedy);
            }
            Some(Resynced::Failed) | None => {}
        }
        if let Some(next) = self.keeper.next_resync() {
            iteration.hold_queries_until(Some(next));
            iteration.come_back_by(next);
        }
    }

    /// Publishes the oldest change to the table, and gives it with the call that made it.
    fn publish_change(&mut self, now: Now) -> Option<(Change, Option<CallId>)> {
        let (change, cause) = self.keeper.take_change(now)?;
        let call = cause.call;
        self.publisher.publish_change(&change, cause, now);
        self.table_changes.note(&change);
        let seen = match &change {
            Change::Added(entry) => {
                Observation::Mounted(&entry.mount, self.keeper.origin_of(entry.mount.uid))
            }
            Change::Removed(entry) => Observation::Unmounted(&entry.mount),
            Change::Changed { .. } => return Some((change, call)),
        };
        self.detectors.observe(&seen, self.keeper.table(), now);
        self.publish_news();
        Some((change, call))
    }

    fn publish_changes(&mut self, now: Now) {
        while self.publish_change(now).is_some() {}
    }

    /// Shows the detectors an observation, and publishes what they find.
    fn observe(&mut self, seen: &Observation<'_>, now: Now) {
        self.detectors.observe(seen, self.keeper.table(), now);
        self.publish_news();
    }

    /// Publishes the alerts that have been raised or cleared, and the detectors' other events.
    fn publish_news(&mut self) {
        for news in self.detectors.findings.take_news() {
            let event = match news {
                News::Event(event) => event,
                News::Cleared(alert, why) => {
                    alert.to_event(Some(why), &self.publisher.names.lock())
                }
                News::Raised(alert) => {
                    let names = self.publisher.names.lock();
                    if let Some(follower) = &self.alert_follower {
                        // One that does not fit is still seen among the open alerts.
                        let _ = follower.try_send(alert.to_report(&names));
                    }
                    alert.to_event(None, &names)
                }
            };
            self.publisher.publish(event);
        }
    }

    fn publish_all(&mut self, events: impl IntoIterator<Item = Event>) {
        events.into_iter().for_each(|event| self.publisher.publish(event));
    }

    /// Publishes everything that is still held back, and then ends every stream.
    fn finish(&mut self) {
        let freshness = Freshness { asked: Instant::now(), complete: false };
        let now = Now::read();
        self.iterate(Some(freshness));
        if let count @ 1.. = self.keeper.undescribed() {
            self.publisher.publish_loss(Some(count), 0);
        }
        let unfinished = self.tracer.calls.take_all(now);
        self.publish_all(unfinished);
        self.publisher.with_routine_work(|routine| routine.report_now());
        self.take_in_dropped_calls(now);
        self.check_optional_probes(now);
        self.observe(&Observation::End, now);
        self.publisher.report_suppressed(Reports::All);
        self.publisher.hub.close();
    }
}
