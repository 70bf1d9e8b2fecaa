//! The reasons for which `why` gives no answer.

use mountscope_model::event::Text;

#[derive(Clone, Debug, thiserror::Error)]
pub enum WhyError {
    #[error("there is no process {0}")]
    NoProcess(u32),
    #[error("cannot read the mounts of process {0}: {1}")]
    Unreadable(u32, String),
    #[error(
        "no pod {0} is known here: give it as NAMESPACE/NAME or by its uid, and check --pod-logs"
    )]
    NoPod(Text),
}
