//! The flags of a traced call. `probes/calls/flags.rs` has the bits of each one.

use std::{convert::Infallible, str::FromStr};

use serde::{Serialize, Serializer};

use super::Named;

/// One item in a call's list of flags.
///
/// Bits that have no name are a [`Named::Other`] that holds their value as a number.
#[derive(Clone, Debug, Eq, PartialEq, serde_with::DeserializeFromStr)]
pub enum CallFlag {
    Set(Named<Flag>),
    /// An attribute that the caller asked to clear. On the wire, its name follows a `~`.
    Cleared(Named<Flag>),
}

impl FromStr for CallFlag {
    type Err = Infallible;

    fn from_str(text: &str) -> Result<Self, Infallible> {
        Ok(match text.strip_prefix('~') {
            Some(name) => Self::Cleared(name.into()),
            None => Self::Set(text.into()),
        })
    }
}

impl Serialize for CallFlag {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Set(name) => name.serialize(serializer),
            Self::Cleared(name) => serializer.collect_str(&format_args!("~{name}")),
        }
    }
}

/// A flag of one of the mount syscalls, or a command of `fsconfig`.
#[derive(Clone, Copy, Debug, Eq, PartialEq, strum::EnumString, strum::IntoStaticStr)]
#[expect(
    non_camel_case_types,
    reason = "these are the names in the kernel's headers and on the wire"
)]
pub enum Flag {
    MS_RDONLY,
    MS_NOSUID,
    MS_NODEV,
    MS_NOEXEC,
    MS_SYNCHRONOUS,
    MS_REMOUNT,
    MS_MANDLOCK,
    MS_DIRSYNC,
    MS_NOSYMFOLLOW,
    MS_NOATIME,
    MS_NODIRATIME,
    MS_BIND,
    MS_MOVE,
    MS_REC,
    MS_SILENT,
    MS_POSIXACL,
    MS_UNBINDABLE,
    MS_PRIVATE,
    MS_SLAVE,
    MS_SHARED,
    MS_RELATIME,
    MS_I_VERSION,
    MS_STRICTATIME,
    MS_LAZYTIME,
    MNT_FORCE,
    MNT_DETACH,
    MNT_EXPIRE,
    UMOUNT_NOFOLLOW,
    FSOPEN_CLOEXEC,
    FSMOUNT_CLOEXEC,
    FSPICK_CLOEXEC,
    FSPICK_SYMLINK_NOFOLLOW,
    FSPICK_NO_AUTOMOUNT,
    FSPICK_EMPTY_PATH,
    MOVE_MOUNT_F_SYMLINKS,
    MOVE_MOUNT_F_AUTOMOUNTS,
    MOVE_MOUNT_F_EMPTY_PATH,
    MOVE_MOUNT_T_SYMLINKS,
    MOVE_MOUNT_T_AUTOMOUNTS,
    MOVE_MOUNT_T_EMPTY_PATH,
    MOVE_MOUNT_SET_GROUP,
    MOVE_MOUNT_BENEATH,
    OPEN_TREE_CLONE,
    AT_SYMLINK_NOFOLLOW,
    AT_NO_AUTOMOUNT,
    AT_EMPTY_PATH,
    AT_RECURSIVE,
    OPEN_TREE_CLOEXEC,
    MOUNT_ATTR_RDONLY,
    MOUNT_ATTR_NOSUID,
    MOUNT_ATTR_NODEV,
    MOUNT_ATTR_NOEXEC,
    MOUNT_ATTR__ATIME,
    MOUNT_ATTR_NOATIME,
    MOUNT_ATTR_STRICTATIME,
    MOUNT_ATTR_NODIRATIME,
    MOUNT_ATTR_IDMAP,
    MOUNT_ATTR_NOSYMFOLLOW,
    FSCONFIG_SET_FLAG,
    FSCONFIG_SET_STRING,
    FSCONFIG_SET_BINARY,
    FSCONFIG_SET_PATH,
    FSCONFIG_SET_PATH_EMPTY,
    FSCONFIG_SET_FD,
    FSCONFIG_CMD_CREATE,
    FSCONFIG_CMD_RECONFIGURE,
    FSCONFIG_CMD_CREATE_EXCL,
}

crate::wire_name_from_strum!(Flag);
