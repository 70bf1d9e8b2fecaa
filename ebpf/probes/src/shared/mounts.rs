//! Turns a `struct mount` into a `MountRecord`.

use aya_ebpf::{macros::map, maps::LruHashMap};
use mountscope_abi::{Counter, Field, MASTERS, MountRecord, RecordKind, Task, mount_bits};

use super::{
    in_flight,
    kernel::{Address, copy, current_tid, fresh, has, now, setting},
    loops::{global, repeat},
    output::{Buffer, NAME_BYTES, PATH_BYTES, Urgency, count},
    task,
};

/// The addresses of the dentries on the paths of reported mounts. `hooks` reports when one of them
/// is renamed or deleted, since that changes a mount's path. The agent sets the map's size.
#[map]
pub static WATCHED: LruHashMap<u64, u8> = LruHashMap::with_max_entries(1, 0);

const OWN_FIELDS: u32 = mount_bits::OWN_ROOT | mount_bits::OWN_SOURCE;
const MNT_UNBINDABLE: u32 = 0x2000;
const T_UNBINDABLE: u32 = 2;
/// A chain of dentries is followed for this many batches of this many links. A record fills up sooner.
const CHAIN_BATCH: u32 = 46;

/// Sends a `MountRecord` of `kind`, or counts its loss. This fills in the thread and the call that
/// caused the change, and `fill` adds the rest.
#[inline(always)]
pub fn report(kind: RecordKind, fill: impl FnOnce(&mut Buffer)) {
    let mut cause = Task::default();
    let mut call_started = 0;
    let mut urgency = Urgency::Normal;
    match in_flight::of_thread(current_tid()) {
        Some(call) => {
            copy(&mut cause, &call.task);
            call_started = call.started;
            urgency = Urgency::of(call);
        }
        None => task::describe_current(&mut cause),
    }
    let sent = Buffer::with(|buffer| {
        let record = buffer.start::<MountRecord>();
        record.kind = kind as u32;
        record.time = now();
        copy(&mut record.task, &cause);
        record.call_started = call_started;
        fill(buffer);
        // Only the filesystem can print the rest of such a mount, and only while it is mounted.
        let lacks_fields = fresh(&buffer.head::<MountRecord>().bits) & OWN_FIELDS != 0;
        let is_urgent =
            lacks_fields && urgency != Urgency::Routine || kind == RecordKind::DentryChanged;
        buffer.send_as(if is_urgent { Urgency::Urgent } else { urgency })
    });
    if !sent {
        count(Counter::LostChanges);
    }
}

/// Fills in the `MountRecord` at the head of `buffer`, and appends its strings.
#[inline(always)]
pub fn describe(buffer: &mut Buffer, mount: Address) {
    describe_in_slot(buffer.slot(), mount.0);
}

global! {
    fn describe_in_slot(slot, mount) -> bool {
        Buffer::in_slot(slot).map(|buffer| fill(buffer, Address(mount))).is_some()
    }
}

#[inline(always)]
fn fill(buffer: &mut Buffer, mount: Address) {
    let parent = mount.follow(Field::MountParent);
    let superblock = mount.follow(Field::MountSuper);
    let root = mount.follow(Field::MountRoot);
    let operations = superblock.follow(Field::SuperOperations);

    let record = buffer.head::<MountRecord>();
    record.address = mount.0;
    record.parent_address = parent.0;
    if has(Field::MountUniqueId) {
        record.unique_id = mount.read(Field::MountUniqueId);
        record.parent_unique_id = parent.read(Field::MountUniqueId);
    }
    record.id = mount.read(Field::MountId);
    record.parent = parent.read(Field::MountId);
    record.dev = superblock.read(Field::SuperDev);
    record.flags = mount.read(Field::MountFlags);
    record.super_flags = superblock.read(Field::SuperFlags);
    record.group = mount.read(Field::MountGroup);
    read_masters(mount, &mut record.masters);
    let unbindable = if has(Field::MountTreeFlags) {
        mount.read::<u32>(Field::MountTreeFlags) & T_UNBINDABLE
    } else {
        record.flags & MNT_UNBINDABLE
    };
    mark(record, mount_bits::UNBINDABLE, unbindable != 0);
    mark(record, mount_bits::IDMAPPED, is_idmapped(mount));
    mark(record, mount_bits::OWN_ROOT, !operations.follow(Field::ShowsPath).is_null());
    mark(record, mount_bits::OWN_SOURCE, !operations.follow(Field::ShowsSource).is_null());

    let complete = buffer
        .push_string::<NAME_BYTES>(superblock.follow(Field::SuperType).follow(Field::TypeName))
        && buffer.push_string::<NAME_BYTES>(superblock.follow(Field::SuperSubtype))
        && buffer.push_string::<PATH_BYTES>(mount.follow(Field::MountSource))
        && push_chain(buffer.slot(), root.0, 0)
        && push_chain(
            buffer.slot(),
            mount.follow(Field::MountPoint).0,
            parent.follow(Field::MountRoot).0,
        );
    // This check comes after `push_chain` has begun to watch the root. So a deletion is either seen
    // here or reported later, and cannot be missed in between.
    mark(
        buffer.head(),
        mount_bits::ROOT_DELETED,
        root.follow(Field::DentryHashed).is_null() && root.follow(Field::DentryParent) != root,
    );
    mark(buffer.head(), mount_bits::COMPLETE, complete);
}

#[inline(always)]
fn mark(record: &mut MountRecord, bit: u32, on: bool) {
    // Without `fresh`, the verifier would track the value, and check the rest of the program once
    // for each combination of bits.
    if on {
        record.bits = fresh(&record.bits) | bit;
    }
}

#[inline(never)]
fn read_masters(mut mount: Address, groups: &mut [u32; MASTERS]) {
    for group in groups {
        mount = mount.follow(Field::MountMaster);
        if mount.is_null() {
            break;
        }
        *group = mount.read(Field::MountGroup);
    }
}

/// Whether the mount is idmapped. The kernel tells by comparing the mount's idmap with the static
/// `nop_mnt_idmap`, whose address the probes do not know. So this looks for what that one lacks:
/// extents, or on older kernels an owner other than the initial user namespace. The oldest kernels
/// have no idmap, and give such a mount another user namespace than its superblock's.
#[inline(never)]
fn is_idmapped(mount: Address) -> bool {
    if has(Field::IdmapExtents) {
        mount.follow(Field::MountIdmap).read::<u32>(Field::IdmapExtents) != 0
    } else if has(Field::IdmapOwner) {
        !mount
            .follow(Field::MountIdmap)
            .follow(Field::IdmapOwner)
            .follow(Field::UserNsParent)
            .is_null()
    } else {
        has(Field::MountUserNs)
            && mount.follow(Field::MountUserNs)
                != mount.follow(Field::MountSuper).follow(Field::SuperUserNs)
    }
}

global! {
    /// Appends the dentries from `dentry` up to `top`, or up to the filesystem's root.
    fn push_chain(slot, dentry, top) -> bool {
        let Some(buffer) = Buffer::in_slot(slot) else { return false };
        (buffer.cursor, buffer.goal) = (Address(dentry), Address(top));
        repeat(CHAIN_BATCH, || push_links(slot));
        fresh(&buffer.cursor).is_null() && buffer.push_word(0)
    }
}

global! {
    fn push_links(slot) -> bool {
        repeat(CHAIN_BATCH, || push_link(slot))
    }
}

global! {
    fn push_link(slot) -> bool {
        Buffer::in_slot(slot).is_some_and(step_up)
    }
}

/// Appends the dentry at the buffer's cursor, and moves the cursor up towards the goal. It leaves the
/// cursor null if that has reached the goal or the filesystem's root.
#[inline(always)]
fn step_up(buffer: &mut Buffer) -> bool {
    let dentry = buffer.cursor;
    let parent = dentry.follow(Field::DentryParent);
    if dentry == buffer.goal || parent == dentry {
        buffer.cursor = Address::NULL;
        return false;
    }
    // The dentry is watched before its name is read, so that no rename can go unnoticed.
    if setting(|settings| &settings.watch_dentries) != 0 && WATCHED.get_ptr(dentry.0).is_none() {
        let _ = WATCHED.insert(dentry.0, 0, 0);
    }
    let pushed = buffer.push_word(dentry.0)
        && buffer.push_string::<NAME_BYTES>(dentry.follow(Field::DentryName));
    if pushed {
        buffer.cursor = parent;
    }
    pushed
}
