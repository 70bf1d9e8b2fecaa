//! Whether a mounted filesystem works. The executor, `why` and the alerts all take their verdict from
//! the one [`Prober`] here.

mod prober;
mod verdict;
mod watch;

pub use prober::Prober;
pub use verdict::{Health, Reply};
pub use watch::watch_servers;
