//! Completes calls: with where they took effect, and with the teardown after their exit.

use std::{sync::Arc, time::Duration};

use foldhash::HashMap;
use smallvec::SmallVec;

use crate::{
    event::{Call, CallId, DurationBound, Flag, Process, Syscall, Text},
    probes::{Probes, Returned, TracedCall, named_phases},
    sources::resolve_target,
    table::{Mount, Table, path},
};

/// A call that propagates has many places. Beyond these few, they are not told apart.
const MOST_PLACES: usize = 8;
/// How long a teardown may last before the thread is checked on.
pub const TEARDOWN_CHECK: Duration = Duration::from_millis(25);

pub type Finished = (Call, Arc<Process>);

#[derive(Default)]
pub struct Calls {
    /// For calls still to be reported, the topmost mounts that each attached or detached.
    effects: HashMap<CallId, SmallVec<[Arc<Mount>; 1]>>,
    /// With whether the last check found the call gone from the kernel's map.
    in_teardown: HashMap<CallId, (Finished, bool)>,
}

impl Calls {
    pub fn note_effect(&mut self, call: CallId, mount: &Arc<Mount>) {
        let tops = self.effects.entry(call).or_default();
        if tops.len() < MOST_PLACES
            && !tops.iter().any(|top| path::is_at_or_under(&mount.target, &top.target))
        {
            tops.retain(|top| !path::is_at_or_under(&top.target, &mount.target));
            tops.push(mount.clone());
        }
    }

    /// Whether a call that has just exited moved a mount, and the table did not change for it.
    pub fn is_unreported_move(&self, call: &Call) -> bool {
        let is_move = call.syscall == Syscall::MoveMount || call.has_flag(Flag::MS_MOVE);
        is_move && call.error.is_none() && !self.effects.contains_key(&call.id)
    }

    /// The records of some calls were lost, so their effects would never be claimed.
    pub fn forget_effects(&mut self) {
        self.effects.clear();
    }

    /// Gives the call back, unless its teardown is still to come.
    pub fn exited(
        &mut self,
        mut traced: TracedCall,
        home_table: Option<&Table>,
        table_is_current: bool,
    ) -> Option<Finished> {
        let tops = self.effects.remove(&traced.call.id).unwrap_or_default();
        if let Some((target, fstype)) =
            home_table.and_then(|table| place(&traced, &tops, table, table_is_current))
        {
            let call = &mut traced.call;
            call.resolved_target = Some(target);
            // The kernel ignores the type of a bind, a move or a remount, so callers pass anything.
            if call.fstype.as_deref().is_none_or(|given| matches!(given, b"" | b"none" | b"bind"))
                && call.error.is_none()
                || call.syscall == Syscall::Umount2
            {
                call.fstype = fstype.or(call.fstype.take());
            }
        }
        let finished = (traced.call, traced.process);
        if traced.deferred {
            self.in_teardown.insert(finished.0.id, (finished, false));
            return None;
        }
        Some(finished)
    }

    pub fn returned(&mut self, returned: &Returned, bound: DurationBound) -> Option<Finished> {
        let ((mut call, process), _) = self.in_teardown.remove(&returned.call)?;
        call.duration_ns = returned.at.saturating_sub(call.id.started);
        call.duration_bound = bound;
        call.phases = named_phases(returned.phases);
        Some((call, process))
    }

    /// Where a call that is in its teardown took effect.
    pub fn place_of(&self, call: CallId) -> Option<Text> {
        self.in_teardown.get(&call)?.0.0.place().cloned()
    }

    pub fn in_teardown(&self) -> impl Iterator<Item = &Call> {
        self.in_teardown.values().map(|((call, _), _)| call)
    }

    /// Gives the calls whose `Returned` was lost: they left the kernel's map a whole turn ago.
    pub fn take_vanished(&mut self, probes: &Probes) -> Vec<Finished> {
        let vanished = self
            .in_teardown
            .extract_if(|id, (_, missing)| std::mem::replace(missing, !probes.is_in_flight(*id)));
        vanished.map(|(_, (finished, _))| at_least(finished)).collect()
    }

    /// Gives up waiting for every teardown.
    pub fn take_all(&mut self) -> Vec<Finished> {
        self.in_teardown.drain().map(|(_, (finished, _))| at_least(finished)).collect()
    }
}

fn at_least((call, process): Finished) -> Finished {
    (Call { duration_bound: DurationBound::Lower, ..call }, process)
}

/// The target and type of the mount that a call worked on, if that is certain.
fn place(
    traced: &TracedCall,
    tops: &[Arc<Mount>],
    table: &Table,
    table_is_current: bool,
) -> Option<(Text, Option<Text>)> {
    let written = resolve_target(traced, table);
    let mount = match tops {
        _ if traced.call.syscall == Syscall::PivotRoot => return None,
        [] => {
            // A table that lags has the right path, and may have another mount on it.
            let mount = &table.visible_at(&written?)?.mount;
            let is_certain =
                table_is_current && (traced.reconfigured.is_some() || traced.call.error.is_some());
            return Some((mount.target.clone(), is_certain.then(|| mount.fstype.clone())));
        }
        [only] => only,
        several => several.iter().find(|top| Some(&top.target) == written.as_ref())?,
    };
    Some((mount.target.clone(), Some(mount.fstype.clone())))
}
