//! The options that every filesystem has, such as `ro` and `noatime`, as typed flags.

use serde::{Deserialize, Serialize};

use super::known::{self, Meaning};

bitflags::bitflags! {
    /// A set of mount flags. Each has the value of its `MS_*` constant in mount(2).
    #[derive(Clone, Copy, Debug, Default, Eq, Hash, PartialEq, Serialize, Deserialize)]
    pub struct Flags: u32 {
        const READ_ONLY = 1;
        const NOSUID = 1 << 1;
        const NODEV = 1 << 2;
        const NOEXEC = 1 << 3;
        const SYNC = 1 << 4;
        const MAND = 1 << 6;
        const DIRSYNC = 1 << 7;
        const NOSYMFOLLOW = 1 << 8;
        const NOATIME = 1 << 10;
        const NODIRATIME = 1 << 11;
        const SILENT = 1 << 15;
        const RELATIME = 1 << 21;
        const I_VERSION = 1 << 23;
        const STRICTATIME = 1 << 24;
        const LAZYTIME = 1 << 25;
    }
}

impl Flags {
    /// The flags that take a right away from those who use the mount.
    pub const RESTRICTIONS: Self = Self::READ_ONLY
        .union(Self::NOSUID)
        .union(Self::NODEV)
        .union(Self::NOEXEC)
        .union(Self::NOSYMFOLLOW);
    /// The flags that choose how access times are kept. A mount has exactly one of them.
    pub const ATIMES: Self = Self::NOATIME.union(Self::RELATIME).union(Self::STRICTATIME);
    /// The flags that each mount of a filesystem has for itself.
    pub const OF_MOUNT: Self = Self::RESTRICTIONS.union(Self::NODIRATIME).union(Self::ATIMES);
    /// The flags that all mounts of a filesystem share. Both levels have a read-only flag.
    pub const OF_SUPERBLOCK: Self = Self::READ_ONLY
        .union(Self::SYNC)
        .union(Self::MAND)
        .union(Self::DIRSYNC)
        .union(Self::LAZYTIME);

    /// Reads the flags of a mount, or of its superblock, from its options in mountinfo.
    pub fn of_mount(printed: &[u8]) -> Self {
        let flags: Self =
            printed.split(|byte| *byte == b',').filter_map(known::flag_set_by).collect();
        if flags.intersects(Self::ATIMES) { flags } else { flags | Self::STRICTATIME }
    }

    /// The restriction that one option asks for, such as `ro`, or OCI's recursive `rro`.
    pub fn restriction_named(option: &[u8]) -> Option<Self> {
        let flag = known::flag_set_by(option)
            .or_else(|| known::flag_set_by(option.strip_prefix(b"r")?))?;
        Self::RESTRICTIONS.contains(flag).then_some(flag)
    }

    /// The one atime mode that these flags result in. The order in which the options were written
    /// does not matter, because mount(2) gives priority to `strictatime`, and then to `noatime`.
    pub fn atime(self) -> Self {
        [Self::STRICTATIME, Self::NOATIME]
            .into_iter()
            .find(|kind| self.contains(*kind))
            .unwrap_or(Self::RELATIME)
    }

    /// The options that set these flags.
    pub fn names(self) -> impl Iterator<Item = &'static str> {
        self.iter().filter_map(|flag| known::name_for(Meaning::Set(flag)))
    }

    /// The options that clear these flags.
    pub fn opposite_names(self) -> impl Iterator<Item = &'static str> {
        self.iter().filter_map(|flag| known::name_for(Meaning::Clear(flag)))
    }
}

/// The flags that a request turns on, and those that it turns off. A flag that it does not mention
/// is in neither set.
#[derive(Clone, Copy, Debug, Default, Eq, Hash, PartialEq, Serialize, Deserialize)]
pub struct Switches {
    pub on: Flags,
    pub off: Flags,
}

impl Switches {
    pub fn turning_on(on: Flags) -> Self {
        Self { on, off: Flags::empty() }
    }

    pub fn turn_on(&mut self, flags: Flags) {
        self.turn(flags, true);
    }

    pub fn turn_off(&mut self, flags: Flags) {
        self.turn(flags, false);
    }

    pub fn turn(&mut self, flags: Flags, on: bool) {
        self.on.set(flags, on);
        self.off.set(flags, !on);
    }

    pub fn asks_for_read_only(self) -> bool {
        self.on.contains(Flags::READ_ONLY)
    }

    /// Whether `rw` was written out, so that a read-only mount will not do instead.
    pub fn insists_on_writing(self) -> bool {
        self.off.contains(Flags::READ_ONLY)
    }

    /// Adapts these switches for the remount of a mount that has the flags `present`. If they turn
    /// its atime mode off and name no other, as `atime` does on a `noatime` mount, this adds the
    /// default mode, `relatime`.
    pub fn for_change_of(mut self, present: Flags) -> Self {
        if self.off.contains(present.atime()) && !self.on.intersects(Flags::ATIMES) {
            self.on |= Flags::RELATIME;
        }
        self
    }
}

#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq, Serialize, Deserialize, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Propagation {
    Private,
    Slave,
    Shared,
    Unbindable,
}
