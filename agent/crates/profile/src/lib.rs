//! Turns a stream of events into a report on the latency of mounts.
//!
//! [`Joiner`] joins calls into [`Action`]s, and [`Profile`] adds those up into a [`Report`]. The
//! commands `trace` and `top` use some of the same parts. Memory use is bounded however long the stream is.
//!
//! This crate does no I/O, and must not know whether its events come from a daemon or from a file.

mod action;
mod action_totals;
mod bounded;
mod counters;
mod coverage;
mod findings;
mod helpers;
mod join;
mod latency;
mod record;
pub mod report;
pub mod saved;
mod starts;
mod table_cost;

pub use action::{Action, Kind};
pub use action_totals::Actions;
pub use bounded::Recent;
pub use join::Joiner;
pub use latency::{Buckets, EDGES_NS, HeatMap, Latency, Outcome, Summary};
use mountscope_model::{
    answers::{Counters, InFlight, Status},
    event::{FORMAT_VERSION, Text, Time},
    units::{count, counted},
};
pub use record::{EventType, Record, RecordedStep};
pub use report::{By, Report};

use self::{
    bounded::{Groups, PATH_BYTES, add, clip},
    counters::Nfs,
    coverage::Coverage,
    findings::{Findings, MAX_FINDINGS},
    helpers::Helpers,
    report::{AlertRow, OTHERS, ReaderRow, TableCost},
    saved::Tally,
    starts::Starts,
};

#[derive(Default)]
pub struct Profile {
    span: Option<(Time, Time)>,
    calls: u64,
    coverage: Coverage,
    findings: Findings,
    joiner: Joiner,
    actions: Actions,
    starts: Starts,
    helpers: Helpers,
    nfs: Nfs,
    nodes: Groups<String, (), 1000>,
    alerts: Groups<String, (u64, Option<Text>), 32>,
    readers: Vec<ReaderRow>,
    table_cost: Option<TableCost>,
    in_flight: Vec<InFlight>,
}

impl Profile {
    pub fn new(by: Option<By>) -> Self {
        Self { actions: Actions::new(by), ..Self::default() }
    }

    pub fn calls(&self) -> u64 {
        self.calls
    }

    /// Extends the report's period to include `time`, and adds `node` to its list of nodes.
    pub fn cover(&mut self, time: Time, node: &str) {
        let (start, end) = self.span.unwrap_or((time, time));
        self.span = Some((start.min(time), end.max(time)));
        if !node.is_empty() {
            self.nodes.entry(node.to_owned());
        }
    }

    /// Takes in the alerts that are open when a live profile begins, for which no event will come.
    pub fn add_open_alerts(&mut self, status: &Status) {
        for open in &status.alerts {
            let event = serde_json::json!({
                "v": FORMAT_VERSION, "type": "alert", "time": Time::now(), "node": status.node,
                "instance": status.instance, "message": open.message, "alert": open.alert,
            });
            Record::parse(event.to_string().as_bytes()).inspect(|record| self.findings.add(record));
        }
    }

    pub fn add(&mut self, record: &Record) {
        self.cover(record.time, &record.node);
        self.coverage.add(record);
        self.findings.add(record);
        if let Some(pod) = &record.pod {
            self.actions.learn_name(pod);
        }
        if let Some(call) = &record.call
            && !self.in_flight.iter().any(|late| late.id == call.id)
        {
            add(&mut self.calls, 1);
            self.helpers.credit(record, call.duration_ns);
            if let Some(action) = self
                .joiner
                .push(record, call)
                .and_then(|action| self.starts.add_action(record, action))
            {
                self.count(action);
            }
        }
        if let Some(action) =
            self.joiner.setup(record).and_then(|action| self.starts.add_action(record, action))
        {
            add(&mut self.calls, action.calls);
            self.count(action);
        }
        if record.kind == EventType::MountAdded
            && let Some(staging) = self.starts.note_mounted(record)
        {
            self.count(staging);
        }
        if let Some(step) = &record.step {
            self.starts.add_step(record, step);
            self.actions.charge_step(record, step.duration_ns);
        }
        if let Some(helper) = &record.helper {
            self.helpers.add(record, helper);
        }
        if let Some(timeout) = &record.nfs {
            self.nfs.add_timeout(timeout);
        }
        if let Some(alert) = record.alert.as_ref().filter(|_| record.kind == EventType::Alert) {
            let (count, first) = self.alerts.entry(alert.kind.to_string());
            *count += 1;
            let message = || Some(clip(&record.message.clone()?.into(), PATH_BYTES));
            *first = first.take().or_else(message);
        }
    }

    /// Ends a live profile, given the kernel's counters from the start and the end of the period.
    /// The calls in `in_flight` are reported as still in flight, even if their events arrive
    /// afterwards.
    pub fn close(&mut self, before: &Counters, after: &Counters, in_flight: Vec<InFlight>) {
        let (start, end) = self.span.unwrap_or_default();
        self.nfs.add_replies(before, after);
        let callers = table_cost::callers(before, after);
        self.readers = table_cost::readers(&callers, end.0.abs_diff(start.0));
        self.table_cost = table_cost::total(callers, after);
        self.in_flight = in_flight;
    }

    /// Adds an action to the sums. In a filtered stream no action counts as abandoned, because the
    /// filter may have dropped the calls that finished it.
    fn count(&mut self, mut action: Action) {
        action.abandoned &= self.coverage.filtered() != Some(true);
        self.actions.add(action);
    }

    /// Builds the report. `input` has the counts of lines from a saved stream, and is `None` for a
    /// live profile.
    pub fn finish(mut self, input: Option<Tally>) -> Report {
        for action in self.joiner.give_up(|_| true) {
            let pid = action.process.as_ref().and_then(|process| process.pid);
            // A sequence is not abandoned if its process is still in a call. That call is reported
            // as in flight instead.
            if !self.in_flight.iter().any(|call| call.process.pid == pid) {
                self.count(action);
            }
        }
        self.starts.take_unused().into_iter().for_each(|action| self.count(action));
        let (volume_steps, mut slowest_starts) = self.starts.finish();
        slowest_starts.iter_mut().for_each(|start| self.actions.name(&mut start.pod));
        let (start, end) = self.span.unwrap_or_default();
        let mut actions = self.actions;
        actions.heat.cover(start);
        actions.heat.cover(end);
        let mut notes = self.coverage.notes(input.as_ref());
        if actions.overflowed() {
            notes.push(format!("There were too many groups: the later ones are in {OTHERS}."));
        }
        if self.findings.left_out > 0 {
            notes.push(format!(
                "A report holds {} findings, so it lacks {}. Warnings that have ended go first.",
                count(MAX_FINDINGS as u64),
                counted(self.findings.left_out, "other"),
            ));
        }
        let named = |name: Option<String>| name.unwrap_or(OTHERS.to_owned());
        let alerts = self.alerts.into_rows().map(|(kind, (count, first_message))| AlertRow {
            kind: named(kind),
            count,
            first_message,
        });
        Report {
            start,
            end,
            nodes: self.nodes.into_rows().map(|(node, ())| named(node)).collect(),
            notes,
            lost: self.coverage.lost,
            filtered: if input.is_some() { self.coverage.filtered() } else { Some(false) },
            input,
            findings_left_out: self.findings.left_out,
            findings: self.findings.into_rows(),
            calls: self.calls,
            abandoned: actions.abandoned,
            total: actions.total.summary(),
            operations: actions.take_operations(),
            by: actions.by,
            groups: actions.take_groups(),
            failures: actions.take_failures(),
            slowest: actions.slowest,
            volume_steps,
            slowest_starts,
            in_flight: self.in_flight,
            helpers: self.helpers.into_rows(),
            alerts: alerts.collect(),
            nfs: self.nfs.into_rows(),
            readers: self.readers,
            table_cost: self.table_cost,
            bucket_edges_ns: &EDGES_NS,
            heat_map: actions.heat.into_map(),
        }
    }
}
