//! Runs the engine, and lets the API and the executor at it between turns.

use std::{
    convert::Infallible,
    io,
    os::fd::OwnedFd,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use tokio::{
    io::unix::AsyncFd,
    time::{sleep, sleep_until},
};

use super::{Engine, pace::LINGER};
use crate::{
    event::Event,
    sources::Demand,
    sys::{self, alarm::Alarm},
};

/// A query takes a stale answer, marked as such, rather than wait longer than this.
const LONGEST_WAIT: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub struct Handle(Arc<Mutex<Engine>>);

impl Handle {
    pub fn new(engine: Engine) -> Self {
        Self(Arc::new(Mutex::new(engine)))
    }

    /// The engine as it stands. Its table may lag behind the kernel's.
    pub fn lock(&self) -> MutexGuard<'_, Engine> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn publish(&self, event: Event) {
        let mut engine = self.lock();
        engine.publish(event);
        engine.wake_for_news();
    }

    /// The engine after it has taken in what it can without waiting.
    pub fn catch_up(&self) -> MutexGuard<'_, Engine> {
        let mut engine = self.lock();
        engine.turn(Some(Demand { asked: Instant::now(), complete: false }));
        engine
    }

    /// Runs `answer` once the table has every call that returned before now, or is marked stale.
    pub async fn query<T>(&self, answer: impl FnOnce(&mut Engine) -> T) -> T {
        self.ask(false, answer).await
    }

    /// As [`Self::query`], with the fields that only filesystems can print. That may cost a read of mountinfo.
    pub async fn query_complete<T>(&self, answer: impl FnOnce(&mut Engine) -> T) -> T {
        self.ask(true, answer).await
    }

    pub async fn ask<T>(&self, complete: bool, answer: impl FnOnce(&mut Engine) -> T) -> T {
        let asked = Instant::now();
        loop {
            let retry = {
                let mut engine = self.lock();
                let turn = engine.turn(Some(Demand { asked, complete }));
                match turn.not_before {
                    None => return answer(&mut engine),
                    Some(time) if time > asked + LONGEST_WAIT => {
                        engine.is_behind = true;
                        let answered = answer(&mut engine);
                        engine.is_behind = false;
                        return answered;
                    }
                    Some(time) => time,
                }
            };
            sleep_until(retry.into()).await;
        }
    }

    /// After the whole process was held up, the loop gets a moment to show that it goes on.
    pub async fn is_turning(&self) -> bool {
        let has_turned = || self.lock().turned_at.elapsed() < 4 * super::TICK;
        if !has_turned() {
            sleep(LINGER * 2).await;
        }
        has_turned()
    }

    /// Waits for the loop's next look for what is stuck, so as to share its wake-up.
    pub async fn next_check(&self) {
        let checked = self.lock().detectors.checked.clone();
        checked.notified().await;
    }

    /// The event loop. It ends only if the ring or its timer cannot be waited on.
    pub async fn run(&self) -> io::Result<Infallible> {
        let (ring, wake) = {
            let engine = self.lock();
            (
                engine.probes.as_ref().map(|probes| probes.ring().try_clone_to_owned()),
                engine.wake.clone(),
            )
        };
        let ring = ring.map(|ring| sys::watch_readable(ring?)).transpose()?;
        let alarm = Alarm::new()?;
        loop {
            let next = {
                let mut engine = self.lock();
                engine.turned_at = Instant::now();
                let due = engine.turn(None).next;
                engine.rest(due)
            };
            tokio::select! {
                () = records_arrive(ring.as_ref()) => {}
                () = wake.notified() => {}
                slept = alarm.sleep_until(next) => slept?,
            }
        }
    }
}

async fn records_arrive(ring: Option<&AsyncFd<OwnedFd>>) {
    if let Some(ring) = ring
        && let Ok(mut ready) = ring.readable().await
    {
        return ready.clear_ready();
    }
    std::future::pending().await
}
