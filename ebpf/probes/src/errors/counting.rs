//! Adds an error to its count, and describes it to the agent if it is the first with its key.
//!
//! Any user can fail on a new path each time. So each has a share of the ring, and beyond half of that share
//! all of a user's errors of one kind get one count.

use aya_ebpf::{
    bindings::{BPF_F_MMAPABLE, BPF_NOEXIST, BPF_RB_NO_WAKEUP},
    helpers::bpf_get_current_uid_gid,
    macros::map,
    maps::{Array, HashMap, RingBuf},
};
use mountscope_abi::{ERROR_PATH_BYTES, ErrorKey, ErrorRecord, Field, error_state};

use crate::shared::{
    kernel::{Address, UserAddress, add, current_pid, entry, fresh, now},
    output::Buffer,
    paths, task,
};

#[map]
static ERROR_COUNTS: HashMap<ErrorKey, u64> = HashMap::with_max_entries(4096, 0);

/// This ring is apart from the main one, so that a flood of errors cannot cost a change to the table.
#[map]
static ERROR_RECORDS: RingBuf = RingBuf::with_byte_size(1 << 17, 0);

#[map]
static ERROR_STATE: Array<u64> = Array::with_max_entries(error_state::SLOTS, BPF_F_MMAPABLE);

const SHARE_BYTES: u64 = 32 * 1024;
/// How many words at the start of a path tell it from others.
const HASHED_WORDS: usize = 24;

pub struct Failure {
    pub key: ErrorKey,
    /// That of the file, or of the base of the path.
    pub dentry: Address,
    /// The address of the path in the caller's memory, or zero.
    pub path: u64,
}

#[inline(never)]
pub fn count_call(failure: &mut Failure) {
    let key = &mut failure.key;
    key.uid = bpf_get_current_uid_gid() as u32;
    key.process = current_pid();
    key.name = failure.dentry.0.wrapping_add(hash_of(failure.path));
    // Root has a share to itself.
    let share = if key.uid == 0 { 0 } else { 1 + key.uid % (error_state::SHARES - 1) };
    let Some(used) = entry(ERROR_STATE.get_ptr_mut(error_state::FIRST_SHARE + share)) else {
        return;
    };
    if add_to_count(key) {
        return;
    }
    if fresh(used) >= SHARE_BYTES / 2 {
        (key.process, key.name) = (0, 0);
        if add_to_count(key) {
            return;
        }
    }
    let is_described = fresh(used) < SHARE_BYTES
        && Buffer::with(|buffer| {
            describe(buffer, failure);
            add(used, buffer.length() as i64);
            send(buffer)
        });
    start_count(&failure.key, is_described);
}

#[inline(always)]
pub fn count_writeback(key: &ErrorKey) {
    if !add_to_count(key) {
        let is_described = Buffer::with(|buffer| {
            let record = buffer.start::<ErrorRecord>();
            (record.key, record.time, record.dev) = (*key, now(), key.mount as u32);
            send(buffer)
        });
        start_count(key, is_described);
    }
}

#[inline(always)]
fn send(buffer: &mut Buffer) -> bool {
    buffer.send_to(&ERROR_RECORDS, BPF_RB_NO_WAKEUP.into())
}

#[inline(never)]
fn hash_of(path: u64) -> u64 {
    if path == 0 {
        return 0;
    }
    let words = UserAddress(path).start_of_string::<HASHED_WORDS>().unwrap_or_default();
    words
        .iter()
        .fold(0, |hash, word| (hash ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29))
}

#[inline(always)]
fn describe(buffer: &mut Buffer, failure: &Failure) {
    let vfsmount = Address(failure.key.mount);
    let mount = vfsmount.container(Field::MountVfs);
    let record = buffer.start::<ErrorRecord>();
    (record.key, record.time) = (failure.key, now());
    task::describe_current(&mut record.task);
    record.mount_ns = task::mount_ns().read(Field::MountNsInode);
    record.dev = mount.follow(Field::MountSuper).read(Field::SuperDev);
    record.mount_id = mount.read(Field::MountId);
    record.root_mount_id = paths::root_mount_id();
    buffer.push::<ERROR_PATH_BYTES>(|room| {
        room[0] = 0;
        if failure.path == 0 { 1 } else { UserAddress(failure.path).copy_string(room).max(1) }
    });
    let is_below_root = paths::push_names(buffer, vfsmount, failure.dentry);
    buffer.head::<ErrorRecord>().is_below_root = is_below_root.into();
}

/// Returns false if the key has no count yet.
#[inline(always)]
fn add_to_count(key: &ErrorKey) -> bool {
    let Some(count) = entry(ERROR_COUNTS.get_ptr_mut(key)) else { return false };
    add(count, 1);
    note_news();
    true
}

/// An error that the agent has no description of cannot be charged to anything, and is counted as lost.
#[inline(always)]
fn start_count(key: &ErrorKey, is_described: bool) {
    let is_counted = is_described
        && (ERROR_COUNTS.insert(key, 1, BPF_NOEXIST.into()).is_ok() || add_to_count(key));
    if !is_counted && let Some(lost) = entry(ERROR_STATE.get_ptr_mut(error_state::LOST)) {
        add(lost, 1);
    }
    note_news();
}

#[inline(always)]
fn note_news() {
    if let Some(has_news @ 0) = entry(ERROR_STATE.get_ptr_mut(error_state::HAS_NEWS)) {
        *has_news = 1;
    }
}
