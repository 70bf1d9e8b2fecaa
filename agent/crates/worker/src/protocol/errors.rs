//! Why a job was not done.

use mountscope_model::event::Text;
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use super::Location;

#[derive(Clone, Debug, Eq, PartialEq, Serialize, Deserialize, thiserror::Error)]
pub enum JobError {
    #[error("{0}")]
    Malformed(String),
    #[error("{0} leads outside the directories given by --allow-under")]
    Outside(Text),
    #[error("{0}")]
    ChangesOutside(String),
    #[error("{0}")]
    Occupied(String),
    #[error("{message}")]
    Refused { reason: Reason, message: String },
    #[error("a symlink or a mount on the path changed while the request was being carried out")]
    Replan(ReplanReason),
}

impl JobError {
    pub fn errno(&self) -> Option<Errno> {
        match self {
            Self::Refused { reason: Reason::Errno(number), .. } => {
                Some(Errno::from_raw_os_error(*number))
            }
            _ => None,
        }
    }
}

/// A reason for which a job was not begun, and must be planned again.
#[derive(Clone, Debug, Eq, PartialEq, Serialize, Deserialize)]
pub enum ReplanReason {
    /// The target has a symlink in it, and leads to this path.
    Target { path: Text, ends_in_symlink: bool },
    /// A source has a symlink in it. The sources lead to these paths.
    Sources(Vec<Text>),
    /// The kernel has this path in another mount than the table does.
    Disagreement { path: Text, found: Location },
}

/// Why the work was refused. Its text is the `error.code` of the answer.
#[derive(Clone, Copy, Debug, Eq, PartialEq, Serialize, Deserialize, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Reason {
    Errno(i32),
    HelperFailed,
    UnknownHost,
    UnknownDevice,
    NoFilesystem,
    Ambiguous,
    NoWorker,
    NoStatd,
}

impl std::fmt::Display for Reason {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Errno(number) => write!(formatter, "{:?}", nix::errno::Errno::from_raw(*number)),
            named => formatter.write_str(named.into()),
        }
    }
}
