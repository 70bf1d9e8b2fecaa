//! Tells what has happened to a path, from the events that the daemon remembers.

use serde::{Deserialize, Serialize};

use crate::{
    answers::Reach,
    engine::Handle,
    event::{Call, CallId, Event, Flag, Mount, MountEvent, Payload, Process, Syscall, Text, Time},
    table::path,
};

const MOST_STEPS: usize = 20;
/// A change that names no process is credited to a call on its path up to this many nanoseconds earlier.
const CALL_PRECEDES: i64 = 5_000_000_000;

/// One thing that has happened to a path. It has the fields of the event that reported it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Step {
    pub time: Time,
    pub r#type: String,
    pub change: Change,
    pub target: Text,
    /// Where a mount that was moved had been before.
    pub from: Option<Text>,
    /// This is null in another namespace than the daemon's, where only calls are known.
    pub mount: Option<Mount>,
    pub call_id: Option<CallId>,
    pub process: Option<Process>,
    pub requested_by: Option<Process>,
}

#[derive(Clone, Copy, Eq, PartialEq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "lowercase")]
pub enum Change {
    Mounted,
    Unmounted,
    Moved,
    #[strum(serialize = "made read-only")]
    ReadOnly,
    #[strum(serialize = "made writable")]
    Writable,
    Covered,
    Uncovered,
    #[serde(other)]
    Changed,
}

/// The history of `path` in the namespace `mnt_ns`, oldest first. If the path has none, this gives that
/// of the nearest directory above it that has one, but of none above `mount_point`.
pub fn of(engine: &Handle, mnt_ns: u32, path: &[u8], mount_point: &[u8]) -> (Vec<Step>, Reach) {
    let is_home = mnt_ns == engine.coverage.home_ns;
    let is_of_interest = |event: &Event| match &event.body.payload {
        // A filesystem is shared between namespaces, and so is the effect of remounting it.
        Payload::Call { call } => call.mnt_ns == mnt_ns || is_home && call.changes_superblock(),
        _ => is_home,
    };
    let places = path::ancestors(path).take_while(|it| path::is_at_or_under(it, mount_point));
    let (events, reach) = engine.history_of(places, MOST_STEPS, is_of_interest);
    let calls = events.iter().filter_map(|event| match &event.body.payload {
        Payload::Call { call } => Some((Step::of_call(event, call)?, call.mnt_ns == mnt_ns)),
        _ => None,
    });
    let (calls, are_its_own): (Vec<Step>, Vec<bool>) = calls.unzip();
    if !is_home {
        return (calls, reach);
    }
    let changes = events.iter().filter_map(|it| Step::of_change(it, it.body.payload.change()?));
    let mut steps: Vec<Step> = changes.map(|step| step.credited_to(&calls)).collect();
    // Under `hooks` a filesystem's new options are read only later, so the call must say what they are.
    for step in steps.iter_mut().filter(|step| step.change == Change::Changed) {
        let call = step.call_id.and_then(|id| engine.remembered_call(id));
        if call.is_some_and(|it| it.changes_superblock() && it.has_flag(Flag::MS_RDONLY)) {
            step.change = Change::ReadOnly;
        }
    }
    // A remount that closely follows the mount, or comes just before the unmount, may show as no change.
    let is_unexplained = |(call, is_its_own): &(Step, bool)| {
        *is_its_own
            && call.change == Change::ReadOnly
            && steps.iter().all(|it| it.call_id != call.call_id || it.change == Change::Mounted)
    };
    let remounts = calls.into_iter().zip(are_its_own).filter(is_unexplained);
    steps.extend(Vec::from_iter(remounts.map(|(call, _)| call)));
    steps.sort_by_key(|step| step.time);
    (steps.split_off(steps.len().saturating_sub(MOST_STEPS)), reach)
}

impl Step {
    fn new(event: &Event, change: Change, target: &Text, call_id: Option<CallId>) -> Self {
        Self {
            time: event.time,
            r#type: event.body.payload.name().to_owned(),
            change,
            target: target.clone(),
            from: None,
            mount: None,
            call_id,
            process: event.body.process.as_deref().cloned(),
            requested_by: event.body.requested_by.as_deref().cloned(),
        }
    }

    fn of_change(
        event: &Event,
        MountEvent { mount, previous, call_id }: &MountEvent,
    ) -> Option<Self> {
        let change = match (&event.body.payload, previous) {
            (Payload::MountAdded(_), _) => Change::Mounted,
            (Payload::MountRemoved(_), _) => Change::Unmounted,
            (_, previous) => difference(previous.as_ref()?, mount),
        };
        let from =
            previous.as_ref().filter(|_| change == Change::Moved).map(|it| it.target.clone());
        Some(Self {
            from,
            mount: Some(mount.clone()),
            ..Self::new(event, change, &mount.target, *call_id)
        })
    }

    fn of_call(event: &Event, call: &Call) -> Option<Self> {
        let has = |flag| call.has_flag(flag);
        let source = call.resolved_source.as_ref().or(call.source.as_ref());
        let change = match call.syscall {
            Syscall::Umount2 => Change::Unmounted,
            Syscall::Mount if has(Flag::MS_REMOUNT) && has(Flag::MS_RDONLY) => Change::ReadOnly,
            Syscall::MountSetattr if has(Flag::MOUNT_ATTR_RDONLY) => Change::ReadOnly,
            Syscall::MountSetattr => Change::Changed,
            Syscall::Mount if has(Flag::MS_REMOUNT) => Change::Changed,
            Syscall::Mount if has(Flag::MS_BIND) => Change::Mounted,
            Syscall::Mount if call.has_propagation_flag() => Change::Changed,
            Syscall::Mount if has(Flag::MS_MOVE) => Change::Moved,
            Syscall::MoveMount if source.is_some_and(|it| !it.is_empty()) => Change::Moved,
            Syscall::Mount | Syscall::MoveMount => Change::Mounted,
            _ => return None,
        };
        let from = source.filter(|_| change == Change::Moved).cloned();
        Some(Self { from, ..Self::new(event, change, &tidy(call.place()?), Some(call.id)) })
    }

    /// Not every table source says who made a change. The latest call that asked for it then does.
    fn credited_to(self, calls: &[Self]) -> Self {
        let explains = |call: &&Self| {
            let is_alike = call.change == self.change
                || (call.change, self.change) == (Change::Changed, Change::Writable);
            is_alike
                && call.target == self.target
                && (self.time.0 - call.time.0).abs() < CALL_PRECEDES
        };
        let nearest =
            calls.iter().filter(explains).min_by_key(|it| it.time.0.abs_diff(self.time.0));
        match nearest.filter(|_| self.process.is_none()) {
            Some(call) => Self { process: call.process.clone(), call_id: call.call_id, ..self },
            None => self,
        }
    }
}

fn tidy(written: &Text) -> Text {
    path::normalize(written).unwrap_or_else(|_| written.clone())
}

fn difference(before: &Mount, after: &Mount) -> Change {
    let says_ro = |options: &[Text]| options.iter().any(|option| **option == *b"ro");
    // A filesystem's options may not have been read yet, and then say nothing either way.
    let filesystems = before.super_options.as_ref().zip(after.super_options.as_ref());
    let flips = [(&before.options, &after.options)].into_iter().chain(filesystems);
    let flip = flips.map(|(old, new)| (says_ro(old), says_ro(new))).find(|(old, new)| old != new);
    match flip {
        _ if before.target != after.target => Change::Moved,
        Some((_, true)) => Change::ReadOnly,
        Some(_)
            if !says_ro(&after.options) && !filesystems.is_some_and(|(_, new)| says_ro(new)) =>
        {
            Change::Writable
        }
        _ if before.covered == after.covered => Change::Changed,
        _ if after.covered => Change::Covered,
        _ => Change::Uncovered,
    }
}
