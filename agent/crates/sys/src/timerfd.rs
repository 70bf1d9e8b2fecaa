//! A timerfd that a task can sleep on.
//!
//! A long sleep on tokio's own timer wakes the thread at each level of its timer wheel. For a daemon
//! that sleeps half a second at a time, that doubles the wake-ups. This timer wakes it once.

use std::{
    io,
    os::fd::OwnedFd,
    time::{Duration, Instant},
};

use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create,
    timerfd_settime,
};
use tokio::io::unix::AsyncFd;

/// The shortest sleep. It keeps a loop whose deadline has always passed from spinning. Besides,
/// setting a timerfd to zero would disarm it.
const MIN_SLEEP: Duration = Duration::from_millis(1);

pub struct Alarm(AsyncFd<OwnedFd>);

impl Alarm {
    pub fn new() -> io::Result<Self> {
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        super::watch_readable(timerfd_create(TimerfdClockId::Monotonic, flags)?).map(Self)
    }

    /// This can return early, if the future of an earlier sleep was dropped just as its timer fired.
    pub async fn sleep_until(&self, time: Instant) -> io::Result<()> {
        let wait = time.saturating_duration_since(Instant::now()).max(MIN_SLEEP);
        let once = Itimerspec {
            it_value: wait.try_into().map_err(io::Error::other)?,
            it_interval: Timespec::default(),
        };
        timerfd_settime(self.0.get_ref(), TimerfdTimerFlags::empty(), &once)?;
        self.0.readable().await?.clear_ready();
        Ok(())
    }
}
