//! Writes the path of a dentry, as the current process sees it.

use mountscope_abi::Field;

use super::{
    kernel::{Address, current, fresh},
    loops::{global, repeat},
    output::{Buffer, NAME_BYTES},
};

/// The square of this is how many directories and mounts may lie between a dentry and the root.
const CLIMB_BATCH: u32 = 16;
/// No dentry has this address, and no failed read gives it.
const ARRIVED: Address = Address(1);

/// The id of the mount whose root is the current process's root, or zero if that is a directory inside a mount.
#[inline(always)]
pub fn root_mount_id() -> u32 {
    let fs = current().follow(Field::TaskFs);
    let mount = fs.follow(Field::FsRootMount).container(Field::MountVfs);
    let id = mount.read::<u32>(Field::MountId);
    if mount.follow(Field::MountRoot) == fs.follow(Field::FsRootDentry) { id } else { 0 }
}

/// Appends each name from a dentry upwards. Returns whether they have reached the process's root, which they do
/// not from a detached mount.
#[inline(always)]
pub fn push_names(buffer: &mut Buffer, vfsmount: Address, dentry: Address) -> bool {
    let fs = current().follow(Field::TaskFs);
    let root_mount = fs.follow(Field::FsRootMount).container(Field::MountVfs);
    (buffer.cursor, buffer.goal) = (dentry, vfsmount.container(Field::MountVfs));
    buffer.root = [fs.follow(Field::FsRootDentry), root_mount];
    let slot = buffer.slot();
    repeat(CLIMB_BATCH, || climb_batch(slot));
    fresh(&buffer.cursor) == ARRIVED
}

global! {
    fn climb_batch(slot) -> bool {
        repeat(CLIMB_BATCH, || climb_step(slot))
    }
}

global! {
    fn climb_step(slot) -> bool {
        Buffer::in_slot(slot).is_some_and(climb)
    }
}

/// Moves the buffer's cursor, which is a dentry in the mount `goal`, one directory or one mount up. The
/// cursor becomes [`ARRIVED`] when it has reached the root.
#[inline(always)]
fn climb(buffer: &mut Buffer) -> bool {
    let dentry = buffer.cursor;
    let mount = buffer.goal;
    if dentry == buffer.root[0] && mount == buffer.root[1] {
        buffer.cursor = ARRIVED;
        return false;
    }
    if dentry == mount.follow(Field::MountRoot) {
        buffer.cursor = mount.follow(Field::MountPoint);
        buffer.goal = mount.follow(Field::MountParent);
        return buffer.goal != mount;
    }
    let name = dentry.follow(Field::DentryName);
    buffer.cursor = dentry.follow(Field::DentryParent);
    buffer.cursor != dentry && buffer.push::<NAME_BYTES>(|room| name.copy_string(room))
}
