//! Whether a mounted filesystem works. The executor, `why` and `doctor` all take their verdict from
//! the one [`HealthChecker`] here, and the alerts rest on the same evidence.

mod checker;
mod filesystem;
mod plan;
mod reply;
mod space;
mod statfs;
mod unflushed;
mod verdict;
mod watch;

pub use checker::{CheckOptions, HealthChecker, SILENCE_TIMEOUT};
pub use filesystem::FilesystemToCheck;
pub use reply::Reply;
pub use unflushed::{UnflushedFilesystem, WriteWatch};
pub use verdict::Verdict;
pub use watch::start_watching;
