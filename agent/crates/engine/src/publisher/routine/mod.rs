//! Keeps routine work out of the default stream. A reader of all calls still gets each event as it happens.
//!
//! Each kind of routine work has a file, and is recognised by what it does. `setups` adds up the calls that start a
//! container. `detached` and `executables` hold events back, since only the next calls show whether they were routine.

mod detached;
mod executables;
mod setups;

use std::time::Duration;

use foldhash::HashMap;
use mountscope_bpf::probes::Record;
use mountscope_model::event::{CallId, Event, Flag, Payload};
use mountscope_sys::clock::Now;

use self::{detached::DetachedMounts, executables::ExecutableBinds, setups::Setups};

/// For how long events are held back.
const HOLD_TIME: Duration = Duration::from_secs(5);

/// Where an event that the default stream does not get is to go.
pub enum Routine {
    /// It has been added to the container's set-up that began with this call.
    Counted(CallId),
    Detached(detached::Descriptor),
    /// It belongs to the bind at this index.
    Executable(usize),
}

#[derive(Default)]
pub struct RoutineWork {
    setups: Setups,
    detached: DetachedMounts,
    executables: ExecutableBinds,
    /// By thread, the call that has made a logged change to the table, until that call's own event comes.
    logged_causes: HashMap<u32, CallId>,
    lost_calls: u64,
    /// Whether the present batch lacks calls. Those may have attached any detached mount.
    has_gaps: bool,
    /// The events that the default stream is to get now: summaries, and those that were not routine after all.
    due: Vec<Event>,
}

impl RoutineWork {
    /// A change comes before its call, so this is shown each batch of records first. `lost_calls` is how many records
    /// of calls have been lost since the start.
    pub fn preview(&mut self, records: &[Record], lost_calls: u64) {
        self.has_gaps = std::mem::replace(&mut self.lost_calls, lost_calls) != lost_calls;
        if self.has_gaps {
            self.detached.release_all(&mut self.due);
        }
        for record in records {
            if let Record::Call(traced) = record {
                self.executables.expect(&traced.call);
            }
        }
    }

    /// Says whether an event is routine so far. If so, it must then be given to [`Self::keep`]. A call that
    /// `is_notable` never is, and what was held back on its account becomes due.
    pub fn judge(&mut self, event: &Event, is_notable: bool) -> Option<Routine> {
        let Payload::Call { call } = &event.body.payload else {
            if let Some(index) = self.executables.judge_change(event) {
                return Some(Routine::Executable(index));
            }
            let change = event.body.payload.change()?;
            self.executables.release_beside(change, &mut self.due);
            self.logged_causes.extend(change.call_id.map(|call| (call.thread, call)));
            return None;
        };
        let process = event.body.process.as_ref()?;
        // A remount and a forced unmount act on a filesystem in every namespace, and a mount can propagate into ours.
        let stands_out = self.logged_causes.remove(&call.id.thread) == Some(call.id)
            || is_notable
            || call.changes_superblock()
            || call.has_flag(Flag::MNT_FORCE);
        if let Some(index) = self.executables.judge_call(call, stands_out, &mut self.due) {
            return Some(Routine::Executable(index));
        }
        if let Some(first_call) = self.setups.add(call, process, event.time, stands_out) {
            return Some(Routine::Counted(first_call));
        }
        self.detached
            .judge(call, process, stands_out || self.has_gaps, &mut self.due)
            .map(Routine::Detached)
    }

    pub fn keep(&mut self, event: Event, routine: Routine) {
        match routine {
            Routine::Counted(_) => {}
            Routine::Detached(descriptor) => self.detached.keep(descriptor, event),
            Routine::Executable(index) => self.executables.keep(index, event),
        }
    }

    pub fn let_time_pass(&mut self, now: Now) {
        self.due.extend(self.setups.take_ended(now.monotonic));
        self.logged_causes.retain(|_, call| now.monotonic - call.started < HOLD_TIME);
        self.detached.forget_old(now.monotonic);
        self.executables.release_old(now.monotonic, &mut self.due);
    }

    /// Gives up holding back any mount that is in the table. Whoever is shown the table must also hear when it goes.
    pub fn release_mounted(&mut self) {
        self.executables.release_mounted(&mut self.due);
    }

    /// Gives up waiting for the end of the set-ups and the binds that are under way.
    pub fn report_now(&mut self) {
        self.due.extend(self.setups.take_all());
        self.release_mounted();
    }

    pub fn take_due(&mut self) -> Vec<Event> {
        std::mem::take(&mut self.due)
    }
}
