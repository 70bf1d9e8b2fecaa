//! Turns lines of events into the lines of a trace.

use std::collections::VecDeque;

use mountscope_model::event::{CallId, Pod, Text, Time};
use mountscope_profile::{Action, EventType, Joiner, Recent, Record};
use mountscope_terminal::output::{Format, Paint};

use super::{
    filter::{Filter, Subject},
    line::{Effects, Line},
};
use crate::cli::{describe, live};

const MAX_HELD: usize = 1024;
/// A call that has not come this many nanoseconds after its change is taken to be missing.
const MAX_CALL_DELAY_NS: i64 = 100_000_000;

#[derive(Default)]
pub struct Tracer {
    pub joiner: Joiner,
    filter: Filter,
    format: Format,
    paint: Paint,
    /// How many mounts each call has made and removed. The events for those changes arrive before
    /// the call's own, so they are counted here until it comes.
    effects: Recent<CallId, Effects, 4096>,
    named_pods: Recent<String, Option<Pod>, 1024>,
    /// Lines that are held back, each with its pod's uid, until it is known whether `--pod` names
    /// that pod. A pod's volumes are mounted before its name is known.
    held: VecDeque<(String, Vec<u8>)>,
    /// The current run of changes of one type that no traced call explains: the first of them, and
    /// how many there are. The whole run is shown as one line.
    unexplained: Option<(Record, u64)>,
    /// For each call that has not come yet: its first change, and how many it has made.
    awaiting_calls: VecDeque<(Record, u64)>,
    /// Whether the stream may lack the calls that succeeded quickly, as only a saved one can.
    pub may_lack_calls: bool,
    /// Whether a line says who is behind its process, which matters once that process has long gone.
    pub names_origins: bool,
    latest_call: Option<CallId>,
    latest_time: Time,
    /// The day of the previous line, once there has been one.
    day: Option<String>,
    has_header: bool,
    output: Vec<u8>,
}

impl Tracer {
    pub fn new(filter: Filter, format: Format, paint: Paint) -> Self {
        Self { filter, format, paint, ..Self::default() }
    }

    pub fn take_output(&mut self) -> Vec<u8> {
        self.end_run();
        self.take_finished_lines()
    }

    /// As [`Self::take_output`], but a run of changes that may go on is left for later.
    pub fn take_finished_lines(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.output)
    }

    pub fn add(&mut self, lines: &[u8]) {
        live::records(lines).for_each(|(line, record)| self.add_event(line, record));
    }

    pub fn add_event(&mut self, line: &[u8], mut record: Record) {
        if let Some(pod) = &mut record.pod {
            self.name(pod);
        }
        match &record.call {
            _ if self.format == Format::Text => self.add_record(record),
            Some(call) => self.offer(&Action::new(&record, call), None, || line.to_vec()),
            None if self.wants(&record) => self.write(line),
            None => {}
        }
    }

    /// Shows all that still waits for a later event, at the end of a saved stream.
    pub fn show_rest(&mut self) {
        self.show_changes_without_calls(|_| true);
        let unfinished = self.joiner.give_up(|_| true);
        self.show_unfinished(unfinished);
    }

    /// A filtered stream has changes without the calls that made them. Those are shown by themselves.
    fn show_changes_without_calls(&mut self, is_overdue: impl Fn(&Record) -> bool) {
        while let Some((first, count)) =
            self.awaiting_calls.pop_front_if(|(first, _)| is_overdue(first))
        {
            if self.wants(&first) {
                self.show_changes(&first, count);
            }
        }
    }

    /// Fills in the pod's name if an earlier event gave it. If this event is the first to give it,
    /// the lines that were held back for the pod are written or dropped.
    fn name(&mut self, pod: &mut Pod) {
        let known = self.named_pods.entry(pod.uid.clone());
        if pod.name.is_none() {
            return known.iter().for_each(|named| pod.clone_from(named));
        }
        if known.replace(pod.clone()).is_none() {
            for (uid, line) in std::mem::take(&mut self.held) {
                if uid != pod.uid {
                    self.held.push_back((uid, line));
                } else if self.filter.names(pod) {
                    self.write(&line);
                }
            }
        }
    }

    pub fn show_unfinished(&mut self, actions: Vec<Action>) {
        actions.iter().for_each(|action| self.show_action(action, Effects::default()));
    }

    fn wants(&self, record: &Record) -> bool {
        record.lost.is_some() || self.filter.passes(&Subject::of_record(record))
    }

    fn add_record(&mut self, record: Record) {
        self.latest_time = record.time;
        let is_full = self.awaiting_calls.len() >= MAX_HELD;
        self.show_changes_without_calls(|first| {
            is_full || record.time.0 - first.time.0 > MAX_CALL_DELAY_NS
        });
        if let Some(call) = &record.call {
            self.awaiting_calls.retain(|(first, _)| first.call_id != Some(call.id));
            self.latest_call = Some(call.id);
            let effects = self.effects.take(&call.id);
            if let Some(action) = self.joiner.push(&record, call) {
                self.show_action(&action, effects);
            }
        } else if let Some(call) = record.call_id {
            if let Some(path) = self.filter.matching_path(&record) {
                self.effects.entry(call).matching = Some(path);
            }
            match record.kind.known() {
                Some(EventType::MountAdded) => self.effects.entry(call).made += 1,
                Some(EventType::MountRemoved) => self.effects.entry(call).removed += 1,
                _ => return,
            }
            match self.awaiting_calls.iter_mut().rfind(|(first, _)| first.call_id == Some(call)) {
                Some((_, count)) => *count += 1,
                None if self.may_lack_calls && self.latest_call != Some(call) => {
                    self.awaiting_calls.push_back((record, 1));
                }
                None => {}
            }
        } else if self.wants(&record) {
            self.show_event(record);
        }
    }

    fn show_event(&mut self, record: Record) {
        if let Some(helper) = &record.helper {
            self.show(Line::helper(&record, helper));
        } else if record.mount.is_none() {
            Line::notice(&record).into_iter().for_each(|line| self.show(line));
        } else if let Some((_, count)) =
            self.unexplained.as_mut().filter(|(first, _)| first.kind == record.kind)
        {
            *count += 1;
        } else {
            self.end_run();
            self.unexplained = Some((record, 1));
        }
    }

    fn show_action(&mut self, action: &Action, effects: Effects) {
        let paint = self.paint;
        let names_origins = self.names_origins;
        self.offer(action, effects.matching.as_ref(), || {
            let mut line = Line::action(action, &effects);
            if names_origins {
                line = line.with_origin(action.process.as_ref(), action.requested_by.as_ref());
            }
            line.render(paint).into_bytes()
        });
    }

    fn show_changes(&mut self, first: &Record, count: u64) {
        let mut line = Line::changes(first, count);
        if self.names_origins {
            line = line.with_origin(first.process.as_ref(), first.requested_by.as_ref());
        }
        self.show(line);
    }

    /// Writes the action's line if it passes the filter. If that depends on a pod's name which is
    /// not yet known, the line is held back.
    fn offer(&mut self, action: &Action, changed: Option<&Text>, line: impl FnOnce() -> Vec<u8>) {
        let subject = Subject::of_action(action).also_on(changed);
        if self.filter.passes(&subject) {
            self.write(&line());
        } else if let Some(pod) = action.pod.as_ref().filter(|pod| pod.name.is_none())
            && self.filter.passes_whatever_its_pod(&subject)
        {
            if self.held.len() >= MAX_HELD {
                self.held.pop_front();
            }
            self.held.push_back((pod.uid.clone(), line()));
        }
    }

    fn end_run(&mut self) {
        if let Some((first, count)) = self.unexplained.take() {
            self.show_changes(&first, count);
        }
    }

    fn show(&mut self, line: Line) {
        self.write(line.render(self.paint).as_bytes());
    }

    fn write(&mut self, line: &[u8]) {
        self.end_run();
        if self.format == Format::Text && !std::mem::replace(&mut self.has_header, true) {
            self.output.extend(Line::header().render(self.paint).bytes());
        }
        // A line has only the time of day, which could be taken for today's.
        if self.names_origins && self.format == Format::Text {
            let day_of = |time| describe::date(time).get(..10).unwrap_or_default().to_owned();
            let day = day_of(self.latest_time);
            if self.day.replace(day.clone()).unwrap_or_else(|| day_of(Time::now())) != day {
                self.output.extend(format!("On {day}:\n").bytes());
            }
        }
        self.output.extend_from_slice(line);
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::{Filter, Format, Paint, Tracer};
    use mountscope_testing::streams::incident;

    #[derive(Parser)]
    struct Flags {
        #[command(flatten)]
        filter: Filter,
    }

    fn trace(flags: &str) -> String {
        let filter = Flags::parse_from(format!("trace {flags}").split_whitespace()).filter;
        let mut tracer = Tracer::new(filter, Format::Text, Paint::default());
        tracer.add(incident().as_bytes());
        tracer.show_rest();
        String::from_utf8(tracer.take_output()).unwrap()
    }

    #[test]
    fn every_action_is_one_line() {
        insta::assert_snapshot!(trace(""));
    }

    #[test]
    fn filters_look_at_whole_actions_and_let_loss_through() {
        let actions = |flags| {
            let text = trace(flags);
            let words = text.lines().skip(1).filter_map(|line| line.split_whitespace().nth(2));
            words.collect::<Vec<_>>().join(" ")
        };
        assert_eq!(actions("--type nfs --slower 1s"), "mount lost");
        assert_eq!(actions("--path /mnt/new"), "mount lost");
        assert_eq!(actions("--path /mnt/ne"), "lost");
        assert_eq!(actions("--failed --process kubelet"), "unmount unmount lost");
        assert_eq!(actions("--pid 40"), "bind lost");
        assert_eq!(actions("--pod shop/db-0"), "unmount unmount lost");
    }
}
