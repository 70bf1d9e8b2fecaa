//! The `call` event, which describes one traced syscall.
//!
//! The doc comments on the types and fields here are published in the JSON Schema of the events.

use std::{fmt, str::FromStr, time::Duration};

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error};

use super::{CallError, CallFlag, Flag, Monotonic, PhaseTimes, Syscall, Text, error_hint};

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Call {
    pub id: CallId,
    pub syscall: Syscall,
    /// As the caller wrote it, with credentials masked.
    pub source: Option<Text>,
    /// As the caller wrote it.
    pub target: Option<Text>,
    /// Where the call took effect. In another namespace than the home one, this is given only if the
    /// target is relative or names a descriptor, and it is the path as the caller sees it.
    pub resolved_target: Option<Text>,
    /// The path of what was bound or moved, if `source` is relative or names a descriptor.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub resolved_source: Option<Text>,
    /// As the caller wrote it, or else that of the mount or descriptor that it worked on.
    pub fstype: Option<Text>,
    /// The kernel's names. An attribute that `mount_setattr` clears begins with `~`.
    #[schemars(with = "Vec<String>")]
    pub flags: Vec<CallFlag>,
    /// Those of the caller's options that are known to be safe to show.
    pub options: Vec<Text>,
    /// How many other options there were.
    pub options_hidden: u32,
    /// Null, or a name such as `EINVAL`.
    pub error: Option<CallError>,
    /// What the caller waited.
    pub duration_ns: u64,
    pub duration_bound: DurationBound,
    /// Nanoseconds spent in `lock_wait`, `fs_setup`, `rcu_wait` and `teardown`, where measured.
    pub phases: PhaseTimes,
    /// The inode of the caller's mount namespace.
    pub mnt_ns: u32,
    /// The descriptor that the call worked on.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fd: Option<i32>,
    /// The descriptor that the call returned.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub result_fd: Option<i32>,
    /// If a `container.setup` event counts this call too, that event's `first_call_id`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub counted_in: Option<CallId>,
    /// When the caller's namespace was created, if the probes saw that. The
    /// kernel reuses the numbers of namespaces at once, so only the two together identify one.
    #[serde(skip)]
    pub ns_born: Option<Monotonic>,
}

impl Call {
    pub const START_LASTS: Duration = Duration::from_nanos(mountscope_abi::START_LASTS_NS);

    /// When the caller stopped waiting.
    pub fn ended(&self) -> Monotonic {
        Monotonic::from_nanos(self.id.started.as_nanos().saturating_add(self.duration_ns))
    }

    /// Whether the caller's namespace was new at the time.
    pub fn is_part_of_a_start(&self) -> bool {
        self.ns_born.is_some_and(|born| self.id.started - born < Self::START_LASTS)
    }

    /// Whether this is a remount of a whole filesystem, which reaches every namespace.
    pub fn changes_superblock(&self) -> bool {
        self.has_flag(Flag::MS_REMOUNT) && !self.has_flag(Flag::MS_BIND)
            || self.has_flag(Flag::FSCONFIG_CMD_RECONFIGURE)
            || self.unmounts_own_root()
    }

    /// The kernel does not unmount the caller's root, unless that is done lazily. It makes the filesystem read-only.
    pub fn unmounts_own_root(&self) -> bool {
        self.syscall == Syscall::Umount2 && self.is_on_root() && !self.has_flag(Flag::MNT_DETACH)
    }

    /// Whether the call has given its namespace a new root. A runtime that cannot use `pivot_root` moves a mount there.
    pub fn gives_new_root(&self) -> bool {
        self.error.is_none()
            && (self.syscall == Syscall::PivotRoot
                || self.has_flag(Flag::MS_MOVE) && self.is_on_root())
    }

    fn is_on_root(&self) -> bool {
        [&self.target, &self.resolved_target].iter().any(|path| path.as_deref() == Some(b"/"))
    }

    /// Whether the kernel ignored the type that the caller gave, which can then be any word.
    pub fn ignores_type(&self) -> bool {
        let is_special = [Flag::MS_BIND, Flag::MS_MOVE].into_iter().any(|flag| self.has_flag(flag));
        let is_placeholder = self
            .fstype
            .as_deref()
            .is_none_or(|fstype| matches!(fstype, b"" | b"none" | b"bind" | b"rbind"));
        self.syscall == Syscall::Mount
            && is_placeholder
            && (is_special || self.has_flag(Flag::MS_REMOUNT) || self.has_propagation_flag())
    }

    /// Whether the caller gave this flag. An attribute that it asked to clear does not count.
    pub fn has_flag(&self, flag: Flag) -> bool {
        self.flags.iter().any(|given| matches!(given, CallFlag::Set(name) if *name == flag))
    }

    /// Whether the call has one of the flags with which mount(2) changes a mount's propagation.
    pub fn has_propagation_flag(&self) -> bool {
        [Flag::MS_SHARED, Flag::MS_PRIVATE, Flag::MS_SLAVE, Flag::MS_UNBINDABLE]
            .into_iter()
            .any(|flag| self.has_flag(flag))
    }

    /// What the call's error most often means, as advice for an operator.
    pub fn hint(&self) -> Option<&'static str> {
        error_hint(self.syscall, self.error.as_ref()?.known()?)
    }

    /// The path that the call worked on: the resolved one if that is known, or else the caller's.
    pub fn place(&self) -> Option<&Text> {
        self.resolved_target.as_ref().or(self.target.as_ref()).filter(|path| !path.is_empty())
    }
}

#[derive(Clone, Copy, Debug, Eq, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum DurationBound {
    Exact,
    /// The caller waited this long at most.
    Upper,
    /// The caller waited this long at least.
    Lower,
}

/// Opaque, and unique until the node reboots.
#[derive(Clone, Copy, Debug, Default, Eq, Hash, Ord, PartialEq, PartialOrd, JsonSchema)]
#[schemars(with = "String")]
pub struct CallId {
    pub started: Monotonic,
    pub thread: u32,
}

impl fmt::Display for CallId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:x}-{:x}", self.started.as_nanos(), self.thread)
    }
}

impl FromStr for CallId {
    type Err = std::num::ParseIntError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (started, thread) = text.split_once('-').unwrap_or((text, "0"));
        Ok(Self {
            started: Monotonic::from_nanos(u64::from_str_radix(started, 16)?),
            thread: u32::from_str_radix(thread, 16)?,
        })
    }
}

impl Serialize for CallId {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for CallId {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(D::Error::custom)
    }
}
