//! The reasons for which `why` gives no answer.

#[derive(Clone, Debug, thiserror::Error)]
pub enum WhyError {
    #[error("there is no process {0}")]
    NoProcess(u32),
    #[error("cannot read the mounts of process {0}: {1}")]
    Unreadable(u32, String),
}
