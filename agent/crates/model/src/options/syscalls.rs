//! Gives mount flags in the forms that the syscalls of Linux take.

use rustix::mount::{MountAttrFlags, MountFlags};

use super::Flags;

/// Pairs the per-mount flags that are simply on or off with their `MOUNT_ATTR_*` bits in the new
/// mount API. The atime flags are missing, because that API has one field for all three.
const ATTRIBUTES: [(Flags, MountAttrFlags); 6] = [
    (Flags::READ_ONLY, MountAttrFlags::MOUNT_ATTR_RDONLY),
    (Flags::NOSUID, MountAttrFlags::MOUNT_ATTR_NOSUID),
    (Flags::NODEV, MountAttrFlags::MOUNT_ATTR_NODEV),
    (Flags::NOEXEC, MountAttrFlags::MOUNT_ATTR_NOEXEC),
    (Flags::NODIRATIME, MountAttrFlags::MOUNT_ATTR_NODIRATIME),
    (Flags::NOSYMFOLLOW, MountAttrFlags::MOUNT_ATTR_NOSYMFOLLOW),
];

impl Flags {
    /// The `MOUNT_ATTR_*` bits for these flags, without the atime mode.
    pub fn switch_attributes(self) -> MountAttrFlags {
        ATTRIBUTES
            .iter()
            .filter(|(flag, _)| self.contains(*flag))
            .map(|(_, attribute)| *attribute)
            .collect()
    }

    /// The `MOUNT_ATTR_*` bits for these flags, with the atime mode.
    pub fn attributes(self) -> MountAttrFlags {
        self.switch_attributes()
            | match self.atime() {
                Self::STRICTATIME => MountAttrFlags::MOUNT_ATTR_STRICTATIME,
                Self::NOATIME => MountAttrFlags::MOUNT_ATTR_NOATIME,
                _ => MountAttrFlags::MOUNT_ATTR_RELATIME,
            }
    }

    /// These flags as mount(2) takes them.
    pub fn for_old_api(self) -> MountFlags {
        MountFlags::from_bits_retain(self.bits())
    }
}
