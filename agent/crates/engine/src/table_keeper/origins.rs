//! Remembers who made each mount that has appeared since the daemon started.

use std::sync::Arc;

use foldhash::HashMap;
use mountscope_bpf::probes::calls::TracedCall;
use mountscope_model::{
    event::{Process, Syscall, Text},
    table::{Cause, Change, Uid},
};
use mountscope_sys::clock::Now;

#[derive(Default)]
pub struct Origins {
    by_mount: HashMap<Uid, Cause>,
    /// The target and the caller of the latest call that mounted something in the home namespace.
    latest_mount_call: Option<(Option<Text>, Arc<Process>)>,
}

impl Origins {
    pub fn of(&self, mount: Uid) -> Option<&Cause> {
        self.by_mount.get(&mount)
    }

    /// Takes note of a call that was made in the home namespace.
    pub fn note_call(&mut self, TracedCall { call, process, .. }: &TracedCall) {
        if call.error.is_none() && matches!(call.syscall, Syscall::Mount | Syscall::MoveMount) {
            self.latest_mount_call = Some((call.target.clone(), process.clone()));
        }
    }

    pub fn note_change(&mut self, change: &Change, cause: &Cause, now: Now) {
        match change {
            Change::Added(entry) => {
                // Not every source says who made a mount. The latest call is then a good guess, if
                // it named this target.
                let guess = self
                    .latest_mount_call
                    .as_ref()
                    .filter(|(target, _)| target.as_ref() == Some(&entry.mount.target))
                    .map(|(_, process)| process);
                let origin = Cause {
                    time: cause.time.or(Some(now.wall.into())),
                    call: cause.call,
                    process: cause.process.as_ref().or(guess).cloned(),
                };
                self.by_mount.insert(entry.mount.uid, origin);
            }
            Change::Removed(entry) => drop(self.by_mount.remove(&entry.mount.uid)),
            Change::Changed { .. } => {}
        }
    }
}
