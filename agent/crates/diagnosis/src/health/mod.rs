//! Whether a mounted filesystem works. The findings, `why` and the executor all take their verdict from the one
//! [`HealthChecker`] here.

mod checker;
mod fault;
mod filesystem;
mod mount_failure;
pub(crate) mod passive;
mod plan;
mod progress;
mod reply;
mod space;
mod statfs;
mod unflushed;
mod verdict;

pub(crate) use checker::is_same_server;
pub use checker::{CheckOptions, HealthChecker, SILENCE_TIMEOUT};
pub(crate) use fault::{CHECK_FUSE_SERVER, revive_server};
pub use fault::{Fault, Situation};
pub use filesystem::{FilesystemToCheck, Part, Parts};
pub(crate) use mount_failure::general_advice;
pub use mount_failure::{Explanation, MountFailure};
pub(crate) use progress::Progress;
pub use reply::Reply;
pub use space::Shortage;
pub(crate) use unflushed::{LostWrites, WaitingWrites};
pub use unflushed::{UnflushedFilesystem, WriteWatch};
pub use verdict::Verdict;
pub(crate) use verdict::needs_asking;
