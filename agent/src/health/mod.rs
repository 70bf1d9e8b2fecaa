//! Whether a mounted filesystem works. The executor, `why` and `doctor` all take their verdict from
//! the one [`Prober`] here, and the alerts rest on the same evidence.

mod asker;
mod prober;
mod reply;
mod verdict;
mod watch;

pub use prober::{Patient, Prober, Terms};
pub use reply::Reply;
pub use verdict::Verdict;
pub use watch::start_watching;
