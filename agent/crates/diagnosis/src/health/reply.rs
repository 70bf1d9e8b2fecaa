//! What the result of a health check means.

use mountscope_model::space::Space;
use mountscope_worker::WorkerError;
use rustix::io::Errno;

use super::Fault;

/// The error with which an SMB server says that a mounted directory has gone.
pub(super) const NO_ROOT: &str = "No such file or directory";

/// How a health check ended.
#[derive(Clone)]
pub enum Reply {
    /// The filesystem has answered.
    Alive(Space),
    /// The check failed in a way that shows the mount to be dead. The text is that error.
    Dead(Fault, String),
    /// The filesystem was asked, and has not answered in the time that it is given.
    Silent,
    /// The mount cannot be checked, or the check failed in a way that says nothing about it. The text
    /// says why.
    Inconclusive(String),
    /// The caller's deadline passed first.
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
        let fault = match (&error, error.errno()) {
            (WorkerError::Spawn(_), _) => return Self::NoWorker(error.to_string()),
            (WorkerError::Died, _) => return Self::WorkerDied,
            (WorkerError::Stopped | WorkerError::Left, _) => return Self::TooLate,
            // With ENOSYS, a FUSE server has answered that it does not implement statfs.
            (_, Some(Errno::NOSYS)) => return Self::Alive(Space::default()),
            (_, Some(Errno::NOTCONN | Errno::CONNABORTED)) => Fault::Disconnected,
            (_, Some(Errno::STALE)) => Fault::Stale,
            (_, Some(Errno::TIMEDOUT | Errno::IO | Errno::HOSTDOWN | Errno::CONNREFUSED)) => {
                Fault::ServerError(error.to_string())
            }
            (_, Some(Errno::PERM)) if !rustix::process::geteuid().is_root() => {
                return Self::Inconclusive(
                    "only root can ask its server without holding it".to_owned(),
                );
            }
            _ => return Self::Inconclusive(error.to_string()),
        };
        Self::Dead(fault, error.to_string())
    }

    /// Why this says nothing of the filesystem, if it does not.
    pub(super) fn obstacle(&self) -> Option<String> {
        Some(match self {
            Self::Alive(_) | Self::Dead(..) => return None,
            Self::Silent => {
                "it did not answer `statfs` in time, and shows no reason for that".to_owned()
            }
            Self::Inconclusive(reason) | Self::NoWorker(reason) => reason.clone(),
            Self::TooLate => "the time ran out before it could be asked or had answered".to_owned(),
            Self::WorkerDied => "the process that was to ask it died".to_owned(),
        })
    }
}

#[cfg(test)]
mod tests {
    use mountscope_worker::protocol::{JobError, Reason};

    use super::{Errno, Reply, Space, WorkerError};

    fn meaning(result: Result<Space, WorkerError>) -> String {
        match Reply::of(result) {
            Reply::Alive(_) => "alive",
            Reply::Dead(fault, _) => return fault.kind().to_string(),
            Reply::Silent => "silent",
            Reply::Inconclusive(_) => "inconclusive",
            Reply::TooLate => "too late",
            Reply::WorkerDied => "worker died",
            Reply::NoWorker(_) => "no worker",
        }
        .to_owned()
    }

    #[test]
    fn only_some_errors_of_statfs_show_that_a_mount_is_dead() {
        #[rustfmt::skip]
        let cases = [
            (Errno::NOTCONN, "disconnected"),
            (Errno::CONNABORTED, "disconnected"),
            (Errno::STALE, "stale"),
            (Errno::TIMEDOUT, "unresponsive"),
            (Errno::IO, "unresponsive"),
            (Errno::HOSTDOWN, "unresponsive"),
            (Errno::CONNREFUSED, "unresponsive"),
            (Errno::NOSYS, "alive"),
            (Errno::ACCESS, "inconclusive"),
            (Errno::PERM, "inconclusive"),
            (Errno::NOENT, "inconclusive"),
        ];
        for (errno, expected) in cases {
            let error = JobError::Refused {
                reason: Reason::Errno(errno.raw_os_error()),
                message: String::new(),
            };
            assert_eq!(meaning(Err(error.into())), expected, "{errno}");
        }
    }

    #[test]
    fn a_failure_of_our_own_worker_is_not_blamed_on_the_filesystem() {
        #[rustfmt::skip]
        let cases = [
            (WorkerError::Spawn(Errno::IO.into()), "no worker"),
            (WorkerError::Died, "worker died"),
            (WorkerError::Stopped, "too late"),
            (WorkerError::Left, "too late"),
        ];
        for (error, expected) in cases {
            assert_eq!(meaning(Err(error)), expected);
        }
    }
}
