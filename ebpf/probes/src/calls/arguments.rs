//! Copies the arguments of a traced call into its record.
//!
//! This file knows which argument of each syscall is the source, the target and so on. Where an
//! argument is a descriptor, it looks up the type of the filesystem behind it.

use mountscope_abi::{CallRecord, Field, InFlight, Syscall, call_bits};

use super::binds;
use crate::shared::{
    kernel::{Address, UserAddress, current},
    output::{Buffer, NAME_BYTES, PATH_BYTES},
    task,
};

const MOUNT: u32 = Syscall::Mount as u32;
const UMOUNT2: u32 = Syscall::Umount2 as u32;
const OLD_UMOUNT: u32 = Syscall::OLD_UMOUNT as u32;
const FSOPEN: u32 = Syscall::Fsopen as u32;
const FSCONFIG: u32 = Syscall::Fsconfig as u32;
const FSMOUNT: u32 = Syscall::Fsmount as u32;
const FSPICK: u32 = Syscall::Fspick as u32;
const MOVE_MOUNT: u32 = Syscall::MoveMount as u32;
const OPEN_TREE: u32 = Syscall::OpenTree as u32;
const OPEN_TREE_ATTR: u32 = Syscall::OpenTreeAttr as u32;
const MOUNT_SETATTR: u32 = Syscall::MountSetattr as u32;
const PIVOT_ROOT: u32 = Syscall::PivotRoot as u32;

const MNT_DETACH: u64 = 2;
pub const MS_REMOUNT: u64 = 0x20;
pub const MS_BIND: u64 = 0x1000;
const MS_MOVE: u64 = 0x2000;
pub const AT_FDCWD: i32 = -100;
const FSCONFIG_SET_STRING: u32 = 1;
const FSCONFIG_SET_PATH: u32 = 3;
const FSCONFIG_SET_PATH_EMPTY: u32 = 4;

/// The address of the call's target path, or zero.
#[inline(always)]
pub fn target(syscall: u32, arguments: &[u64; 5]) -> u64 {
    match syscall {
        UMOUNT2 | OLD_UMOUNT | PIVOT_ROOT => arguments[0],
        MOUNT | FSPICK | MOUNT_SETATTR => arguments[1],
        MOVE_MOUNT => arguments[3],
        _ => 0,
    }
}

/// The descriptor from which the call's target is looked up, if it is a relative path.
#[inline(always)]
pub fn target_directory(call: &InFlight) -> u64 {
    match call.syscall {
        MOVE_MOUNT => call.arguments[2],
        FSPICK | MOUNT_SETATTR => call.arguments[0],
        _ => AT_FDCWD as u64,
    }
}

/// The descriptor and the address of the path that the call binds or moves. The address is zero for
/// any other call.
#[inline(always)]
pub fn source_path(call: &InFlight) -> (u64, u64) {
    let [first, second, _, flags, _] = call.arguments;
    match call.syscall {
        MOUNT if flags & (MS_BIND | MS_MOVE) != 0 && flags & MS_REMOUNT == 0 => {
            (AT_FDCWD as u64, first)
        }
        MOVE_MOUNT | OPEN_TREE | OPEN_TREE_ATTR => (first, second),
        _ => (0, 0),
    }
}

/// Completes the `CallRecord` at the head of `buffer`, and appends its strings. `detached` is a mount
/// that the call has unmounted and whose teardown is still to run, or null.
#[inline(always)]
pub fn append<const FINDS_BINDS: bool>(
    buffer: &mut Buffer,
    call: &InFlight,
    result: i64,
    detached: Address,
) {
    let [first, second, third, fourth, fifth] = call.arguments;
    let target = target(call.syscall, &call.arguments);
    let source = match call.syscall {
        MOUNT => first,
        MOVE_MOUNT | OPEN_TREE | OPEN_TREE_ATTR | PIVOT_ROOT => second,
        _ => 0,
    };
    push_user(buffer, source, call_bits::SOURCE);
    push_user(buffer, target, call_bits::TARGET);
    match call.syscall {
        MOUNT => {
            push_user(buffer, third, call_bits::FSTYPE);
            push_user(buffer, fifth, call_bits::OPTIONS);
            let bound =
                if FINDS_BINDS && result == 0 { binds::made_by(call) } else { Address::NULL };
            if !bound.is_null() {
                push_type_of(buffer, bound.follow(Field::MountSuper), call_bits::BOUND_TYPE);
            }
        }
        // A lazy unmount gets no type: it may have detached a tree of mounts of several types.
        UMOUNT2 if !detached.is_null() && second & MNT_DETACH == 0 => {
            push_type_of(buffer, detached.follow(Field::MountSuper), call_bits::FSTYPE);
        }
        FSOPEN => push_user(buffer, first, call_bits::FSTYPE),
        FSMOUNT => push_context_type(buffer, first),
        FSCONFIG => {
            push_context_type(buffer, first);
            push_user(buffer, third, call_bits::OPTIONS);
            if matches!(
                second as u32,
                FSCONFIG_SET_STRING | FSCONFIG_SET_PATH | FSCONFIG_SET_PATH_EMPTY
            ) {
                push_user(buffer, fourth, call_bits::VALUE);
            }
        }
        MOVE_MOUNT if first_byte(second) == 0 => push_mount_type(buffer, first, call_bits::FSTYPE),
        OPEN_TREE | OPEN_TREE_ATTR if result >= 0 => {
            push_mount_type(buffer, result as u64, call_bits::BOUND_TYPE);
        }
        _ => {}
    }
    let record = buffer.head::<CallRecord>();
    if matches!(call.syscall, MOUNT_SETATTR | OPEN_TREE_ATTR) && fourth != 0 {
        UserAddress(fourth).load_into(&mut record.attributes);
    }
    if target != 0 {
        record.anchor = anchor(target_directory(call), first_byte(target) == b'/');
    }
}

#[inline(always)]
fn first_byte(string: u64) -> u8 {
    let mut byte = 0;
    UserAddress(string).load_into(&mut byte);
    byte
}

/// Appends a string from the caller's memory, and sets `bit` in the record if that worked.
#[inline(never)]
fn push_user(buffer: &mut Buffer, string: u64, bit: u32) {
    if string != 0 && buffer.push::<PATH_BYTES>(|room| UserAddress(string).copy_string(room)) {
        buffer.head::<CallRecord>().bits |= bit;
    }
}

#[inline(always)]
fn push_type_of(buffer: &mut Buffer, superblock: Address, bit: u32) {
    push_type(buffer, superblock.follow(Field::SuperType), bit);
}

#[inline(always)]
fn push_type(buffer: &mut Buffer, fstype: Address, bit: u32) {
    if buffer.push::<NAME_BYTES>(|room| fstype.follow(Field::TypeName).copy_string(room)) {
        buffer.head::<CallRecord>().bits |= bit;
    }
}

/// Appends the filesystem type of a descriptor from `fsopen` or `fspick`. If the descriptor has a
/// superblock already, this also records its device.
#[inline(never)]
fn push_context_type(buffer: &mut Buffer, descriptor: u64) {
    let file = task::file(descriptor);
    // Only the private data of an `[fscontext]` file is a `struct fs_context`, and the caller may
    // have passed any descriptor. The first eight bytes of the name tell them apart.
    let name: u64 = file.follow(Field::FileDentry).follow(Field::DentryName).load();
    if name != u64::from_ne_bytes(*b"[fsconte") {
        return;
    }
    let context = file.follow(Field::FilePrivate);
    push_type(buffer, context.follow(Field::ContextType), call_bits::FSTYPE);
    let root = context.follow(Field::ContextRoot);
    if !root.is_null() {
        buffer.head::<CallRecord>().dev = root.follow(Field::DentrySuper).read(Field::SuperDev);
    }
}

#[inline(never)]
fn push_mount_type(buffer: &mut Buffer, descriptor: u64, bit: u32) {
    let file = task::file(descriptor);
    if !file.is_null() {
        push_type_of(buffer, file.follow(Field::FileDentry).follow(Field::DentrySuper), bit);
    }
}

/// The id of the mount at whose root a path walk starts, or zero if it starts further down.
#[inline(never)]
fn anchor(directory: u64, absolute: bool) -> u32 {
    let fs = current().follow(Field::TaskFs);
    let (vfsmount, dentry) = if absolute {
        (fs.follow(Field::FsRootMount), fs.follow(Field::FsRootDentry))
    } else if directory as i32 == AT_FDCWD {
        (fs.follow(Field::FsCwdMount), fs.follow(Field::FsCwdDentry))
    } else {
        let file = task::file(directory);
        (file.follow(Field::FileMount), file.follow(Field::FileDentry))
    };
    let mount = vfsmount.container(Field::MountVfs);
    if mount.follow(Field::MountRoot) == dentry { mount.read(Field::MountId) } else { 0 }
}
