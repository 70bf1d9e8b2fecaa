//! Joins the calls of the new mount API into actions, by process and descriptor.

use std::collections::BTreeMap;

use super::{Action, Kind, Record};
use crate::event::{Call, Flag, Syscall};

/// Closing a descriptor is not traced, so sequences that were given up pile up here.
const MOST_OPEN: usize = 1024;

#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
struct Descriptor {
    origin: u64,
    /// The pid, or for a process outside the daemon's pid namespace, the thread.
    owner: Result<u32, u32>,
    fd: i32,
}

#[derive(Default)]
pub struct Joiner {
    open: BTreeMap<Descriptor, (u64, Action)>,
    /// The same sequences, by the number of their latest call.
    by_age: BTreeMap<u64, Descriptor>,
    calls: u64,
}

impl Joiner {
    /// The action that this call ends, or else a sequence that it shows to be abandoned.
    pub fn push(&mut self, record: &Record, call: &Call) -> Option<Action> {
        let pid = record.process.as_ref().and_then(|process| process.pid);
        let descriptor =
            |fd| Descriptor { origin: record.origin(), owner: pid.ok_or(call.id.thread), fd };
        let earlier = call.fd.map(descriptor).filter(|key| {
            self.open.get(key).is_some_and(|(_, action)| continues(action.syscall, call.syscall))
        });
        let is_sequel = earlier.is_some();
        let action = match earlier.and_then(|key| self.take(key)) {
            Some(mut action) => {
                action.extend(record, call);
                action
            }
            None => Action::new(record, call),
        };
        let held_by = match call.syscall {
            _ if call.error.is_some() => None,
            Syscall::Unknown => None,
            Syscall::Fsconfig if call.has_flag(Flag::FSCONFIG_CMD_RECONFIGURE) => None,
            // A filtered stream keeps only this slow step of a mount. The rest will not come.
            Syscall::Fsconfig
                if !is_sequel
                    && (call.has_flag(Flag::FSCONFIG_CMD_CREATE)
                        || call.has_flag(Flag::FSCONFIG_CMD_CREATE_EXCL)) =>
            {
                None
            }
            Syscall::Fsconfig => call.fd,
            Syscall::MountSetattr => call.fd.filter(|_| action.operation != Kind::Setattr),
            _ => call.result_fd.filter(|_| action.operation != Kind::Setattr),
        };
        let Some(key) = held_by.map(descriptor) else { return Some(action) };
        let oldest = self.by_age.values().next().copied().filter(|_| self.open.len() >= MOST_OPEN);
        let displaced = self.take(key).or_else(|| self.take(oldest?));
        self.calls += 1;
        self.by_age.insert(self.calls, key);
        self.open.insert(key, (self.calls, action));
        displaced.and_then(abandoned)
    }

    pub fn waiting(&self) -> impl Iterator<Item = &Action> {
        self.open.values().map(|(_, action)| action)
    }

    /// Stops waiting for the rest of some sequences, and gives them oldest first.
    pub fn give_up(&mut self, on: impl Fn(&Action) -> bool) -> Vec<Action> {
        let is_due = |key: &Descriptor| self.open.get(key).is_some_and(|(_, action)| on(action));
        let keys: Vec<Descriptor> = self.by_age.values().copied().filter(is_due).collect();
        keys.into_iter().filter_map(|key| self.take(key)).filter_map(abandoned).collect()
    }

    fn take(&mut self, key: Descriptor) -> Option<Action> {
        let (age, action) = self.open.remove(&key)?;
        self.by_age.remove(&age);
        Some(action)
    }
}

/// A descriptor's number may by now stand for something of another kind.
fn continues(last: Syscall, next: Syscall) -> bool {
    let is_context = matches!(last, Syscall::Fsopen | Syscall::Fspick | Syscall::Fsconfig);
    next != Syscall::Unknown && is_context == matches!(next, Syscall::Fsconfig | Syscall::Fsmount)
}

/// Ours are left out: we look at FUSE servers through detached mounts, and never attach those.
fn abandoned(action: Action) -> Option<Action> {
    let is_ours =
        action.comm().is_some_and(|it| matches!(&**it, b"mountscope" | b"mountscope-work"));
    (!is_ours).then(|| Action { abandoned: action.operation != Kind::OpenTree, ..action })
}
