//! Handles every signal that would otherwise end the daemon before it has written its events.

use std::io;

use futures_util::future::select_all;
use tokio::signal::unix::{Signal, SignalKind, signal};

/// These ask for the end, or announce it.
const TERMINATING: [i32; 4] = [libc::SIGTERM, libc::SIGINT, libc::SIGQUIT, libc::SIGXCPU];
/// These mean nothing to the daemon. Tools that rotate logs send the first three. After SIGXFSZ the write
/// that caused it fails, and is reported as any other.
const UNUSED: [i32; 10] = [
    libc::SIGHUP,
    libc::SIGUSR1,
    libc::SIGUSR2,
    libc::SIGXFSZ,
    libc::SIGALRM,
    libc::SIGVTALRM,
    libc::SIGPROF,
    libc::SIGIO,
    libc::SIGPWR,
    libc::SIGSTKFLT,
];

pub struct Signals(Vec<Signal>);

impl Signals {
    /// Signals are caught and not ignored, because a helper would inherit their being ignored.
    pub fn catch() -> io::Result<Self> {
        for number in UNUSED.into_iter().chain(libc::SIGRTMIN()..=libc::SIGRTMAX()) {
            // tokio's handler stays in place after its listener has been dropped.
            drop(signal(SignalKind::from_raw(number))?);
        }
        let terminating =
            TERMINATING.into_iter().map(|number| signal(SignalKind::from_raw(number)));
        terminating.collect::<io::Result<_>>().map(Self)
    }

    pub async fn end(&mut self) {
        select_all(self.0.iter_mut().map(|signal| Box::pin(signal.recv()))).await;
    }
}
