//! Describes mounts for the `fanotify` source, whose events carry only an id.
//!
//! By the time that the agent asks the kernel about that id, a short-lived mount is gone. So these
//! probes describe each mount as it is attached. Such a description is called a *sighting*.

use aya_ebpf::{macros::raw_tracepoint, programs::RawTracePointContext};
use mountscope_abi::{Field, InFlight, MountRecord, RecordKind, Syscall};

use crate::shared::{
    functions::{Arguments, on_entry},
    kernel::{Address, fresh},
    loops::{global, repeat},
    mounts,
    output::{Buffer, REPLIES},
    task,
};

const FS_MNT_ATTACH: u32 = 0x0100_0000;
const FS_MNT_DETACH: u32 = 0x0200_0000;
/// The greatest depth of a red-black tree of 2^24 mounts.
const TREE_DEPTH: u32 = 48;

/// Reports a mount that was attached or detached, on the entry of `fsnotify_mnt`. It runs under the
/// namespace lock, just before fanotify queues its own event for the same change.
#[inline(always)]
fn sighting(call: &impl Arguments) {
    if !task::is_home(call.argument(1)) {
        return;
    }
    let mount = call.argument(2).container(Field::MountVfs);
    if call.argument(0).0 as u32 & FS_MNT_ATTACH != 0 {
        mounts::report(RecordKind::Attached, |buffer| mounts::describe(buffer, mount));
    } else {
        mounts::report(RecordKind::Detached, |buffer| {
            buffer.head::<MountRecord>().unique_id = mount.read(Field::MountUniqueId);
        });
    }
}
on_entry!(sighting);

/// Does the same from a tracepoint, which gives only the mount's id, and which runs for the events of
/// files too.
#[raw_tracepoint]
fn fsnotify(ctx: RawTracePointContext) -> i32 {
    let mask: u32 = ctx.arg(0);
    if mask & (FS_MNT_ATTACH | FS_MNT_DETACH) != 0 {
        report(Address(ctx.arg(1)), mask & FS_MNT_ATTACH != 0);
    }
    0
}

#[inline(always)]
fn report(notification: Address, attached: bool) {
    let ns = notification.follow(Field::NotificationNs);
    if !task::is_home(ns) {
        return;
    }
    let unique_id: u64 = notification.read(Field::NotificationId);
    let kind = if attached { RecordKind::Attached } else { RecordKind::Detached };
    mounts::report(kind, |buffer| {
        buffer.head::<MountRecord>().unique_id = unique_id;
        if attached {
            find_and_describe(buffer, ns, unique_id);
        }
    });
}

/// The agent runs this to get the present state of a mount in its namespace. The argument is the mount's
/// unique id. There is a reply only if the mount was found.
#[raw_tracepoint]
fn describe_by_id(ctx: RawTracePointContext) -> i32 {
    Buffer::with(|buffer| {
        let record = buffer.start::<MountRecord>();
        (record.kind, record.unique_id) = (RecordKind::Described as u32, ctx.arg(0));
        find_and_describe(buffer, task::mount_ns(), ctx.arg(0))
            && buffer.head::<MountRecord>().unique_id == ctx.arg::<u64>(0)
            && buffer.send_to(&REPLIES, 0)
    });
    0
}

/// The agent runs this to list the mounts of its namespace. It replies with the lowest unique id that is
/// above its argument, or zero, and with the namespace's count of mounts.
#[raw_tracepoint]
fn next_mount_id(ctx: RawTracePointContext) -> i32 {
    Buffer::with(|buffer| {
        let ns = task::mount_ns();
        buffer.start::<MountRecord>().unique_id = ctx.arg::<u64>(0) + 1;
        (buffer.cursor, buffer.goal) = (ns.follow(Field::MountNsTree), Address::NULL);
        let slot = buffer.slot();
        repeat(TREE_DEPTH, || search_step(slot));
        let next = fresh(&buffer.goal);
        let id = if next.is_null() { 0 } else { id_at(next) };
        let count = u64::from(ns.read::<u32>(Field::MountNsCount));
        REPLIES.output::<[u64; 2]>(&[id, count], 0).is_ok()
    });
    0
}

/// Describes the mount of `ns` that has this id, which the buffer's record must hold already.
#[inline(always)]
fn find_and_describe(buffer: &mut Buffer, ns: Address, unique_id: u64) -> bool {
    buffer.cursor = ns.follow(Field::MountNsNewest);
    if id_at(buffer.cursor) != unique_id {
        buffer.cursor = ns.follow(Field::MountNsTree);
        let slot = buffer.slot();
        repeat(TREE_DEPTH, || search_step(slot));
    }
    let node = fresh(&buffer.cursor);
    let is_found = id_at(node) == unique_id;
    if is_found {
        mounts::describe(buffer, node.container(Field::MountNode));
    }
    is_found
}

/// Describes the newest mount of the home namespace after a call that may have attached one, since
/// it is most likely the mount that the call made. This serves hosts on which neither of
/// the probes above can be attached.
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

global! {
    fn search_step(slot) -> bool {
        Buffer::in_slot(slot).is_some_and(descend)
    }
}

/// Moves the buffer's cursor down the namespace's tree, towards the record's unique id. `goal` becomes the
/// node with the lowest id so far that is not below that one.
#[inline(always)]
fn descend(buffer: &mut Buffer) -> bool {
    let node = buffer.cursor;
    if node.is_null() {
        return false;
    }
    let found = id_at(node);
    let wanted = buffer.head::<MountRecord>().unique_id;
    if found < wanted {
        buffer.cursor = node.follow(Field::NodeRight);
        return true;
    }
    buffer.goal = node;
    if found != wanted {
        buffer.cursor = node.follow(Field::NodeLeft);
    }
    found != wanted
}
