//! Holds back the calls that make a detached mount, until that is attached or something goes wrong with it.
//!
//! A mount that is never attached changes no namespace. A health check makes one so that it holds no real mount, and
//! reads fusectl through one. At each `exec`, runc 1.2 and later make a private procfs, and an overlay that protects
//! their own executable. A new filesystem of any other type may have touched a disk or a server, so its calls are never
//! held back.

use foldhash::HashMap;
use mountscope_model::{
    event::{Call, Event, Flag, Monotonic, Payload, Process, Syscall},
    fstype::{Driver, FsType},
};

use super::HOLD_TIME;

/// When this many are held, the older half is forgotten early.
const MAX_MOUNTS: usize = 1024;
const MAX_CALLS: usize = 16;

/// A process, or a thread if its process is not known, and the number of one of its descriptors.
pub type Descriptor = (Result<u32, u32>, i32);

#[derive(Default)]
pub struct DetachedMounts {
    /// The calls that have led to each descriptor. The newer of the two maps replaces the older now and then.
    calls: [HashMap<Descriptor, Vec<Event>>; 2],
    replaced_at: Monotonic,
}

impl DetachedMounts {
    /// Gives the descriptor with which a call is to be kept, if it is to be held back.
    pub fn judge(
        &mut self,
        call: &Call,
        process: &Process,
        stands_out: bool,
        due: &mut Vec<Event>,
    ) -> Option<Descriptor> {
        let descriptor = |fd| (process.pid.ok_or(call.id.thread), fd);
        let earlier = call.fd.and_then(|fd| self.take(descriptor(fd)));
        // A descriptor's number is given out again only after it has been closed.
        call.result_fd.and_then(|fd| self.take(descriptor(fd)));
        let is_held = !stands_out
            && match (call.syscall, &earlier) {
                (Syscall::OpenTree, _) => true,
                (Syscall::Fsopen, _) => call.fstype.as_deref().is_some_and(is_made_for_private_use),
                (Syscall::Fsconfig | Syscall::Fsmount, Some(earlier)) => earlier.len() < MAX_CALLS,
                (Syscall::MountSetattr, Some(earlier)) => {
                    earlier.len() < MAX_CALLS && is_detached(earlier)
                }
                _ => false,
            };
        let Some(held_with) = call.result_fd.or(call.fd).filter(|_| is_held).map(descriptor) else {
            due.extend(earlier.into_iter().flatten());
            return None;
        };
        if self.calls[0].len() >= MAX_MOUNTS / 2 {
            self.forget_older();
        }
        self.calls[0].insert(held_with, earlier.unwrap_or_default());
        Some(held_with)
    }

    pub fn keep(&mut self, descriptor: Descriptor, event: Event) {
        let calls = self.calls[0].entry(descriptor).or_default();
        // Events are large, and most descriptors get only one.
        calls.reserve_exact(1);
        calls.push(event);
    }

    pub fn forget_old(&mut self, now: Monotonic) {
        if now - self.replaced_at >= HOLD_TIME {
            self.replaced_at = now;
            self.forget_older();
        }
    }

    pub fn release_all(&mut self, due: &mut Vec<Event>) {
        due.extend(self.calls.iter_mut().flat_map(HashMap::drain).flat_map(|(_, calls)| calls));
    }

    fn forget_older(&mut self) {
        self.calls.swap(0, 1);
        self.calls[0].clear();
    }

    fn take(&mut self, descriptor: Descriptor) -> Option<Vec<Event>> {
        self.calls.iter_mut().find_map(|calls| calls.remove(&descriptor))
    }
}

fn is_made_for_private_use(fstype: &[u8]) -> bool {
    matches!(FsType::named(fstype).driver, Driver::Fusectl | Driver::Overlay | Driver::Proc)
}

/// A plain `open_tree` gives a handle on a real mount, so a change through that is a real one.
fn is_detached(calls: &[Event]) -> bool {
    calls.first().is_some_and(|event| match &event.body.payload {
        Payload::Call { call } => {
            call.syscall == Syscall::Fsopen || call.has_flag(Flag::OPEN_TREE_CLONE)
        }
        _ => false,
    })
}
