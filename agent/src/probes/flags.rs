//! The names of each syscall's flags, as in the kernel's headers.

use std::borrow::Cow;

use mountscope_abi::CallRecord;

use crate::event::Syscall;

type Names = &'static [(u64, &'static str)];

const MOUNT: Names = &[
    (1, "MS_RDONLY"),
    (1 << 1, "MS_NOSUID"),
    (1 << 2, "MS_NODEV"),
    (1 << 3, "MS_NOEXEC"),
    (1 << 4, "MS_SYNCHRONOUS"),
    (1 << 5, "MS_REMOUNT"),
    (1 << 6, "MS_MANDLOCK"),
    (1 << 7, "MS_DIRSYNC"),
    (1 << 8, "MS_NOSYMFOLLOW"),
    (1 << 10, "MS_NOATIME"),
    (1 << 11, "MS_NODIRATIME"),
    (1 << 12, "MS_BIND"),
    (1 << 13, "MS_MOVE"),
    (1 << 14, "MS_REC"),
    (1 << 15, "MS_SILENT"),
    (1 << 16, "MS_POSIXACL"),
    (1 << 17, "MS_UNBINDABLE"),
    (1 << 18, "MS_PRIVATE"),
    (1 << 19, "MS_SLAVE"),
    (1 << 20, "MS_SHARED"),
    (1 << 21, "MS_RELATIME"),
    (1 << 23, "MS_I_VERSION"),
    (1 << 24, "MS_STRICTATIME"),
    (1 << 25, "MS_LAZYTIME"),
];
const UMOUNT: Names =
    &[(1, "MNT_FORCE"), (2, "MNT_DETACH"), (4, "MNT_EXPIRE"), (8, "UMOUNT_NOFOLLOW")];
const FSOPEN: Names = &[(1, "FSOPEN_CLOEXEC")];
const FSMOUNT: Names = &[(1, "FSMOUNT_CLOEXEC")];
const FSPICK: Names = &[
    (1, "FSPICK_CLOEXEC"),
    (2, "FSPICK_SYMLINK_NOFOLLOW"),
    (4, "FSPICK_NO_AUTOMOUNT"),
    (8, "FSPICK_EMPTY_PATH"),
];
const MOVE_MOUNT: Names = &[
    (0x1, "MOVE_MOUNT_F_SYMLINKS"),
    (0x2, "MOVE_MOUNT_F_AUTOMOUNTS"),
    (0x4, "MOVE_MOUNT_F_EMPTY_PATH"),
    (0x10, "MOVE_MOUNT_T_SYMLINKS"),
    (0x20, "MOVE_MOUNT_T_AUTOMOUNTS"),
    (0x40, "MOVE_MOUNT_T_EMPTY_PATH"),
    (0x100, "MOVE_MOUNT_SET_GROUP"),
    (0x200, "MOVE_MOUNT_BENEATH"),
];
const AT: Names = &[
    (0x1, "OPEN_TREE_CLONE"),
    (0x100, "AT_SYMLINK_NOFOLLOW"),
    (0x800, "AT_NO_AUTOMOUNT"),
    (0x1000, "AT_EMPTY_PATH"),
    (0x8000, "AT_RECURSIVE"),
    (0x8_0000, "OPEN_TREE_CLOEXEC"),
];
const ATTRIBUTES: Names = &[
    (0x1, "MOUNT_ATTR_RDONLY"),
    (0x2, "MOUNT_ATTR_NOSUID"),
    (0x4, "MOUNT_ATTR_NODEV"),
    (0x8, "MOUNT_ATTR_NOEXEC"),
    (0x70, "MOUNT_ATTR__ATIME"),
    (0x10, "MOUNT_ATTR_NOATIME"),
    (0x20, "MOUNT_ATTR_STRICTATIME"),
    (0x80, "MOUNT_ATTR_NODIRATIME"),
    (0x10_0000, "MOUNT_ATTR_IDMAP"),
    (0x20_0000, "MOUNT_ATTR_NOSYMFOLLOW"),
];
const FSCONFIG_COMMANDS: &[&str] = &[
    "FSCONFIG_SET_FLAG",
    "FSCONFIG_SET_STRING",
    "FSCONFIG_SET_BINARY",
    "FSCONFIG_SET_PATH",
    "FSCONFIG_SET_PATH_EMPTY",
    "FSCONFIG_SET_FD",
    "FSCONFIG_CMD_CREATE",
    "FSCONFIG_CMD_RECONFIGURE",
    "FSCONFIG_CMD_CREATE_EXCL",
];

pub fn names(syscall: Syscall, record: &CallRecord) -> Vec<Cow<'static, str>> {
    // All but mount's flags are C ints, whose registers may hold anything above 32 bits.
    let [_, second, third, fourth, fifth] = record.arguments.map(|argument| argument & 0xffff_ffff);
    let mut flags = Vec::new();
    let mut add = |bits, names| flags.extend(decode(bits, names));
    match syscall {
        // Old programs still put a magic number in the top half.
        Syscall::Mount if fourth >> 16 == 0xc0ed => add(fourth & 0xffff, MOUNT),
        Syscall::Mount => add(fourth, MOUNT),
        Syscall::Umount2 if record.syscall == mountscope_abi::Syscall::Umount2 as u32 => {
            add(second, UMOUNT)
        }
        Syscall::Umount2 | Syscall::PivotRoot => {}
        Syscall::Fsopen => add(second, FSOPEN),
        Syscall::Fsconfig => flags.push(
            FSCONFIG_COMMANDS
                .get(second as usize)
                .map_or_else(|| second.to_string().into(), |name| (*name).into()),
        ),
        Syscall::Fsmount => {
            add(second, FSMOUNT);
            add(third, ATTRIBUTES);
        }
        Syscall::Fspick => add(third, FSPICK),
        Syscall::MoveMount => add(fifth, MOVE_MOUNT),
        Syscall::OpenTree | Syscall::OpenTreeAttr | Syscall::MountSetattr => {
            let [set, clear, propagation] = record.attributes;
            add(third, AT);
            add(set, ATTRIBUTES);
            add(propagation, MOUNT);
            flags.extend(
                decode(clear, ATTRIBUTES).into_iter().map(|name| format!("~{name}").into()),
            );
        }
    }
    flags
}

/// Bits that have no name come last, as one number.
fn decode(mut bits: u64, names: Names) -> Vec<Cow<'static, str>> {
    let mut flags = Vec::new();
    for (mask, name) in names {
        if bits & mask == *mask {
            bits &= !mask;
            flags.push((*name).into());
        }
    }
    if bits != 0 {
        flags.push(format!("{bits:#x}").into());
    }
    flags
}
