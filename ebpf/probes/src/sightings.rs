//! Describes mounts for the `fanotify` source, whose events carry only an id.
//!
//! By the time that the agent asks the kernel about that id, a short-lived mount is gone. So these
//! probes describe each mount as it is attached. Such a description is called a *sighting*.

use aya_ebpf::{macros::raw_tracepoint, programs::RawTracePointContext};
use mountscope_abi::{Field, InFlight, MountRecord, RecordKind, Syscall};

use crate::{
    kernel::{Address, Walk, fresh},
    mounts,
    output::Buffer,
    task,
};

const FS_MNT_ATTACH: u32 = 0x0100_0000;
const FS_MNT_DETACH: u32 = 0x0200_0000;
/// The greatest depth of a red-black tree of 2^24 mounts.
const TREE_DEPTH: u32 = 48;

/// Reports a mount that was attached or detached. It runs under the namespace lock, just before
/// fanotify queues its own event for the same change.
#[raw_tracepoint]
fn fsnotify(ctx: RawTracePointContext) -> i32 {
    let mask: u32 = ctx.arg(0);
    if mask & (FS_MNT_ATTACH | FS_MNT_DETACH) != 0 {
        report(Address(ctx.arg(1)), mask & FS_MNT_ATTACH != 0);
    }
    0
}

#[inline(always)]
fn report(notice: Address, attached: bool) {
    let ns = notice.follow(Field::NoticeNs);
    if !task::is_home(ns) {
        return;
    }
    let unique_id: u64 = notice.read(Field::NoticeId);
    let kind = if attached { RecordKind::Attached } else { RecordKind::Detached };
    mounts::report(kind, |buffer| {
        buffer.head::<MountRecord>().unique_id = unique_id;
        if attached {
            buffer.cursor = ns.follow(Field::MountNsNewest);
            if id_at(buffer.cursor) != unique_id {
                buffer.cursor = ns.follow(Field::MountNsTree);
                Search(buffer).run(TREE_DEPTH);
            }
            let node = fresh(&buffer.cursor);
            if id_at(node) == unique_id {
                mounts::describe(buffer, node.container(Field::MountNode));
            }
        }
    });
}

/// Describes the newest mount of the home namespace after a call that may have attached one, since
/// it is most likely the mount that the call made. This serves kernels that lack the `fsnotify`
/// tracepoint.
#[inline(always)]
pub fn describe_newest(call: &InFlight, result: i64) {
    let attaches =
        call.syscall == Syscall::Mount as u32 || call.syscall == Syscall::MoveMount as u32;
    let ns = task::mount_ns();
    if result == 0 && attaches && task::is_home(ns) {
        let newest = ns.follow(Field::MountNsNewest).container(Field::MountNode);
        mounts::report(RecordKind::Described, |buffer| mounts::describe(buffer, newest));
    }
}

#[inline(always)]
fn id_at(node: Address) -> u64 {
    node.container(Field::MountNode).read(Field::MountUniqueId)
}

/// Moves the buffer's cursor down the namespace's tree, towards the record's unique id.
struct Search<'a>(&'a mut Buffer);

impl Walk for Search<'_> {
    #[inline(always)]
    fn step(&mut self) -> bool {
        let node = self.0.cursor;
        let (found, wanted) = (id_at(node), self.0.head::<MountRecord>().unique_id);
        if node.is_null() || found == wanted {
            return false;
        }
        self.0.cursor = if wanted < found {
            node.follow(Field::NodeLeft)
        } else {
            node.follow(Field::NodeRight)
        };
        true
    }
}
