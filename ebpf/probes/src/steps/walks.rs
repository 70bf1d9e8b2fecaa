//! Counts the calls with which a process changes the owners, the modes or the labels of files, for each volume.
//!
//! Nothing is sent. The agent reads the counts at its regular checks, and decides what is a walk. The volume is told
//! from the call's arguments alone, so this works on every filesystem.

use aya_ebpf::{bindings::BPF_NOEXIST, macros::map, maps::LruHashMap};
use mountscope_abi::{ChangeCall, Field, Walk, WalkKey};

use crate::shared::{
    files::AT_FDCWD,
    kernel::{
        Address, UserAddress, add, current, current_pid, current_tid, entry, fresh, has, now,
    },
    loops::global,
    output::Buffer,
    syscall, task,
};

#[map]
static WALKS: LruHashMap<WalkKey, Walk> = LruHashMap::with_max_entries(1024, 0);

/// A count takes a new sample of its path after this many nanoseconds.
const DESCRIPTION_LASTS: u64 = 100_000_000;
/// `/pods/` is looked for among this many words at the start of a path, which is enough for any root of kubelet.
const ROOT_WORDS: usize = 12;
/// The rest of a volume's path is `UID/volumes/PLUGIN/NAME`, and is taken to fit in this many.
const VOLUME_WORDS: usize = 18;
const VOLUME_NAMES: u64 = 4;
/// A word with this value in each of its bytes, when it is multiplied by the value.
const EACH_BYTE: u64 = 0x0101_0101_0101_0101;

global! {
    fn count(registers, call) -> bool {
        count_call(Address(registers), call as u8).is_some()
    }
}

#[inline(always)]
fn count_call(registers: Address, call: u8) -> Option<()> {
    let first = syscall::first_native_argument(registers);
    let second = syscall::native_argument(registers, 1);
    let is_relabel = call == ChangeCall::SetAttribute as u8;
    let label = [u64::from_le_bytes(*b"security"), u64::from_le_bytes(*b".selinux")];
    let mut words = [0; VOLUME_WORDS];
    if is_relabel {
        UserAddress(second).copy_words(&mut words[..3])?;
        if fresh(&words[0]) != label[0] || fresh(&words[1]) != label[1] {
            return None;
        }
        words[..3].copy_from_slice(&[0; 3]);
    }
    let is_at = call == ChangeCall::ChownAt as u8 || call == ChangeCall::ChmodAt as u8;
    let (directory, path) = if is_at { (first, second) } else { (AT_FDCWD, first) };
    let (vfsmount, place) = locate(directory, UserAddress(path), &mut words)?;
    let key = WalkKey { place, process: current_pid(), is_relabel: is_relabel.into() };
    let time = now();
    if WALKS.get_ptr(key).is_none() {
        Buffer::with(|buffer| {
            let walk = buffer.start::<Walk>();
            walk.first = time;
            WALKS.insert(key, &*walk, BPF_NOEXIST.into()).is_ok()
        });
    }
    let walk = entry(WALKS.get_ptr_mut(key))?;
    if time.wrapping_sub(walk.described) > DESCRIPTION_LASTS {
        walk.described = time;
        describe(walk, vfsmount, UserAddress(path));
    }
    walk.last = time;
    let is_mode = call == ChangeCall::Chmod as u8 || call == ChangeCall::ChmodAt as u8;
    add(&mut walk.calls[0], (!is_mode).into());
    add(&mut walk.calls[1], is_mode.into());
    let writes = if has(Field::TaskWrites) { current().read(Field::TaskWrites) } else { 0 };
    let thread = u64::from(current_tid());
    walk.after_writes += u64::from(walk.thread == thread && walk.writes != writes);
    (walk.thread, walk.writes) = (thread, writes);
    Some(())
}

/// Gives the mount in which a relative path starts, and the `place` of a [`WalkKey`].
#[inline(always)]
fn locate(
    directory: u64,
    path: UserAddress,
    buffer: &mut [u64; VOLUME_WORDS],
) -> Option<(Address, u64)> {
    path.copy_words(&mut buffer[..ROOT_WORDS])?;
    let words = [fresh(&buffer[0]), fresh(&buffer[1])];
    // coreutils has no call that labels a file in a directory, and writes `/proc/self/fd/N/NAME`.
    let is_through_procfs = words[0] == u64::from_le_bytes(*b"/proc/se")
        && words[1] << 16 == u64::from_le_bytes(*b"\0\0lf/fd/");
    let directory = if is_through_procfs {
        let [tens, units] =
            [words[1] >> 48 & 0xff, words[1] >> 56].map(|byte| byte.wrapping_sub(b'0'.into()));
        if units < 10 { tens * 10 + units } else { tens }
    } else if words[0] as u8 == b'/' {
        let start = after_pods(buffer);
        return Some((
            Address::NULL,
            if start == 0 { 0 } else { hash_of_volume(UserAddress(path.0 + start), buffer) },
        ));
    } else {
        directory
    };
    let vfsmount = if directory as i32 == AT_FDCWD as i32 {
        current().follow(Field::TaskFs).follow(Field::FsCwdMount)
    } else {
        task::file(directory).follow(Field::FileMount)
    };
    (!vfsmount.is_null()).then_some((vfsmount, vfsmount.0))
}

/// The offset after the first `/pods/`, or zero.
#[inline(never)]
fn after_pods(words: &[u64; VOLUME_WORDS]) -> u64 {
    const WANTED: u64 = u64::from_le_bytes(*b"\0\0/pods/");
    for index in 0..ROOT_WORDS - 1 {
        let [word, next] = [fresh(&words[index]), fresh(&words[index + 1])];
        for byte in 0..8 {
            let window = word >> (8 * byte) | next << 1 << (63 - 8 * byte);
            if window << 16 == WANTED {
                return (index * 8 + byte + 6) as u64;
            }
        }
    }
    0
}

/// A hash of the first [`VOLUME_NAMES`] names of a path. It takes a word at a time and has no branch, since it
/// runs for every file, and the verifier would follow each.
#[inline(never)]
fn hash_of_volume(path: UserAddress, words: &mut [u64; VOLUME_WORDS]) -> u64 {
    // What an earlier copy has left after the end of a shorter string would change the hash.
    *words = [0; VOLUME_WORDS];
    path.copy_words(words);
    let mut slashes_before = 0;
    let mut hash: u64 = 1;
    for word in words.iter().map(fresh) {
        // The lowest bit of each byte that is a slash.
        let others = word ^ (EACH_BYTE * b'/' as u64);
        let slashes =
            !(((others & (EACH_BYTE * 0x7f)) + EACH_BYTE * 0x7f) | others) >> 7 & EACH_BYTE;
        // In each byte, how many slashes there are up to it.
        let counts = (slashes + slashes_before).wrapping_mul(EACH_BYTE);
        let are_kept = !counts.wrapping_add(EACH_BYTE * (0x80 - VOLUME_NAMES)) >> 7 & EACH_BYTE;
        hash = (hash ^ word & are_kept.wrapping_mul(0xff))
            .wrapping_mul(0x9e37_79b9_7f4a_7c15)
            .rotate_left(29);
        slashes_before = counts >> 56;
    }
    hash
}

#[inline(never)]
fn describe(walk: &mut Walk, vfsmount: Address, path: UserAddress) {
    task::describe_current(&mut walk.task);
    walk.mount_ns = task::mount_ns().read(Field::MountNsInode);
    if vfsmount.is_null() {
        path.copy_string(&mut walk.path);
    } else {
        let mount = vfsmount.container(Field::MountVfs);
        walk.mount = mount.read(Field::MountId);
        walk.dev = mount.follow(Field::MountSuper).read::<u32>(Field::SuperDev).into();
    }
}
