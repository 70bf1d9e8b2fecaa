//! A timer that wakes once. One of tokio's wakes at each level of its wheel, which for a daemon that
//! sleeps half a second at a time doubles the wake-ups.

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

/// Keeps a loop that always has more to do from spinning. Zero would also turn the timer off.
const SHORTEST: Duration = Duration::from_millis(1);

pub struct Alarm(AsyncFd<OwnedFd>);

impl Alarm {
    pub fn new() -> io::Result<Self> {
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        super::watch_readable(timerfd_create(TimerfdClockId::Monotonic, flags)?).map(Self)
    }

    /// Can end early, if an earlier sleep was dropped just as it ended.
    pub async fn sleep_until(&self, time: Instant) -> io::Result<()> {
        let wait = time.saturating_duration_since(Instant::now()).max(SHORTEST);
        let once = Itimerspec {
            it_value: wait.try_into().map_err(io::Error::other)?,
            it_interval: Timespec::default(),
        };
        timerfd_settime(self.0.get_ref(), TimerfdTimerFlags::empty(), &once)?;
        self.0.readable().await?.clear_ready();
        Ok(())
    }
}
