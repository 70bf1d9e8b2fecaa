//! Turns a `struct mount` into a `MountRecord`.

use aya_ebpf::{macros::map, maps::LruHashMap};
use mountscope_abi::{Counter, Field, MASTERS, MountRecord, RecordKind, Task, mount_bits};

use crate::{
    calls,
    kernel::{Address, Walk, current_tid, fresh, has, now, setting},
    output::{Buffer, NAME_BYTES, PATH_BYTES, count},
    task,
};

/// The dentries in the chains that were reported. The agent sets its size.
#[map]
pub static WATCHED: LruHashMap<u64, u8> = LruHashMap::with_max_entries(1, 0);

const MNT_UNBINDABLE: u32 = 0x2000;
const T_UNBINDABLE: u32 = 2;
/// More links than a record has room for.
const CHAIN_LINKS: u32 = 2048;

/// Sends a record of `kind` with its cause and whatever `fill` adds, or counts its loss.
#[inline(always)]
pub fn report(kind: RecordKind, fill: impl FnOnce(&mut Buffer)) {
    let mut cause = Task::default();
    let mut call_started = 0;
    match calls::in_flight(current_tid()) {
        Some(call) => {
            cause = call.task;
            call_started = call.started;
        }
        None => task::describe_current(&mut cause),
    }
    let sent = Buffer::with(|buffer| {
        let record = buffer.start::<MountRecord>();
        record.kind = kind as u32;
        record.time = now();
        record.task = cause;
        record.call_started = call_started;
        fill(buffer);
        buffer.send()
    });
    if !sent {
        count(Counter::LostChanges);
    }
}

/// Fills in the `MountRecord` at the head of `buffer`, and appends its strings.
#[inline(never)]
pub fn describe(buffer: &mut Buffer, mount: Address) {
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
        && push_chain(buffer, root, Address::NULL)
        && push_chain(buffer, mount.follow(Field::MountPoint), parent.follow(Field::MountRoot));
    // Only now is the root watched, so that a later deletion is reported.
    mark(
        buffer.head(),
        mount_bits::ROOT_DELETED,
        root.follow(Field::DentryHashed).is_null() && root.follow(Field::DentryParent) != root,
    );
    mark(buffer.head(), mount_bits::COMPLETE, complete);
}

#[inline(always)]
fn mark(record: &mut MountRecord, bit: u32, on: bool) {
    // Read afresh, or the verifier follows each combination of bits apart.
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

/// The kernel compares with a static that has no name here, so go by what that one lacks.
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

/// Appends the dentries from `dentry` up to `top`, or up to the filesystem's root.
#[inline(never)]
fn push_chain(buffer: &mut Buffer, dentry: Address, top: Address) -> bool {
    buffer.cursor = dentry;
    buffer.goal = top;
    Chain(buffer).run(CHAIN_LINKS);
    fresh(&buffer.cursor).is_null() && buffer.push_word(0)
}

/// Leaves the buffer's cursor null if it reached the top.
struct Chain<'a>(&'a mut Buffer);

impl Walk for Chain<'_> {
    #[inline(always)]
    fn step(&mut self) -> bool {
        let dentry = self.0.cursor;
        let parent = dentry.follow(Field::DentryParent);
        if dentry == self.0.goal || parent == dentry {
            self.0.cursor = Address::NULL;
            return false;
        }
        // Before its name is read, so that no rename can fall between the two.
        if setting(|s| &s.watch_dentries) != 0 && WATCHED.get_ptr(dentry.0).is_none() {
            let _ = WATCHED.insert(dentry.0, 0, 0);
        }
        let pushed = self.0.push_word(dentry.0)
            && self.0.push_string::<NAME_BYTES>(dentry.follow(Field::DentryName));
        if pushed {
            self.0.cursor = parent;
        }
        pushed
    }
}
