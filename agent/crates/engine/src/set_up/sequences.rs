//! Tells which calls make a mount, and joins the calls of the new mount API, which names the source in one call,
//! fails in another, and names the target only in the last.

use foldhash::HashMap;
use mountscope_bpf::probes::calls::TracedCall;
use mountscope_model::event::{Flag, Monotonic, Syscall, Text};

/// With this many threads in a sequence, all are forgotten. Nearly all of them have then given theirs up.
const MAX_SEQUENCES: usize = 1024;

/// A try at making a mount, which has succeeded or failed with its latest call.
#[derive(Clone, Default)]
pub struct Mounting {
    pub started: Monotonic,
    pub source: Option<Text>,
    pub target: Option<Text>,
    pub fstype: Option<Text>,
}

/// By the id of the calling thread.
#[derive(Default)]
pub struct Sequences(HashMap<u32, Mounting>);

impl Sequences {
    pub fn follow(&mut self, TracedCall { call, .. }: &TracedCall) -> Option<Mounting> {
        let thread = call.id.thread;
        let own = || Mounting {
            started: call.id.started,
            source: call
                .resolved_source
                .as_ref()
                .or(call.source.as_ref())
                .filter(|source| !source.is_empty())
                .cloned(),
            target: call.place().cloned(),
            fstype: call.fstype.clone().filter(|_| !call.ignores_type()),
        };
        match call.syscall {
            Syscall::Mount => {
                let changes_a_mount = call.has_flag(Flag::MS_REMOUNT)
                    || call.has_flag(Flag::MS_MOVE)
                    || call.has_propagation_flag() && !call.has_flag(Flag::MS_BIND);
                (!changes_a_mount).then(own)
            }
            Syscall::Fsopen if call.error.is_none() => {
                if self.0.len() >= MAX_SEQUENCES {
                    self.0.clear();
                }
                self.0.insert(thread, own());
                None
            }
            Syscall::Fsopen => Some(own()),
            Syscall::Fsconfig | Syscall::Fsmount => {
                let sequence = self.0.get_mut(&thread)?;
                sequence.source = own().source.or(sequence.source.take());
                call.error.as_ref().and_then(|_| self.0.remove(&thread))
            }
            Syscall::MoveMount if call.has_flag(Flag::MOVE_MOUNT_F_EMPTY_PATH) => Some(Mounting {
                target: call.place().cloned(),
                ..self.0.remove(&thread).unwrap_or_else(own)
            }),
            // What follows reconfigures a filesystem that is mounted already.
            Syscall::Fspick => self.0.remove(&thread).and(None),
            _ => None,
        }
    }
}
