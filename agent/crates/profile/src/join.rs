//! Joins the calls of the new mount API into actions.
//!
//! With that API, one mount takes a *sequence* of calls, such as `fsopen`, `fsconfig`, `fsmount`
//! and `move_mount`. Each uses a descriptor from an earlier one, so they are matched by process and
//! descriptor.

use std::collections::BTreeMap;

use mountscope_model::event::{Call, CallId, ContainerSetup, Flag, Syscall, WORKER_NAME};

use super::{Action, Kind, Recent, Record, bounded::add};

/// The most unfinished sequences that are kept. Closing a descriptor is not traced, so those that
/// their process gave up would otherwise pile up.
const MAX_OPEN: usize = 1024;

#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
struct Descriptor {
    origin: u64,
    /// `Ok` holds the pid. A process outside the daemon's pid namespace has none, so `Err` holds
    /// the id of its thread instead.
    owner: Result<u32, u32>,
    fd: i32,
}

#[derive(Default)]
pub struct Joiner {
    /// The unfinished sequences, by the descriptor that their next call will use. Each has its key
    /// in `by_age`.
    open: BTreeMap<Descriptor, (u64, Action)>,
    /// The keys of `open`, by the serial number of each sequence's latest call, so oldest first.
    by_age: BTreeMap<u64, Descriptor>,
    calls: u64,
    /// The sums of the calls that have come one by one and that a `container.setup` event counts too, by their
    /// origin and that event's first call. It is written some seconds after them.
    counted: Recent<(u64, CallId), ContainerSetup, 4096>,
}

impl Joiner {
    /// Takes the next call, and returns the action that it completes. If the call leaves its
    /// sequence unfinished, this may instead return another sequence as abandoned: the one whose
    /// descriptor was reused, or the oldest if there are too many.
    pub fn push(&mut self, record: &Record, call: &Call) -> Option<Action> {
        let pid = record.process.as_ref().and_then(|process| process.pid);
        let origin = record.origin();
        if let Some(first_call) = call.counted_in {
            let sums = self.counted.entry((origin, first_call));
            add(&mut sums.calls, 1);
            add(&mut sums.expected_failures, call.error.is_some().into());
            add(&mut sums.duration_ns, call.duration_ns);
        }
        let descriptor = |fd| Descriptor { origin, owner: pid.ok_or(call.id.thread), fd };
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
            // Creating the superblock is the slow step of a mount. If it comes with no earlier
            // call, the stream is probably filtered, and the later calls will not come either.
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
        let oldest = self.by_age.values().next().copied().filter(|_| self.open.len() >= MAX_OPEN);
        let displaced = self.take(key).or_else(|| self.take(oldest?));
        self.calls += 1;
        self.by_age.insert(self.calls, key);
        self.open.insert(key, (self.calls, action));
        displaced.and_then(abandoned)
    }

    /// The action of a `container.setup` event, less those of its calls that a stream of all calls has given one by
    /// one. This is `None` if that leaves none.
    pub fn setup(&mut self, record: &Record) -> Option<Action> {
        let whole = record.setup.as_ref()?;
        let seen = self.counted.take(&(record.origin(), whole.first_call_id));
        let rest = ContainerSetup {
            calls: whole.calls.saturating_sub(seen.calls),
            expected_failures: whole.expected_failures.saturating_sub(seen.expected_failures),
            duration_ns: whole.duration_ns.saturating_sub(seen.duration_ns),
            ..*whole
        };
        (rest.calls > 0).then(|| Action::of_setup(record, &rest))
    }

    pub fn waiting(&self) -> impl Iterator<Item = &Action> {
        self.open.values().map(|(_, action)| action)
    }

    /// Stops waiting for the sequences that `on` selects, and returns them, oldest first.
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

/// Whether `next` can follow `last` on the same descriptor. If one uses it as a filesystem context
/// and the other as a mount, the descriptor was closed and its number reused.
fn continues(last: Syscall, next: Syscall) -> bool {
    let is_context = matches!(last, Syscall::Fsopen | Syscall::Fspick | Syscall::Fsconfig);
    next != Syscall::Unknown && is_context == matches!(next, Syscall::Fsconfig | Syscall::Fsmount)
}

/// Marks an unfinished sequence as abandoned, unless it is a plain `open_tree`, which needs no
/// sequel. Returns `None` for mountscope's own sequences: it probes FUSE servers through detached
/// mounts that it never means to attach.
fn abandoned(action: Action) -> Option<Action> {
    let is_ours = action
        .comm()
        .is_some_and(|comm| [b"mountscope", WORKER_NAME.to_bytes()].contains(&&**comm));
    (!is_ours).then(|| Action { abandoned: action.operation != Kind::OpenTree, ..action })
}
