//! Decodes the flags of a traced call. The bits of each flag are those in the kernel's headers.

use mountscope_abi::CallRecord;
use mountscope_model::event::{CallFlag, Flag, Named, Syscall};

/// The flags that one argument can hold, each after its bits.
type Table = &'static [(u64, Flag)];

const MOUNT: Table = &[
    (1, Flag::MS_RDONLY),
    (1 << 1, Flag::MS_NOSUID),
    (1 << 2, Flag::MS_NODEV),
    (1 << 3, Flag::MS_NOEXEC),
    (1 << 4, Flag::MS_SYNCHRONOUS),
    (1 << 5, Flag::MS_REMOUNT),
    (1 << 6, Flag::MS_MANDLOCK),
    (1 << 7, Flag::MS_DIRSYNC),
    (1 << 8, Flag::MS_NOSYMFOLLOW),
    (1 << 10, Flag::MS_NOATIME),
    (1 << 11, Flag::MS_NODIRATIME),
    (1 << 12, Flag::MS_BIND),
    (1 << 13, Flag::MS_MOVE),
    (1 << 14, Flag::MS_REC),
    (1 << 15, Flag::MS_SILENT),
    (1 << 16, Flag::MS_POSIXACL),
    (1 << 17, Flag::MS_UNBINDABLE),
    (1 << 18, Flag::MS_PRIVATE),
    (1 << 19, Flag::MS_SLAVE),
    (1 << 20, Flag::MS_SHARED),
    (1 << 21, Flag::MS_RELATIME),
    (1 << 23, Flag::MS_I_VERSION),
    (1 << 24, Flag::MS_STRICTATIME),
    (1 << 25, Flag::MS_LAZYTIME),
];
const UMOUNT: Table = &[
    (1, Flag::MNT_FORCE),
    (2, Flag::MNT_DETACH),
    (4, Flag::MNT_EXPIRE),
    (8, Flag::UMOUNT_NOFOLLOW),
];
const FSOPEN: Table = &[(1, Flag::FSOPEN_CLOEXEC)];
const FSMOUNT: Table = &[(1, Flag::FSMOUNT_CLOEXEC)];
const FSPICK: Table = &[
    (1, Flag::FSPICK_CLOEXEC),
    (2, Flag::FSPICK_SYMLINK_NOFOLLOW),
    (4, Flag::FSPICK_NO_AUTOMOUNT),
    (8, Flag::FSPICK_EMPTY_PATH),
];
const MOVE_MOUNT: Table = &[
    (0x1, Flag::MOVE_MOUNT_F_SYMLINKS),
    (0x2, Flag::MOVE_MOUNT_F_AUTOMOUNTS),
    (0x4, Flag::MOVE_MOUNT_F_EMPTY_PATH),
    (0x10, Flag::MOVE_MOUNT_T_SYMLINKS),
    (0x20, Flag::MOVE_MOUNT_T_AUTOMOUNTS),
    (0x40, Flag::MOVE_MOUNT_T_EMPTY_PATH),
    (0x100, Flag::MOVE_MOUNT_SET_GROUP),
    (0x200, Flag::MOVE_MOUNT_BENEATH),
];
const AT: Table = &[
    (0x1, Flag::OPEN_TREE_CLONE),
    (0x100, Flag::AT_SYMLINK_NOFOLLOW),
    (0x800, Flag::AT_NO_AUTOMOUNT),
    (0x1000, Flag::AT_EMPTY_PATH),
    (0x8000, Flag::AT_RECURSIVE),
    (0x8_0000, Flag::OPEN_TREE_CLOEXEC),
];
const ATTRIBUTES: Table = &[
    (0x1, Flag::MOUNT_ATTR_RDONLY),
    (0x2, Flag::MOUNT_ATTR_NOSUID),
    (0x4, Flag::MOUNT_ATTR_NODEV),
    (0x8, Flag::MOUNT_ATTR_NOEXEC),
    (0x70, Flag::MOUNT_ATTR__ATIME),
    (0x10, Flag::MOUNT_ATTR_NOATIME),
    (0x20, Flag::MOUNT_ATTR_STRICTATIME),
    (0x80, Flag::MOUNT_ATTR_NODIRATIME),
    (0x10_0000, Flag::MOUNT_ATTR_IDMAP),
    (0x20_0000, Flag::MOUNT_ATTR_NOSYMFOLLOW),
];
/// The commands are numbers and not bits, so this is indexed by the number.
const FSCONFIG_COMMANDS: &[Flag] = &[
    Flag::FSCONFIG_SET_FLAG,
    Flag::FSCONFIG_SET_STRING,
    Flag::FSCONFIG_SET_BINARY,
    Flag::FSCONFIG_SET_PATH,
    Flag::FSCONFIG_SET_PATH_EMPTY,
    Flag::FSCONFIG_SET_FD,
    Flag::FSCONFIG_CMD_CREATE,
    Flag::FSCONFIG_CMD_RECONFIGURE,
    Flag::FSCONFIG_CMD_CREATE_EXCL,
];

pub fn of_call(syscall: Syscall, record: &CallRecord) -> Vec<CallFlag> {
    // Every flag is in the low 32 bits. Most of these arguments are C ints, so the upper half of
    // their registers may hold anything.
    let [_, second, third, fourth, fifth] = record.arguments.map(|argument| argument & 0xffff_ffff);
    let mut flags = Vec::new();
    let mut add = |bits, table| decode(bits, table, |flag| flags.push(CallFlag::Set(flag)));
    match syscall {
        // Old programs still put the magic number MS_MGC_VAL in the upper 16 bits.
        Syscall::Mount if fourth >> 16 == 0xc0ed => add(fourth & 0xffff, MOUNT),
        Syscall::Mount => add(fourth, MOUNT),
        Syscall::Umount2 if record.syscall != u32::from(Syscall::OLD_UMOUNT) => add(second, UMOUNT),
        Syscall::Umount2 | Syscall::PivotRoot | Syscall::Unknown => {}
        Syscall::Fsopen => add(second, FSOPEN),
        Syscall::Fsconfig => {
            flags.push(CallFlag::Set(FSCONFIG_COMMANDS.get(second as usize).map_or_else(
                || Named::Other(second.to_string().into()),
                |command| (*command).into(),
            )))
        }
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
            decode(clear, ATTRIBUTES, |flag| flags.push(CallFlag::Cleared(flag)));
        }
    }
    flags
}

/// Gives `found` each flag in `bits`. Bits that have no name come last, as one number.
fn decode(mut bits: u64, table: Table, mut found: impl FnMut(Named<Flag>)) {
    for (mask, flag) in table {
        if bits & mask == *mask {
            bits &= !mask;
            found((*flag).into());
        }
    }
    if bits != 0 {
        found(Named::Other(format!("{bits:#x}").into()));
    }
}
