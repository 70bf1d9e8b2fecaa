//! Turns lines of events into the lines of a trace.

use std::collections::{BTreeMap, VecDeque};

use mountscope_model::event::{CallId, Pod, Text, Time};
use mountscope_profile::{Action, EventType, Joiner, Recent, Record};
use mountscope_terminal::output::Format;

use super::{
    filter::{Filter, Subject},
    headings::Headings,
    line::{Effects, Layout, Line},
};
use crate::cli::live;

const MAX_HELD: usize = 1024;
/// A call that has not come this many nanoseconds after its change is taken to be missing.
const MAX_CALL_DELAY_NS: i64 = 100_000_000;

/// A call, with [`Record::origin`], since two nodes can give the same id.
type CallKey = (u64, CallId);
/// A line as it is printed, and its time.
type Printed = (Time, Vec<u8>);

#[derive(Default)]
pub struct Tracer {
    pub joiner: Joiner,
    filter: Filter,
    pub format: Format,
    layout: Layout,
    /// JSON has none.
    headings: Option<Headings>,
    /// How many mounts each call has made and removed. The events for those changes arrive before
    /// the call's own, so they are counted here until it comes.
    effects: Recent<CallKey, Effects, 4096>,
    named_pods: Recent<String, Option<Pod>, 1024>,
    /// Lines that are held back, each with its pod's uid, until it is known whether `--pod` names
    /// that pod. A pod's volumes are mounted before its name is known.
    held: VecDeque<(String, Printed)>,
    /// For each node, the current run of changes of one type that no traced call explains: the first of
    /// them, and how many there are. The whole run is shown as one line.
    unexplained: BTreeMap<String, (Record, u64)>,
    /// For each call that has not come yet: its first change, and how many it has made.
    awaiting_calls: VecDeque<(Record, u64)>,
    /// Whether the stream may lack the calls that succeeded quickly, as only a saved one can.
    pub may_lack_calls: bool,
    /// That of each run of a daemon.
    latest_call: Recent<u64, Option<CallId>, 4096>,
    lines: Vec<Printed>,
}

impl Tracer {
    pub fn new(filter: Filter, format: Format, layout: Layout) -> Self {
        let headings = (format == Format::Text).then(|| Headings::new(layout));
        Self { filter, format, layout, headings, ..Self::default() }
    }

    pub fn take_output(&mut self) -> Vec<u8> {
        self.end_all_runs();
        self.take_finished_output()
    }

    /// As [`Self::take_output`], but a run of changes that may go on is left for later.
    pub fn take_finished_output(&mut self) -> Vec<u8> {
        let mut output = Vec::new();
        for (time, line) in self.take_lines() {
            output.extend(
                self.headings
                    .as_mut()
                    .map(|headings| headings.before(time))
                    .unwrap_or_default()
                    .bytes(),
            );
            output.extend(line);
        }
        output
    }

    /// The finished lines, without their headings.
    pub fn take_lines(&mut self) -> Vec<Printed> {
        std::mem::take(&mut self.lines)
    }

    pub fn add(&mut self, lines: &[u8]) {
        live::records(lines).for_each(|(line, record)| self.add_event(line, record));
    }

    pub fn add_event(&mut self, line: &[u8], mut record: Record) {
        if let Some(pod) = &mut record.pod {
            self.name(pod);
        }
        if self.format == Format::Text {
            return self.add_record(record);
        }
        let of_call = record.call.as_ref().map(|call| Action::new(&record, call));
        match of_call.or_else(|| Some(Action::of_setup(&record, record.setup.as_ref()?))) {
            Some(action) => self.offer(&action, None, || line.to_vec()),
            None if self.wants(&record) => self.lines.push((record.time, line.to_vec())),
            None => {}
        }
    }

    /// Shows all that still waits for a later event, at the end of a saved stream.
    pub fn show_rest(&mut self) {
        self.show_changes_without_calls(|_| true);
        let unfinished = self.joiner.give_up(|_| true);
        self.show_unfinished(unfinished);
        self.end_all_runs();
    }

    /// A filtered stream has changes without the calls that made them. Those are shown by themselves.
    fn show_changes_without_calls(&mut self, is_overdue: impl Fn(&Record) -> bool) {
        while let Some((first, count)) =
            self.awaiting_calls.pop_front_if(|(first, _)| is_overdue(first))
        {
            if self.wants(&first) {
                self.end_run(&first.node);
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
                    self.lines.push(line);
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
        let origin = record.origin();
        let is_of = |first: &Record, call| first.call_id == Some(call) && first.origin() == origin;
        let is_full = self.awaiting_calls.len() >= MAX_HELD;
        self.show_changes_without_calls(|first| {
            is_full || record.time.0.saturating_sub(first.time.0) > MAX_CALL_DELAY_NS
        });
        if let Some(call) = &record.call {
            self.awaiting_calls.retain(|(first, _)| !is_of(first, call.id));
            *self.latest_call.entry(origin) = Some(call.id);
            let effects = self.effects.take(&(origin, call.id));
            if let Some(action) = self.joiner.push(&record, call) {
                self.show_action(&action, effects);
            }
        } else if let Some(action) = self.joiner.setup(&record) {
            self.show_action(&action, Effects::default());
        } else if let Some(call) = record.call_id {
            if let Some(path) = self.filter.matching_path(&record) {
                self.effects.entry((origin, call)).matching = Some(path);
            }
            match record.kind.known() {
                Some(EventType::MountAdded) => self.effects.entry((origin, call)).made += 1,
                Some(EventType::MountRemoved) => self.effects.entry((origin, call)).removed += 1,
                _ => return,
            }
            match self.awaiting_calls.iter_mut().rfind(|(first, _)| is_of(first, call)) {
                Some((_, count)) => *count += 1,
                None if self.may_lack_calls && *self.latest_call.entry(origin) != Some(call) => {
                    self.awaiting_calls.push_back((record, 1));
                }
                None => {}
            }
        } else if self.wants(&record) {
            self.show_event(record);
        }
    }

    fn show_event(&mut self, record: Record) {
        if record.helper.is_some() || record.mount.is_none() {
            let helper = record.helper.as_ref().map(|helper| Line::helper(&record, helper));
            if let Some(line) = helper.or_else(|| Line::notice(&record)) {
                self.end_run(&record.node);
                self.show(line);
            }
        } else if let Some((_, count)) =
            self.unexplained.get_mut(&record.node).filter(|(first, _)| first.kind == record.kind)
        {
            *count += 1;
        } else {
            self.end_run(&record.node);
            self.unexplained.insert(record.node.clone(), (record, 1));
        }
    }

    fn show_action(&mut self, action: &Action, effects: Effects) {
        let layout = self.layout;
        self.offer(action, effects.matching.as_ref(), || {
            let mut line = Line::action(action, &effects);
            if layout.is_of_the_past {
                line = line.with_origin(action.process.as_ref(), action.requested_by.as_ref());
            }
            line.render(layout).into_bytes()
        });
    }

    fn show_changes(&mut self, first: &Record, count: u64) {
        let mut line = Line::changes(first, count);
        if self.layout.is_of_the_past {
            line = line.with_origin(first.process.as_ref(), first.requested_by.as_ref());
        }
        self.show(line);
    }

    /// Writes the action's line if it passes the filter. If that depends on a pod's name which is
    /// not yet known, the line is held back.
    fn offer(&mut self, action: &Action, changed: Option<&Text>, line: impl FnOnce() -> Vec<u8>) {
        let subject = Subject::of_action(action).also_on(changed);
        if self.filter.passes(&subject) {
            self.end_run(&action.node);
            self.lines.push((action.time, line()));
        } else if let Some(pod) = action.pod.as_ref().filter(|pod| pod.name.is_none())
            && self.filter.passes_whatever_its_pod(&subject)
        {
            if self.held.len() >= MAX_HELD {
                self.held.pop_front();
            }
            self.held.push_back((pod.uid.clone(), (action.time, line())));
        }
    }

    fn end_run(&mut self, node: &str) {
        if let Some((first, count)) = self.unexplained.remove(node) {
            self.show_changes(&first, count);
        }
    }

    fn end_all_runs(&mut self) {
        for (first, count) in std::mem::take(&mut self.unexplained).into_values() {
            self.show_changes(&first, count);
        }
    }

    fn show(&mut self, line: Line) {
        self.lines.push((line.time, line.render(self.layout).into_bytes()));
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::{Filter, Format, Layout, Tracer};
    use mountscope_testing::streams::incident;

    #[derive(Parser)]
    struct Flags {
        #[command(flatten)]
        filter: Filter,
    }

    fn trace(flags: &str) -> String {
        let filter = Flags::parse_from(format!("trace {flags}").split_whitespace()).filter;
        let mut tracer = Tracer::new(filter, Format::Text, Layout::default());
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
