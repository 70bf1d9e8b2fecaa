//! What the result of a health probe means.

use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::worker::WorkerError;

#[derive(Clone, Copy, Debug, Eq, PartialEq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Health {
    Ok,
    Unresponsive,
    Disconnected,
    Stale,
    Unknown,
}

/// How a health probe ended.
#[derive(Clone)]
pub enum Reply {
    /// The filesystem's server has answered.
    Alive,
    /// The probe failed in a way that shows the mount to be dead. The text is that error.
    Dead(Health, String),
    /// The mount cannot be probed, or the probe failed in a way that says nothing about its server.
    Inconclusive,
    /// The asker's deadline passed first.
    TooLate,
    WorkerDied,
    /// No worker could be started, for the reason in the text.
    NoWorker(String),
}

impl Reply {
    pub(super) fn of(result: Result<(), WorkerError>) -> Self {
        let Err(error) = result else { return Self::Alive };
        let health = match (&error, error.errno()) {
            (WorkerError::Spawn(_), _) => return Self::NoWorker(error.to_string()),
            (WorkerError::Died, _) => return Self::WorkerDied,
            (WorkerError::Stopped | WorkerError::Left, _) => return Self::TooLate,
            // With ENOSYS, a FUSE server has answered that it does not implement statfs.
            (_, Some(Errno::NOSYS)) => return Self::Alive,
            (_, Some(Errno::NOTCONN | Errno::CONNABORTED)) => Health::Disconnected,
            (_, Some(Errno::STALE)) => Health::Stale,
            (_, Some(Errno::TIMEDOUT | Errno::IO | Errno::HOSTDOWN | Errno::CONNREFUSED)) => {
                Health::Unresponsive
            }
            _ => return Self::Inconclusive,
        };
        Self::Dead(health, error.to_string())
    }

    pub(super) fn health(&self) -> Health {
        match self {
            Self::Alive => Health::Ok,
            Self::Dead(health, _) => *health,
            Self::Inconclusive | Self::TooLate | Self::WorkerDied | Self::NoWorker(_) => {
                Health::Unknown
            }
        }
    }
}
