//! A traced syscall.

use std::{borrow::Cow, collections::BTreeMap, fmt, str::FromStr};

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error};

use super::Text;

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Call {
    pub id: CallId,
    pub syscall: Syscall,
    /// As the caller wrote it, with credentials masked.
    pub source: Option<Text>,
    /// As the caller wrote it.
    pub target: Option<Text>,
    /// Where in the home namespace the call took effect.
    pub resolved_target: Option<Text>,
    /// As the caller wrote it, or else that of the mount or descriptor that it worked on.
    pub fstype: Option<Text>,
    /// The kernel's names. An attribute that `mount_setattr` clears begins with `~`.
    pub flags: Vec<Cow<'static, str>>,
    /// Those of the caller's options that are known to be safe to show.
    pub options: Vec<Text>,
    /// How many other options there were.
    pub options_hidden: u32,
    /// Null, or a name such as `EINVAL`.
    pub error: Option<String>,
    /// What the caller waited.
    pub duration_ns: u64,
    pub duration_bound: DurationBound,
    /// Nanoseconds spent in `lock_wait`, `fs_setup`, `rcu_wait` and `teardown`, where measured.
    pub phases: BTreeMap<Cow<'static, str>, u64>,
    /// The inode of the caller's mount namespace.
    pub mnt_ns: u32,
    /// The descriptor that the call worked on.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fd: Option<i32>,
    /// The descriptor that the call returned.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub result_fd: Option<i32>,
}

impl Call {
    pub fn has_flag(&self, name: &str) -> bool {
        self.flags.iter().any(|flag| flag == name)
    }

    /// The best name for where the call worked.
    pub fn place(&self) -> Option<&Text> {
        self.resolved_target.as_ref().or(self.target.as_ref()).filter(|path| !path.is_empty())
    }
}

#[derive(
    Clone,
    Copy,
    Debug,
    Eq,
    Hash,
    Ord,
    PartialEq,
    PartialOrd,
    Serialize,
    Deserialize,
    JsonSchema,
    strum::Display,
    strum::IntoStaticStr,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Syscall {
    Mount,
    Umount2,
    Fsopen,
    Fsconfig,
    Fsmount,
    Fspick,
    MoveMount,
    OpenTree,
    OpenTreeAttr,
    MountSetattr,
    PivotRoot,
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
    pub started: u64,
    pub thread: u32,
}

impl fmt::Display for CallId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:x}-{:x}", self.started, self.thread)
    }
}

impl FromStr for CallId {
    type Err = std::num::ParseIntError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (started, thread) = text.split_once('-').unwrap_or((text, "0"));
        Ok(Self {
            started: u64::from_str_radix(started, 16)?,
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

impl Call {
    /// What its error most often means.
    pub fn hint(&self) -> Option<&'static str> {
        self.syscall.hint(self.error.as_deref()?)
    }
}

impl Syscall {
    /// What an error, given by name, most often means when this syscall returns it.
    pub fn hint(self, error: &str) -> Option<&'static str> {
        Some(match (self, error) {
            (Self::Umount2, "EBUSY") => {
                "the mount is in use, and `mountscope why` names what holds it"
            }
            (Self::Umount2, "EINVAL") => "the target is not a mount point, or is locked",
            (Self::Mount | Self::MoveMount, "ENOSPC") => {
                "a mount namespace has probably reached the limit fs.mount-max"
            }
            (Self::Mount | Self::Fsopen, "ENODEV") => {
                "the kernel has no such filesystem type, so check its name and its module"
            }
            (Self::Mount | Self::Fsconfig, "EINVAL") => {
                "check the options and the source, and see dmesg"
            }
            (_, "ENOENT") => "a path does not exist",
            (_, "EPERM" | "EACCES") => "check the caller's capabilities and its security policy",
            _ => return None,
        })
    }
}
