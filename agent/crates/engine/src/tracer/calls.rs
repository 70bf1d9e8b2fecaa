//! Adds two things to a traced call that the record of its exit cannot hold.
//!
//! The first is where the call took effect, which the table's changes and the bases of its paths show.
//! The second is the time of its teardown: the kernel shuts a filesystem down after `umount` has
//! exited, but before the caller runs again, so the event of such a call waits here for a second record.

use std::{mem, sync::Arc};

use foldhash::HashMap;
use mountscope_bpf::probes::calls::{Base, PathArgument, Returned, TracedCall};
use mountscope_model::{
    event::{Call, CallId, DurationBound, Event, Flag, Payload, Process, Syscall, Text},
    table::{Mount, Table, path},
    units,
};
use mountscope_sys::clock::Now;
use smallvec::SmallVec;

use super::routine_failures::{RoutineFailures, is_failed_health_check};
use crate::sources::resolve_target;

/// A call that propagates takes effect in many places. Only this many are remembered.
const MAX_PLACES: usize = 8;

/// What a call has done to the table so far.
#[derive(Default)]
struct Effects {
    /// The topmost of the mounts that the call has attached or detached.
    tops: SmallVec<[Arc<Mount>; 1]>,
    /// Where the lookups of its source and its target began, unless that was at the root.
    bases: Vec<Base>,
    /// Whether the previous check found that the kernel no longer has the call in flight.
    was_gone: bool,
}

/// A call whose syscall has exited. A teardown may still keep its caller waiting.
struct Exited {
    call: Call,
    process: Arc<Process>,
    /// Whether it has failed in a way that is part of normal work.
    is_routine: bool,
    /// Whether the previous check found that the kernel no longer has the call in flight.
    was_gone: bool,
}

#[derive(Default)]
pub struct Calls {
    /// The effects of the calls whose exit is still to be reported.
    effects: HashMap<CallId, Effects>,
    in_teardown: HashMap<CallId, Exited>,
    routine: RoutineFailures,
}

impl Calls {
    pub fn note_base(&mut self, base: Base) {
        self.effects.entry(base.call).or_default().bases.push(base);
    }

    /// Notes that a call which has not exited yet has attached, detached or moved this mount.
    pub fn note_effect(&mut self, call: CallId, mount: &Arc<Mount>) {
        let tops = &mut self.effects.entry(call).or_default().tops;
        if tops.len() < MAX_PLACES
            && !tops.iter().any(|top| path::is_at_or_under(&mount.target, &top.target))
        {
            tops.retain(|top| !path::is_at_or_under(&top.target, &mount.target));
            tops.push(mount.clone());
        }
    }

    /// Whether a call that has just exited moved a mount, and the table did not change for it.
    pub fn is_unreported_move(&self, call: &Call) -> bool {
        let is_move = call.syscall == Syscall::MoveMount || call.has_flag(Flag::MS_MOVE);
        is_move
            && call.error.is_none()
            && self.effects.get(&call.id).is_none_or(|effects| effects.tops.is_empty())
    }

    /// Forgets all effects. After records were lost, those that are left may be only a part.
    pub fn forget_effects(&mut self) {
        self.effects.clear();
    }

    /// Forgets the effects of calls whose exit will never be handled, such as calls outside the traced
    /// scope. A call must be found gone twice, since the first time its record may still be in the ring.
    pub fn forget_effects_of_ended(&mut self, is_in_flight: impl Fn(CallId) -> bool) {
        self.effects.retain(|id, effects| !mem::replace(&mut effects.was_gone, !is_in_flight(*id)));
    }

    /// Fills in the places and the type of a call that has exited, and whether it is routine.
    /// `home_table` is given for a call in the home namespace, and `is_in_step` says that it is as it was
    /// at the exit.
    pub fn locate(
        &mut self,
        traced: &mut TracedCall,
        home_table: Option<&Table>,
        is_in_step: bool,
    ) {
        let Effects { tops, bases, .. } = self.effects.remove(&traced.call.id).unwrap_or_default();
        let resolve = |argument: PathArgument, written: &Option<Text>| {
            let base = bases.iter().find(|base| base.argument == argument)?;
            let (path, fstype) = base.resolve(written.as_deref()?)?;
            let Some(table) = home_table else { return Some((path, fstype)) };
            // The caller's root need not be ours.
            let root = &table.by_id(base.anchor?)?.target;
            Some((path::join(root, path::components(&path)), fstype))
        };
        let call = &traced.call;
        let source = resolve(PathArgument::Source, &call.source).map(|(path, _)| path);
        // The type at the base is that of the mount that was changed, but not that of a new one.
        let changes_base = traced.reconfigured.is_some() || call.syscall == Syscall::Umount2;
        let by_base = resolve(PathArgument::Target, &call.target)
            .map(|(path, fstype)| (path, fstype.filter(|_| changes_base)));
        let written = by_base.as_ref().map(|(path, _)| path.clone());
        let by_table =
            home_table.and_then(|table| place(traced, written, &tops, table, is_in_step));

        let call = &mut traced.call;
        let (target, fstype) = by_table.or(by_base).unzip();
        call.resolved_source = source;
        call.resolved_target = target;
        let has_no_type = call.fstype.is_none() || call.ignores_type();
        if has_no_type && call.error.is_none() || call.syscall == Syscall::Umount2 {
            call.fstype = fstype.flatten().or(call.fstype.take());
        }
        traced.is_routine = self.routine.judge(call, &traced.process)
            || is_failed_health_check(traced, home_table.is_some());
    }

    /// Gives the event of a call that has been located, unless its teardown is still to come.
    pub fn exited(&mut self, traced: TracedCall, now: Now) -> Option<Event> {
        let TracedCall { call, process, deferred, is_routine, .. } = traced;
        let exited = Exited { call, process, is_routine, was_gone: false };
        if deferred {
            self.in_teardown.insert(exited.call.id, exited);
            return None;
        }
        Some(exited.into_event(now))
    }

    /// Gives the event of a call whose teardown has ended.
    pub(super) fn returned(
        &mut self,
        returned: Returned,
        bound: DurationBound,
        now: Now,
    ) -> Option<Event> {
        let mut exited = self.in_teardown.remove(&returned.call)?;
        let call = &mut exited.call;
        call.duration_ns = units::nanoseconds(returned.at - call.id.started);
        call.duration_bound = bound;
        call.phases = returned.phases;
        Some(exited.into_event(now))
    }

    /// Where a call that is in its teardown took effect.
    pub(super) fn place_of(&self, call: CallId) -> Option<Text> {
        self.in_teardown.get(&call)?.call.place().cloned()
    }

    pub(super) fn in_teardown(&self) -> impl Iterator<Item = CallId> {
        self.in_teardown.keys().copied()
    }

    /// Whether an unmount of `target`, other than a lazy one, is in its teardown.
    pub(super) fn is_tearing_down(&self, target: &Text, mnt_ns: u32) -> bool {
        self.in_teardown.values().any(|Exited { call, .. }| {
            call.mnt_ns == mnt_ns
                && call.resolved_target.as_ref() == Some(target)
                && !call.has_flag(Flag::MNT_DETACH)
        })
    }

    /// Gives the events of calls whose teardown has ended although no record says so. A call must be
    /// found gone twice, since the first time its record may still be in the ring.
    pub(super) fn take_vanished(
        &mut self,
        is_in_flight: impl Fn(CallId) -> bool,
        now: Now,
    ) -> Vec<Event> {
        let vanished = self
            .in_teardown
            .extract_if(|id, exited| mem::replace(&mut exited.was_gone, !is_in_flight(*id)));
        vanished.map(|(_, call)| call.give_up(now)).collect()
    }

    /// Stops waiting for any teardown, and gives the events of all the calls that were in one.
    pub fn take_all(&mut self, now: Now) -> Vec<Event> {
        self.in_teardown.drain().map(|(_, call)| call.give_up(now)).collect()
    }
}

impl Exited {
    /// The event for a teardown whose end was not seen. Its duration is only a lower bound.
    fn give_up(mut self, now: Now) -> Event {
        self.call.duration_bound = DurationBound::Lower;
        self.into_event(now)
    }

    fn into_event(self, now: Now) -> Event {
        let Self { call, process, is_routine, .. } = self;
        let failure = call.error.as_ref().filter(|_| !is_routine).map(|error| {
            let place = call.place().map(|place| format!(" on {place}")).unwrap_or_default();
            let hint = call.hint().map(|hint| format!(": {hint}")).unwrap_or_default();
            format!("{}{place} by {process} failed with {error}{hint}", call.syscall)
        });
        let ended = now.wall_time_of(call.ended()).into();
        let event = Event::new(ended, Payload::Call { call }).by(Some(process));
        match failure {
            Some(message) => event.warning(message),
            None => event,
        }
    }
}

/// The target and the type of the mount that a call worked on. Each is given only if it is certain.
/// `by_base` is the call's target as its base shows it.
fn place(
    traced: &TracedCall,
    by_base: Option<Text>,
    tops: &[Arc<Mount>],
    table: &Table,
    is_in_step: bool,
) -> Option<(Text, Option<Text>)> {
    let written = || by_base.or_else(|| resolve_target(traced, table));
    let mount = match tops {
        _ if traced.call.syscall == Syscall::PivotRoot => return None,
        [] => {
            // A table that lags has the right path, but may have another mount on it.
            let mount = &table.visible_at(&written()?)?.mount;
            let is_certain =
                is_in_step && (traced.reconfigured.is_some() || traced.call.error.is_some());
            return Some((mount.target.clone(), is_certain.then(|| mount.fstype.clone())));
        }
        [only] => only,
        several => {
            written().and_then(|written| several.iter().find(|top| top.target == written))?
        }
    };
    Some((mount.target.clone(), Some(mount.fstype.clone())))
}

#[cfg(test)]
mod tests {
    use super::{Arc, CallId, Calls};

    #[test]
    fn effects_are_kept_while_their_call_runs_and_for_one_check_more() {
        let mut calls = Calls::default();
        let running = CallId { thread: 1, ..CallId::default() };
        for call in [running, CallId { thread: 2, ..running }] {
            calls.note_effect(call, &Arc::default());
        }
        let kept = [(); 3].map(|()| {
            calls.forget_effects_of_ended(|call| call == running);
            calls.effects.len()
        });
        assert_eq!(kept, [2, 1, 1]);
        assert!(calls.effects.contains_key(&running));
    }
}
