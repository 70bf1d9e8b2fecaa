//! Why a request was not carried out.

use mountscope_model::event::OperationError;
use mountscope_worker::protocol::JobError;

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum FailureKind {
    Malformed,
    /// The work would reach outside the directories given by `--allow-under`.
    Outside,
    /// The state of the target conflicts with the request, as when it holds a different mount.
    Occupied,
    /// Another target holds a volume that only one may hold.
    HeldElsewhere,
    /// The kernel or a helper refused the work. Only this kind of failure starts a backoff, and is
    /// retried.
    Refused,
    /// The request was not tried, because it must first wait out the backoff of an earlier failure.
    BackingOff,
    QueueFull,
    Deadline,
}

#[derive(Clone, Debug, Eq, PartialEq)]
pub struct Failure {
    pub kind: FailureKind,
    pub error: OperationError,
}

impl Failure {
    pub fn new(kind: FailureKind, message: impl Into<String>) -> Self {
        let code = match kind {
            FailureKind::Malformed => "malformed",
            FailureKind::Outside => "not_allowed",
            FailureKind::Occupied | FailureKind::HeldElsewhere => "conflict",
            FailureKind::Refused => "refused",
            FailureKind::BackingOff => "backoff",
            FailureKind::QueueFull => "queue_full",
            FailureKind::Deadline => "deadline",
        };
        Self { kind, error: OperationError { code: code.to_owned(), message: message.into() } }
    }

    pub fn malformed(message: impl Into<String>) -> Self {
        Self::new(FailureKind::Malformed, message)
    }

    pub fn occupied(message: String) -> Self {
        Self::new(FailureKind::Occupied, message)
    }
}

impl From<JobError> for Failure {
    fn from(error: JobError) -> Self {
        match error {
            JobError::Malformed(message) => Self::malformed(message),
            JobError::Outside(_) | JobError::ChangesOutside(_) => {
                Self::new(FailureKind::Outside, error.to_string())
            }
            JobError::Occupied(message) => Self::occupied(message),
            JobError::Refused { reason, message } => {
                let error = OperationError { code: reason.to_string(), message };
                Self { kind: FailureKind::Refused, error }
            }
            JobError::Replan(_) => Self::new(FailureKind::Refused, error.to_string()),
        }
    }
}
