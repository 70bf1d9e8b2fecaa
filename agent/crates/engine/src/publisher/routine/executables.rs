//! Holds back a program's bind of its own executable, and drops it if it is gone a moment later.
//!
//! At each start and each `exec`, runc 1.1 binds `/proc/self/exe` on a temporary file, makes that read-only, opens it
//! and unmounts it. A mount's `mount.added` and `mount.removed` are both given or both dropped, so the stream still
//! adds up to the table.

use mountscope_model::event::{
    Call, CallId, Event, Flag, Monotonic, MountEvent, Payload, Syscall, Text,
};

use super::HOLD_TIME;

/// Binds beyond this many at once, and events beyond this many of one bind, are logged like any other.
const MAX_BINDS: usize = 512;
const MAX_EVENTS: usize = 32;

struct Bind {
    call: CallId,
    target: Text,
    /// The uids of those of its mounts that are in the table. Propagation can make several.
    mounts: Vec<String>,
    is_unmounted: bool,
    events: Vec<Event>,
}

#[derive(Default)]
pub struct ExecutableBinds(Vec<Bind>);

impl ExecutableBinds {
    pub fn expect(&mut self, call: &Call) {
        let binds_itself = call.source.as_deref() == Some(b"/proc/self/exe")
            && call.error.is_none()
            && call.has_flag(Flag::MS_BIND)
            && !call.has_flag(Flag::MS_REMOUNT);
        if let Some(target) =
            call.target.clone().filter(|_| binds_itself && self.0.len() < MAX_BINDS)
        {
            self.0.push(Bind {
                call: call.id,
                target,
                mounts: Vec::new(),
                is_unmounted: false,
                events: Vec::new(),
            });
        }
    }

    /// Gives the index of the bind with which a call is to be kept, if it is to be held back.
    pub fn judge_call(
        &mut self,
        call: &Call,
        stands_out: bool,
        due: &mut Vec<Event>,
    ) -> Option<usize> {
        let index = self.0.iter().position(|bind| {
            bind.call.thread == call.id.thread
                && !bind.is_unmounted
                && call.target.as_ref() == Some(&bind.target)
        })?;
        if call.error.is_some() || self.0[index].events.len() >= MAX_EVENTS {
            due.extend(self.0.remove(index).events);
            return None;
        }
        self.0[index].is_unmounted = call.syscall == Syscall::Umount2;
        if stands_out {
            // A call that is merely slow is logged by itself.
            self.forget_if_gone(index);
        }
        Some(index).filter(|_| !stands_out)
    }

    /// The same for a change to the table.
    pub fn judge_change(&mut self, event: &Event) -> Option<usize> {
        let change = event.body.payload.change()?;
        let uid = &change.mount.uid;
        if matches!(event.body.payload, Payload::MountAdded(_)) {
            // Not every source can tell which call has made a mount.
            let has_made_it = |bind: &Bind| match change.call_id {
                Some(call) => call == bind.call,
                None => change.mount.target == bind.target,
            };
            let index = self
                .0
                .iter()
                .position(|bind| has_made_it(bind) && bind.events.len() < MAX_EVENTS)?;
            self.0[index].mounts.push(uid.clone());
            return Some(index);
        }
        let index = self.0.iter().position(|bind| bind.mounts.contains(uid))?;
        if matches!(event.body.payload, Payload::MountRemoved(_)) {
            self.0[index].mounts.retain(|other| other != uid);
        }
        Some(index)
    }

    /// Gives up holding back the binds at the place of a change that is logged. That mount covers the bind or is
    /// covered by it, which would make no sense to a reader that has not heard of the bind.
    pub fn release_beside(&mut self, change: &MountEvent, due: &mut Vec<Event>) {
        let place = &change.mount.target;
        let is_there = |event: &Event| event.body.payload.target() == Some(place);
        self.release(|bind| bind.target == *place || bind.events.iter().any(is_there), due);
    }

    pub fn keep(&mut self, index: usize, event: Event) {
        self.0[index].events.push(event);
        self.forget_if_gone(index);
    }

    fn forget_if_gone(&mut self, index: usize) {
        if self.0[index].is_unmounted && self.0[index].mounts.is_empty() {
            self.0.remove(index);
        }
    }

    pub fn release_old(&mut self, now: Monotonic, due: &mut Vec<Event>) {
        self.release(
            |bind| now - bind.call.started >= HOLD_TIME || bind.events.len() > MAX_EVENTS,
            due,
        );
    }

    pub fn release_mounted(&mut self, due: &mut Vec<Event>) {
        self.release(|bind| !bind.mounts.is_empty(), due);
    }

    fn release(&mut self, is_due: impl Fn(&Bind) -> bool, due: &mut Vec<Event>) {
        due.extend(self.0.extract_if(.., |bind| is_due(bind)).flat_map(|bind| bind.events));
    }
}
