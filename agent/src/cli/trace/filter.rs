//! The filter options of `trace`, which decide which actions and events it shows.

use clap::builder::NonEmptyStringValueParser;

use std::time::Duration;

use mountscope_model::{
    event::{AlertKind, FindingKind, Pod, Process, Text},
    table::path,
};
use mountscope_profile::{Action, Outcome, Record};

use crate::cli::values;

/// The kernel keeps this much of a program's name.
const COMM_BYTES: usize = 15;

#[derive(Default, clap::Args)]
pub struct Filter {
    /// Only actions that name or change something at or under PATH
    #[arg(long, value_parser = values::absolute_path())]
    path: Option<Text>,
    /// Only these filesystem types; `nfs` includes nfs4, and `fuse` includes fuse.sshfs
    #[arg(long = "type", short = 't', value_name = "TYPE", value_delimiter = ',')]
    types: Vec<String>,
    /// Only actions by a process with this name or pid
    #[arg(long, short = 'p', visible_alias = "pid", value_name = "NAME|PID")]
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    process: Option<String>,
    /// Only actions for this pod, given as its name, NAMESPACE/NAME or uid
    #[arg(long, value_parser = NonEmptyStringValueParser::new())]
    pod: Option<String>,
    /// Only alerts, and the failures that are no part of normal work
    #[arg(long)]
    failed: bool,
    /// Only actions that took at least this long
    #[arg(long, visible_alias = "min-duration", value_name = "DURATION", value_parser = values::duration)]
    slower: Option<Duration>,
}

/// The properties of an action or an event that a filter looks at.
pub struct Subject<'a> {
    paths: Vec<&'a Text>,
    fstype: Option<&'a Text>,
    /// For an event that names no filesystem type, the prefix of the types that it may concern. An
    /// empty prefix matches every type.
    family: Option<&'static str>,
    processes: Vec<(Option<u32>, Option<&'a Text>)>,
    pods: Vec<&'a Pod>,
    failed: bool,
    duration_ns: u64,
}

fn identity(process: &Process) -> (Option<u32>, Option<&Text>) {
    (process.pid, process.comm.as_ref())
}

impl<'a> Subject<'a> {
    pub fn of_action(action: &'a Action) -> Self {
        Self {
            paths: action.target.iter().chain(&action.source).collect(),
            fstype: action.fstype.as_ref(),
            family: None,
            processes: action.process.iter().chain(&action.requested_by).map(identity).collect(),
            pods: action.pod.iter().collect(),
            failed: action.outcome() == Outcome::Failure,
            duration_ns: action.duration_ns,
        }
    }

    /// Adds a path that the action has changed without naming it, such as a mount below its target.
    pub fn also_on(mut self, path: Option<&'a Text>) -> Self {
        self.paths.extend(path);
        self
    }

    /// The subject for any event but a call. Calls go through [`Self::of_action`].
    pub fn of_record(record: &'a Record) -> Self {
        let place =
            record.mount.as_ref().or(record.operation.as_ref()).or(record.io_error.as_ref());
        let mut subject = Self {
            paths: place
                .into_iter()
                .chain(&record.previous)
                .flat_map(|place| &place.target)
                .collect(),
            fstype: place.and_then(|place| place.fstype.as_ref()),
            processes: record.process.iter().map(identity).collect(),
            family: match record.alert.as_ref().and_then(|alert| alert.kind.known()) {
                Some(AlertKind::NfsUnresponsive) => Some("nfs"),
                Some(AlertKind::FuseUnresponsive) => Some("fuse"),
                Some(AlertKind::Of(FindingKind::CallStuck)) => Some(""),
                _ => record.nfs.as_ref().map(|_| "nfs"),
            },
            pods: record.pod.iter().collect(),
            failed: record.message.is_some(),
            duration_ns: 0,
        };
        if let Some(helper) = &record.helper {
            subject.processes.push((helper.pid, Some(&helper.name)));
            subject.failed = helper.has_failed();
            subject.duration_ns = helper.duration_ns;
        }
        if let Some(step) = &record.step {
            subject.paths.extend(step.target.iter().chain(&step.device));
            subject.duration_ns = step.duration_ns;
        }
        if let Some(alert) = &record.alert {
            subject.paths.extend(alert.target.iter().chain(alert.targets.iter().flatten()));
            subject.pods.extend(alert.pods.iter().flatten());
            // An alert passes `--failed` and any `--slower`, because whoever looks for slow calls
            // wants to hear of one that does not return.
            subject.failed = true;
            subject.duration_ns = u64::MAX;
        }
        subject
    }
}

impl Filter {
    pub fn passes(&self, subject: &Subject<'_>) -> bool {
        self.passes_whatever_its_pod(subject)
            && (self.pod.is_none() || subject.pods.iter().any(|pod| self.names(pod)))
    }

    /// The path by which an event matches `--path`, if that was given and it does.
    pub fn matching_path(&self, record: &Record) -> Option<Text> {
        let top = self.path.as_ref()?;
        Subject::of_record(record)
            .paths
            .into_iter()
            .find(|named| path::is_at_or_under(named, top))
            .cloned()
    }

    /// Whether this is the pod that was asked for.
    pub fn names(&self, pod: &Pod) -> bool {
        self.pod.as_ref().is_some_and(|wanted| {
            pod.uid == *wanted || pod.name.as_ref() == Some(wanted) || pod.to_string() == *wanted
        })
    }

    pub fn passes_whatever_its_pod(&self, subject: &Subject<'_>) -> bool {
        let is_under =
            |top: &Text| subject.paths.iter().any(|named| path::is_at_or_under(named, top));
        let has_type = |wanted: &String| {
            let rest = subject.fstype.and_then(|fstype| fstype.strip_prefix(wanted.as_bytes()));
            matches!(rest, Some([] | [b'.', ..]))
                || wanted == "nfs" && rest == Some(b"4")
                || subject.family.is_some_and(|family| wanted.starts_with(family))
        };
        let is_by = |wanted: &String| {
            let name = &wanted.as_bytes()[..wanted.len().min(COMM_BYTES)];
            subject.processes.iter().any(|(pid, comm)| {
                pid.is_some_and(|pid| wanted.parse() == Ok(pid))
                    || comm.is_some_and(|comm| **comm == *name)
            })
        };
        self.path.as_ref().is_none_or(is_under)
            && (self.types.is_empty() || self.types.iter().any(has_type))
            && self.process.as_ref().is_none_or(is_by)
            && (subject.failed || !self.failed)
            && self.slower.is_none_or(|min| u128::from(subject.duration_ns) >= min.as_nanos())
    }
}
