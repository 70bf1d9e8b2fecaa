//! The native syscalls that change a file's owner, mode or label, and the one that freezes a filesystem.

use mountscope_abi::{
    ChangeCall::{self, Chmod, ChmodAt, Chown, ChownAt, Ioctl, SetAttribute},
    SYSCALL_NUMBERS,
};

/// Each has its number on x86-64, and then that on arm64 if it has one.
const TABLE: &[(&str, ChangeCall, usize, Option<usize>)] = &[
    ("chown", Chown, 92, None),
    ("lchown", Chown, 94, None),
    ("fchownat", ChownAt, 260, Some(54)),
    ("chmod", Chmod, 90, None),
    ("fchmodat", ChmodAt, 268, Some(53)),
    ("fchmodat2", ChmodAt, 452, Some(452)),
    ("setxattr", SetAttribute, 188, Some(5)),
    ("lsetxattr", SetAttribute, 189, Some(6)),
    ("ioctl", Ioctl, 16, Some(29)),
];

/// Those of this architecture, with their numbers.
pub fn all() -> impl Iterator<Item = (&'static str, ChangeCall, usize)> {
    TABLE.iter().filter_map(|&(name, kind, on_x86, on_arm)| {
        Some((name, kind, if cfg!(target_arch = "aarch64") { on_arm? } else { on_x86 }))
    })
}

/// The table as the probes take it.
pub fn codes() -> [u8; SYSCALL_NUMBERS] {
    let mut codes = [0; SYSCALL_NUMBERS];
    all().for_each(|(_, kind, number)| codes[number] = kind as u8);
    codes
}
