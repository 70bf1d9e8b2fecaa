//! Finds out where a path such as `/proc/self/fd/7` or `.` leads, by reporting its *base*: the
//! descriptor or the working directory at which its lookup begins.
//!
//! This is done when the call begins, because an unmount or a move takes the base out of its place.

use mountscope_abi::{BaseRecord, Field, InFlight, Lookup, RecordKind, call_bits};

use super::{
    arguments::{self, AT_FDCWD},
    rate_limit,
};
use crate::shared::{
    kernel::{UserAddress, current, current_pid, fresh},
    loops::global,
    output::{Buffer, NAME_BYTES, Urgency},
    paths, task,
};

/// Reports the bases of the call's source and target, unless those are plain absolute paths.
#[inline(always)]
pub fn report(call: &mut InFlight) {
    choose_source(call);
    report_one(call, call_bits::SOURCE);
    choose_target(call);
    report_one(call, call_bits::TARGET);
}

#[inline(never)]
fn choose_source(call: &mut InFlight) {
    (call.lookup.descriptor, call.lookup.path) = arguments::source_path(call);
}

#[inline(never)]
fn choose_target(call: &mut InFlight) {
    call.lookup.descriptor = arguments::target_directory(call);
    call.lookup.path = arguments::target(call.syscall, &call.arguments);
}

/// A record that does not fit into the ring is not counted as lost, since its call is still reported.
#[inline(never)]
fn report_one(call: &mut InFlight, which: u32) {
    if fresh(&call.lookup.path) == 0 {
        return;
    }
    skip_prefix(call);
    read_descriptor(&mut call.lookup);
    if fresh(&call.lookup.path) == 0 || rate_limit::full_bucket(call, call.started) != 0 {
        return;
    }
    Buffer::with(|buffer| {
        let record = buffer.start::<BaseRecord>();
        record.kind = RecordKind::Base as u32;
        (record.global_tid, record.started) = (call.task.global_tid, call.started);
        (record.path, record.named_by) = (which, fresh(&call.lookup.named_by) as u32);
        push_base(buffer.slot(), fresh(&call.lookup.descriptor))
            && buffer.send_as(Urgency::of(call))
    });
}

/// Looks at the start of the path. If that leads to the caller's own descriptors, `named_by` becomes its
/// length. A relative path gets zero, and any other path has no base.
#[inline(never)]
fn skip_prefix(call: &mut InFlight) {
    let lookup = &mut call.lookup;
    let path = core::mem::take(&mut lookup.path);
    let Some(text) = UserAddress(path).start_of_string() else { return };
    if text[0] == 0 && lookup.descriptor as i32 == AT_FDCWD {
        return;
    }
    lookup.named_by = if !starts_with(&text, b"/") {
        0
    } else if starts_with(&text, b"/proc/self/fd/") {
        14
    } else if starts_with(&text, b"/proc/thread-self/fd/") {
        21
    } else if starts_with(&text, b"/dev/fd/") {
        8
    } else if starts_with(&text, b"/proc/") {
        read_number(lookup, path + 6);
        let pid = fresh(&lookup.number);
        let digits = fresh(&lookup.digits);
        let Some(text) = UserAddress(path + 6 + digits).start_of_string() else { return };
        let is_own = pid == call.task.pid.into() || pid == current_pid().into();
        if digits == 0 || !is_own || !starts_with(&text, b"/fd/") {
            return;
        }
        10 + digits
    } else {
        return;
    };
    lookup.path = path;
}

/// Reads the descriptor that follows the prefix, if there is one.
#[inline(never)]
fn read_descriptor(lookup: &mut Lookup) {
    let path = fresh(&lookup.path);
    let prefix = fresh(&lookup.named_by);
    if path != 0 && prefix != 0 {
        read_number(lookup, path + prefix);
        lookup.descriptor = fresh(&lookup.number);
        lookup.named_by += fresh(&lookup.digits);
        if fresh(&lookup.digits) == 0 {
            lookup.path = 0;
        }
    }
}

/// Compares whole words. A branch for each byte would multiply the verifier's work past its limit.
#[inline(always)]
pub fn starts_with<const N: usize>(text: &[u64; 3], prefix: &[u8; N]) -> bool {
    prefix.chunks(8).zip(text).all(|(bytes, word)| {
        let wanted = bytes.iter().rev().fold(0, |word, byte| word << 8 | u64::from(*byte));
        word & (u64::MAX >> (64 - 8 * bytes.len())) == wanted
    })
}

/// Reads a name that is a number from the caller's memory. For any other name it finds no digits.
#[inline(never)]
fn read_number(lookup: &mut Lookup, string: u64) {
    (lookup.number, lookup.digits) = (0, 0);
    let Some([text, _]) = UserAddress(string).start_of_string() else { return };
    for digits in 0..8 {
        let byte = (text >> (8 * digits)) as u8;
        if !byte.is_ascii_digit() {
            if matches!(byte, 0 | b'/') {
                lookup.digits = digits;
            }
            return;
        }
        lookup.number = fresh(&lookup.number) * 10 + u64::from(byte - b'0');
    }
}

global! {
    fn push_base(slot, descriptor) -> bool {
        Buffer::in_slot(slot).is_some_and(|buffer| push_path(buffer, descriptor))
    }
}

/// Appends the type and the path of a descriptor. Fails if it is not under the caller's root, as a
/// detached mount is not.
#[inline(always)]
fn push_path(buffer: &mut Buffer, descriptor: u64) -> bool {
    let fs = current().follow(Field::TaskFs);
    let (vfsmount, dentry) = if descriptor as i32 == AT_FDCWD {
        (fs.follow(Field::FsCwdMount), fs.follow(Field::FsCwdDentry))
    } else {
        let file = task::file(descriptor);
        (file.follow(Field::FileMount), file.follow(Field::FileDentry))
    };
    if dentry.is_null() {
        return false;
    }
    buffer.head::<BaseRecord>().anchor = paths::root_mount_id().into();
    let fstype = dentry.follow(Field::DentrySuper).follow(Field::SuperType);
    buffer.push_string::<NAME_BYTES>(fstype.follow(Field::TypeName));
    paths::push_names(buffer, vfsmount, dentry)
}
