//! Requests: as they arrive, and once they have been checked.

use std::time::Duration;

use rustix::mount::MountAttrFlags;
use serde::{Deserialize, Serialize};

use super::{
    Failure,
    options::{self, Options},
    roots::Roots,
};
use crate::{
    event::{OperationKind, Text},
    table::{Uid, path::PATH_MAX},
    worker::protocol::{Filesystem, MountSpec, Mountable, Propagation, UnmountMode},
};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(120);
const LONGEST_TIMEOUT: Duration = Duration::from_secs(24 * 3600);
const MOST_OPTIONS: usize = 256;
const MOST_NAME_BYTES: usize = 255;

#[derive(Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct MountBody {
    pub source: Option<Text>,
    pub target: Text,
    pub fstype: Option<String>,
    pub options: Option<Vec<Text>>,
    pub secret_options: Option<Vec<Text>>,
    pub propagation: Option<String>,
    pub volume: Option<Text>,
    pub timeout_ms: Option<u64>,
    pub retry_for_ms: Option<u64>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct UnmountBody {
    pub target: Text,
    pub mount_uid: Option<String>,
    pub lazy: Option<bool>,
    pub force: Option<bool>,
    pub remove: Option<bool>,
    pub volume: Option<Text>,
    pub timeout_ms: Option<u64>,
    pub retry_for_ms: Option<u64>,
}

/// What is asked for. Equal requests join, and share their backoff.
#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub struct Request {
    pub target: Text,
    pub volume: Option<Text>,
    pub action: Action,
}

#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub enum Action {
    Mount(MountSpec),
    Unmount(UnmountSpec),
}

#[derive(Clone, Copy, Debug, Default, Eq, Hash, PartialEq)]
pub struct UnmountSpec {
    pub only: Option<Uid>,
    pub how: UnmountMode,
    pub remove: bool,
}

/// How long one caller is willing to wait.
#[derive(Clone, Copy)]
pub struct Timing {
    pub timeout: Duration,
    pub retry_for: Duration,
}

impl Timing {
    pub fn new(timeout_ms: Option<u64>, retry_for_ms: Option<u64>) -> Result<Self, Failure> {
        let timeout = timeout_ms.map_or(DEFAULT_TIMEOUT, Duration::from_millis);
        if timeout.is_zero() || timeout > LONGEST_TIMEOUT {
            return Err(Failure::malformed(format!(
                "timeout_ms must be from 1 to {}",
                LONGEST_TIMEOUT.as_millis()
            )));
        }
        Ok(Self {
            timeout,
            retry_for: Duration::from_millis(retry_for_ms.unwrap_or(0)).min(timeout),
        })
    }
}

impl Request {
    pub fn kind(&self) -> OperationKind {
        match self.action {
            Action::Mount(_) => OperationKind::Mount,
            Action::Unmount(_) => OperationKind::Unmount,
        }
    }

    fn new(
        target: &[u8],
        volume: Option<Text>,
        action: Action,
        roots: &Roots,
    ) -> Result<Self, Failure> {
        require(
            volume.as_ref().is_none_or(|volume| volume.len() <= MOST_NAME_BYTES),
            "a volume's name can be 255 bytes long at most",
        )?;
        Ok(Self {
            target: roots.confine(target)?,
            volume: volume.filter(|volume| !volume.is_empty()),
            action,
        })
    }
}

fn require(condition: bool, otherwise: &str) -> Result<(), Failure> {
    if condition { Ok(()) } else { Err(Failure::malformed(otherwise)) }
}

impl MountBody {
    pub fn check(self, roots: &Roots) -> Result<(Request, Timing), Failure> {
        let (list, secrets) =
            (self.options.unwrap_or_default(), self.secret_options.unwrap_or_default());
        require(
            list.len() + secrets.len() <= MOST_OPTIONS,
            "a request can have 256 options at most",
        )?;
        require(
            !list.iter().chain(&secrets).chain(&self.source).any(|text| text.contains(&0)),
            "the source or an option contains a NUL",
        )?;
        require(
            secrets.iter().chain(&self.source).all(|text| text.len() < PATH_MAX),
            "the source and each secret can be 4,095 bytes long at most",
        )?;
        let options = Options::parse(&list)?;
        let named = self.propagation.as_deref().map(|word| {
            options::propagation(word).ok_or_else(|| {
                Failure::malformed("propagation must be private, slave, shared or unbindable")
            })
        });
        let propagation = named.transpose()?.or(options.propagation);
        let fstype = self.fstype.filter(|fstype| !fstype.is_empty());
        require(
            fstype.as_deref().is_none_or(is_type_name),
            "fstype may hold only letters, digits, `_`, `-` and single dots, and must begin with a letter or a digit",
        )?;

        let what = if let Some(recursive) = options.bind {
            require(
                fstype.as_deref().is_none_or(|fstype| matches!(fstype, "none" | "bind")),
                "a bind takes no fstype",
            )?;
            require(
                options.specific.is_empty() && secrets.is_empty(),
                "a bind takes only options such as ro, nosuid, nodev, noexec and noatime",
            )?;
            let receives_mounts =
                propagation.is_some_and(|propagation| propagation != Propagation::Private);
            let is_read_only = options.attributes & MountAttrFlags::MOUNT_ATTR_RDONLY.bits() != 0;
            require(
                !(is_read_only && receives_mounts),
                "a read-only bind must be private, or writable mounts could appear in it",
            )?;
            Mountable::Bind {
                source: roots.confine(
                    &self.source.ok_or_else(|| Failure::malformed("a bind needs a source"))?,
                )?,
                recursive,
            }
        } else {
            let fstype = fstype
                .ok_or_else(|| Failure::malformed("give fstype, or the option bind or rbind"))?;
            let source = self
                .source
                .filter(|source| !source.is_empty())
                .unwrap_or_else(|| fstype.clone().into());
            require(
                !source.starts_with(b"-"),
                "the source begins with `-`, and a helper could take it for an option",
            )?;
            Mountable::Filesystem(Filesystem {
                fstype,
                source,
                options: options.specific,
                generic_options: options.generic,
                secrets,
            })
        };
        let spec = MountSpec {
            what,
            attributes: options.attributes,
            sets_atime: options.sets_atime,
            propagation,
        };
        let timing = Timing::new(self.timeout_ms, self.retry_for_ms)?;
        Ok((Request::new(&self.target, self.volume, Action::Mount(spec), roots)?, timing))
    }
}

/// It becomes part of a helper's file name.
fn is_type_name(name: &str) -> bool {
    let is_word = |word: &str| {
        word.starts_with(|first: char| first.is_ascii_alphanumeric())
            && word.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte))
    };
    name.len() <= 64 && name.split('.').all(is_word)
}

impl UnmountBody {
    pub fn check(self, roots: &Roots) -> Result<(Request, Timing), Failure> {
        let only = self
            .mount_uid
            .map(|uid| uid.parse().map(Uid))
            .transpose()
            .map_err(|_| Failure::malformed("mount_uid is not the uid of any mount"))?;
        let how = UnmountMode { lazy: self.lazy == Some(true), force: self.force == Some(true) };
        let action = Action::Unmount(UnmountSpec { only, how, remove: self.remove == Some(true) });
        let timing = Timing::new(self.timeout_ms, self.retry_for_ms)?;
        Ok((Request::new(&self.target, self.volume, action, roots)?, timing))
    }
}
