//! Defines an *action*: one thing that a caller set out to do, such as a mount. It is either one
//! syscall or a sequence of calls of the new mount API. Latency is reported by action, so that the
//! old and the new API can be compared.

use std::collections::BTreeMap;

use mountscope_model::event::{
    Call, CallError, CallFlag, ContainerSetup, DurationBound, Flag, Level, PhaseTimes, Pod,
    Process, Syscall, Text, Time,
};
use serde::Serialize;

use super::{
    Outcome, Record,
    bounded::{NAME_BYTES, PATH_BYTES, add, clip},
};

const MAX_OPTIONS: usize = 16;
const MAX_PHASES: usize = 8;

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd, Serialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Kind {
    Mount,
    Bind,
    Remount,
    Move,
    Propagation,
    Setattr,
    Unmount,
    PivotRoot,
    /// Attaching a detached mount whose creation was not seen, as when another process made it.
    Attach,
    /// Opening a handle on a mount, without making a copy of it.
    OpenTree,
    /// All the routine calls that have set up a container, where a stream has only their sum.
    ContainerSetup,
    /// The call is of a syscall that only a later version knows.
    Unknown,
}

impl Kind {
    /// The kind of action that a call suggests by itself. For mount(2), the flags are checked in
    /// the same order as in the kernel.
    fn of(call: &Call) -> Self {
        let has = |flag| call.has_flag(flag);
        match call.syscall {
            Syscall::Mount if has(Flag::MS_REMOUNT) => Self::Remount,
            Syscall::Mount if has(Flag::MS_BIND) => Self::Bind,
            Syscall::Mount if call.has_propagation_flag() => Self::Propagation,
            Syscall::Mount if has(Flag::MS_MOVE) => Self::Move,
            Syscall::Fsconfig if has(Flag::FSCONFIG_CMD_RECONFIGURE) => Self::Remount,
            Syscall::Mount | Syscall::Fsopen | Syscall::Fsconfig | Syscall::Fsmount => Self::Mount,
            Syscall::Fspick => Self::Remount,
            Syscall::OpenTree | Syscall::OpenTreeAttr if has(Flag::OPEN_TREE_CLONE) => Self::Bind,
            Syscall::OpenTree => Self::OpenTree,
            Syscall::MoveMount if has(Flag::MOVE_MOUNT_SET_GROUP) => Self::Propagation,
            Syscall::MoveMount if has(Flag::MOVE_MOUNT_F_EMPTY_PATH) => Self::Attach,
            Syscall::MoveMount => Self::Move,
            Syscall::MountSetattr | Syscall::OpenTreeAttr => Self::Setattr,
            Syscall::Umount2 => Self::Unmount,
            Syscall::PivotRoot => Self::PivotRoot,
            Syscall::Unknown => Self::Unknown,
        }
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Action {
    /// When its last call returned.
    pub time: Time,
    pub node: String,
    pub operation: Kind,
    pub fstype: Option<Text>,
    pub source: Option<Text>,
    pub target: Option<Text>,
    /// The flags that say what was asked for, and the options that cannot hold a secret.
    pub options: Vec<Text>,
    /// How many options are left out, because they may hold a secret or because there are too many.
    pub options_hidden: u64,
    /// The syscall of the action's last call. If there is an `error`, this is the call that failed.
    pub syscall: Syscall,
    pub error: Option<CallError>,
    /// Whether that error is part of normal work, as those of a container's start are.
    pub routine: bool,
    /// Whether this is a sequence that its process left unfinished although no call failed.
    pub abandoned: bool,
    pub calls: u64,
    /// For a container's set-up, how many of its calls have failed as part of normal work.
    #[serde(skip)]
    pub expected_failures: u64,
    /// The sum of its calls' durations. The time between the calls is not included.
    pub duration_ns: u64,
    pub duration_bound: DurationBound,
    pub phases: PhaseTimes,
    /// Nanoseconds in each syscall.
    pub syscalls: BTreeMap<Syscall, u64>,
    pub process: Option<Process>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub requested_by: Option<Process>,
    pub pod: Option<Pod>,
}

impl Action {
    pub fn new(record: &Record, call: &Call) -> Self {
        let mut action = Self::without_calls(record, Kind::of(call), call.syscall);
        action.extend(record, call);
        action
    }

    /// The action of a `container.setup` event.
    pub fn of_setup(record: &Record, setup: &ContainerSetup) -> Self {
        let syscall = if setup.new_root { Syscall::PivotRoot } else { Syscall::Mount };
        Self {
            calls: setup.calls,
            expected_failures: setup.expected_failures,
            duration_ns: setup.duration_ns,
            pod: record.pod.clone(),
            ..Self::without_calls(record, Kind::ContainerSetup, syscall)
        }
    }

    fn without_calls(record: &Record, operation: Kind, syscall: Syscall) -> Self {
        Self {
            time: record.time,
            node: record.node.clone(),
            operation,
            fstype: None,
            source: None,
            target: None,
            options: Vec::new(),
            options_hidden: 0,
            syscall,
            error: None,
            routine: false,
            abandoned: false,
            calls: 0,
            expected_failures: 0,
            duration_ns: 0,
            duration_bound: DurationBound::Exact,
            phases: BTreeMap::new(),
            syscalls: BTreeMap::new(),
            process: record.process.clone(),
            requested_by: record.requested_by.clone(),
            pod: None,
        }
    }

    /// Adds the next call of a sequence to this action.
    pub fn extend(&mut self, record: &Record, call: &Call) {
        let given = |text: Option<&Text>, max_bytes| {
            text.filter(|text| !text.is_empty()).map(|text| clip(text, max_bytes))
        };
        let source = given(call.resolved_source.as_ref().or(call.source.as_ref()), PATH_BYTES);
        let place = given(call.place(), PATH_BYTES);
        match (self.operation, Kind::of(call)) {
            (Kind::Bind, Kind::Bind) if call.syscall != Syscall::Mount => {
                self.source = source.or(place);
            }
            (Kind::OpenTree, Kind::Attach | Kind::Move) => {
                (self.operation, self.source, self.target) =
                    (Kind::Move, self.target.take(), place);
            }
            (Kind::OpenTree, next) => {
                self.operation = next;
                self.target = place.or(source).or(self.target.take());
            }
            _ => {
                self.source = self.source.take().or(source);
                self.target = place.or(self.target.take());
            }
        }
        if call.syscall == Syscall::Fsconfig && Kind::of(call) == Kind::Remount {
            self.operation = Kind::Remount;
        }
        let fstype = call.fstype.as_ref().filter(|_| !call.ignores_type());
        self.fstype = self.fstype.take().or(given(fstype, NAME_BYTES));
        let flags = call.flags.iter().filter_map(flag_word);
        for option in flags.chain(call.options.iter().cloned()) {
            if self.options.len() >= MAX_OPTIONS {
                add(&mut self.options_hidden, 1);
            } else if !self.options.contains(&option) {
                self.options.push(clip(&option, NAME_BYTES));
            }
        }
        add(&mut self.options_hidden, call.options_hidden.into());
        (self.time, self.syscall, self.error) = (record.time, call.syscall, call.error.clone());
        // The daemon makes a warning of every other failure.
        self.routine = call.error.is_some() && record.level == Some(Level::Info);
        add(&mut self.calls, 1);
        add(&mut self.duration_ns, call.duration_ns);
        add(self.syscalls.entry(call.syscall).or_default(), call.duration_ns);
        if call.duration_bound != DurationBound::Exact {
            self.duration_bound = call.duration_bound;
        }
        for (name, time) in call.phases.iter().filter(|(name, _)| name.as_str().len() <= NAME_BYTES)
        {
            if self.phases.len() < MAX_PHASES || self.phases.contains_key(name) {
                add(self.phases.entry(name.clone()).or_default(), *time);
            }
        }
        self.pod = record.pod.clone().or(self.pod.take());
    }

    pub fn outcome(&self) -> Outcome {
        match self.error {
            None => Outcome::Done,
            Some(_) if self.routine => Outcome::RoutineFailure,
            Some(_) => Outcome::Failure,
        }
    }

    pub fn comm(&self) -> Option<&Text> {
        self.process.as_ref()?.comm.as_ref()
    }
}

/// The word that shows a flag among the options, such as `nosuid` for `MS_NOSUID`. There is none
/// for a flag that only steers a syscall, or that the action's [`Kind`] already expresses.
fn flag_word(flag: &CallFlag) -> Option<Text> {
    let (cleared, name) = match flag {
        CallFlag::Set(name) => ("", name),
        CallFlag::Cleared(name) => ("~", name),
    };
    let word = match name.known() {
        Some(Flag::MS_BIND | Flag::MS_MOVE | Flag::MS_REMOUNT | Flag::MS_SILENT) => return None,
        Some(Flag::AT_RECURSIVE) => "REC",
        // This goes by the name, so that a flag which only a later version knows is shown too.
        _ => ["MS_", "MNT_", "MOUNT_ATTR_"]
            .iter()
            .find_map(|prefix| name.as_str().strip_prefix(prefix))?,
    };
    Some(format!("{cleared}{}", word.trim_start_matches('_').to_ascii_lowercase()).into())
}
