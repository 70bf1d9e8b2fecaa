//! What the result of a health probe means.

use rustix::io::Errno;

use crate::{
    event::Health,
    worker::{WorkerError, findings::Space},
};

/// How a health probe ended.
#[derive(Clone)]
pub enum Reply {
    /// The filesystem has answered.
    Alive(Space),
    /// The probe failed in a way that shows the mount to be dead. The text is that error.
    Dead(Health, String),
    /// The filesystem was asked, and has not answered in the time that it is given.
    Silent,
    /// The mount cannot be probed, or the probe failed in a way that says nothing about it. The text
    /// says why.
    Inconclusive(String),
    /// The asker's deadline passed first.
    TooLate,
    WorkerDied,
    /// No worker could be started, for the reason in the text.
    NoWorker(String),
}

impl Reply {
    pub(super) fn of(result: Result<Space, WorkerError>) -> Self {
        let error = match result {
            Ok(space) => return Self::Alive(space),
            Err(error) => error,
        };
        let health = match (&error, error.errno()) {
            (WorkerError::Spawn(_), _) => return Self::NoWorker(error.to_string()),
            (WorkerError::Died, _) => return Self::WorkerDied,
            (WorkerError::Stopped | WorkerError::Left, _) => return Self::TooLate,
            // With ENOSYS, a FUSE server has answered that it does not implement statfs.
            (_, Some(Errno::NOSYS)) => return Self::Alive(Space::default()),
            (_, Some(Errno::NOTCONN | Errno::CONNABORTED)) => Health::Disconnected,
            (_, Some(Errno::STALE)) => Health::Stale,
            (_, Some(Errno::TIMEDOUT | Errno::IO | Errno::HOSTDOWN | Errno::CONNREFUSED)) => {
                Health::Unresponsive
            }
            (_, Some(Errno::PERM)) if !rustix::process::geteuid().is_root() => {
                return Self::Inconclusive(
                    "only root can ask its server without holding it".to_owned(),
                );
            }
            _ => return Self::Inconclusive(error.to_string()),
        };
        Self::Dead(health, error.to_string())
    }
}
