//! Formats one line of a trace. The columns have fixed widths, because each line is printed before
//! the next is known.

use mountscope_model::{
    event::{Helper, Process, Text, Time},
    units,
};
use mountscope_profile::{Action, EventType, Kind, Outcome, Record, RecordedStep};
use mountscope_terminal::output::{Ink, Paint, harmless, joined, or_dash};
use unicode_width::UnicodeWidthStr;

use crate::cli::describe;

/// An action that takes at least this long is coloured, and its line says where the time went.
const SLOW_NS: u64 = 10_000_000;

/// How many mounts of the daemon's table a call made and removed.
#[derive(Default)]
pub struct Effects {
    pub made: u64,
    pub removed: u64,
    /// One of the mounts that it changed, if any matches `--path`.
    pub matching: Option<Text>,
}

/// What all the lines of one trace have in common.
#[derive(Clone, Copy, Default)]
pub struct Layout {
    pub paint: Paint,
    /// A trace of the past gives dates, and says who is behind each process, since that has long gone.
    pub is_of_the_past: bool,
    /// The width of the column of nodes, if there is one.
    pub node_width: Option<usize>,
}

pub struct Line {
    pub time: Time,
    node: String,
    /// The cells, in the order of [`Line::header`].
    cells: [String; 7],
    ink: Ink,
}

impl Line {
    pub fn header() -> Self {
        let titles = ["TIME (UTC)", "PROCESS", "ACTION", "TYPE", "TOOK", "RESULT", "WHAT"];
        Self {
            time: Time::default(),
            node: "NODE".to_owned(),
            cells: titles.map(str::to_owned),
            ink: Ink::Bold,
        }
    }

    pub fn action(action: &Action, effects: &Effects) -> Self {
        let mut options: Vec<String> = action.options.iter().map(ToString::to_string).collect();
        if action.options_hidden > 0 {
            options.push(format!("+{} hidden", action.options_hidden));
        }
        let mut parts = vec![describe::place(action)];
        if !options.is_empty() {
            parts[0] += &format!(" ({})", options.join(","));
        }
        for (verb, mounts) in [("made", effects.made), ("removed", effects.removed)] {
            parts.extend((mounts > 1).then(|| format!("{verb} {} mounts", units::count(mounts))));
        }
        parts.extend(action.pod.as_ref().map(|pod| format!("pod {pod}")));
        if action.calls > 1 && action.error.is_some() {
            parts.push(format!("failed in {}", action.syscall));
        } else if action.abandoned {
            parts.push(format!("stopped after {}", action.syscall));
        }
        let is_slow = action.duration_ns >= SLOW_NS;
        parts.extend(Some(describe::phases(action)).filter(|phases| is_slow && !phases.is_empty()));
        let cells = [
            action.time.time_of_day(),
            or_dash(action.process.as_ref()),
            match action.operation {
                // The whole name is wider than the column.
                Kind::ContainerSetup => "setup".to_owned(),
                other => other.to_string(),
            },
            or_dash(action.fstype.as_ref()),
            describe::took(action),
            describe::result(action).to_owned(),
            joined(&parts, "; "),
        ];
        let ink = match action.outcome() {
            Outcome::Failure => Ink::Red,
            _ if is_slow || action.abandoned => Ink::Yellow,
            _ => Ink::Plain,
        };
        Self { time: action.time, node: action.node.clone(), cells, ink }
    }

    pub fn helper(record: &Record, helper: &Helper) -> Self {
        let what = format!("{}[{}] {}", helper.name, or_dash(helper.pid), helper.outcome());
        let result = if helper.exit_code == Some(0) { "ok" } else { "failed" };
        let ink = if helper.has_failed() { Ink::Red } else { Ink::Dim };
        let mut line = Self::event(record, "helper", what, ink);
        let [.., took_cell, result_cell, _] = &mut line.cells;
        *took_cell = units::duration(helper.duration_ns);
        *result_cell = result.to_owned();
        line
    }

    fn step(record: &Record, step: &RecordedStep) -> Self {
        let places = step.device.iter().chain(&step.target).map(ToString::to_string);
        let files = step.files.map(|files| units::counted(files, "file"));
        let pod = record.pod.as_ref().map(|pod| format!("pod {pod}"));
        let parts: Vec<String> =
            [joined(&Vec::from_iter(places), " on ")].into_iter().chain(files).chain(pod).collect();
        let ink = if step.duration_ns >= SLOW_NS { Ink::Yellow } else { Ink::Dim };
        let mut line = Self::event(record, step.kind.as_str(), joined(&parts, "; "), ink);
        let [.., took_cell, _, _] = &mut line.cells;
        *took_cell = units::duration(step.duration_ns);
        line
    }

    /// The line for a run of `count` changes to the table that no traced call explains.
    pub fn changes(first: &Record, count: u64) -> Self {
        let mut what = or_dash(first.mount.as_ref().and_then(|mount| mount.target.as_ref()));
        if count > 1 {
            what += &format!(" and {}", units::counted(count - 1, "other mount"));
        }
        Self::event(first, first.kind.as_str().trim_start_matches("mount."), what, Ink::Cyan)
    }

    /// The line for an alert or another event with a message. It is `None` for an event that has
    /// nothing to tell a person.
    pub fn notice(record: &Record) -> Option<Self> {
        if let Some(step) = &record.step {
            return Some(Self::step(record, step));
        }
        Some(match &record.alert {
            Some(alert) if record.kind == EventType::AlertCleared => {
                Self::event(record, "cleared", alert.kind.to_string(), Ink::Cyan)
            }
            _ => Self::event(record, record.kind.as_str(), record.message.clone()?, Ink::Red),
        })
    }

    fn event(record: &Record, action: &str, what: String, ink: Ink) -> Self {
        let cells = [
            record.time.time_of_day(),
            or_dash(record.process.as_ref()),
            action.to_owned(),
            or_dash(record.mount.as_ref().and_then(|mount| mount.fstype.as_ref())),
            "-".to_owned(),
            "-".to_owned(),
            what,
        ];
        Self { time: record.time, node: record.node.clone(), cells, ink }
    }

    /// Adds who is behind a process: the one that asked the executor, or else its parent.
    pub fn with_origin(mut self, process: Option<&Process>, requester: Option<&Process>) -> Self {
        let parent = || Some(format!("; run by {}", process?.parent.as_ref()?));
        let requester = requester.map(|requester| format!("; for {}", requester.with_parent()));
        let [.., what] = &mut self.cells;
        what.extend(requester.or_else(parent));
        self
    }

    pub fn render(self, layout: Layout) -> String {
        let [time, process, action, fstype, took, result, what] =
            self.cells.map(|cell| harmless(&cell));
        let process = padded(&process, 24);
        let node = layout
            .node_width
            .map(|width| padded(&harmless(&self.node), width.max("NODE".len())) + " ");
        let node = node.unwrap_or_default();
        let text =
            format!("{time:12} {node}{process} {action:11} {fstype:8} {took:>7} {result:9} {what}");
        layout.paint.with(self.ink, text) + "\n"
    }
}

fn padded(text: &str, width: usize) -> String {
    format!("{text}{}", " ".repeat(width.saturating_sub(text.width())))
}
