//! Runs the engine's loop, and lets the rest of the program read and heal the table between turns.
//!
//! The engine is behind a lock that only this module's directory can take. The other things that a
//! handle can be asked are in `questions.rs`.

use std::{
    convert::Infallible,
    io,
    os::fd::OwnedFd,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::{Mutex, MutexGuard};
use tokio::{
    io::unix::AsyncFd,
    time::{sleep, sleep_until},
};

use super::{Engine, Options, TICK, View, assembly::SetupError, pace::LINGER, setup};
use crate::{
    answers::{Position, Status},
    event::Event,
    kernel::Kernel,
    publisher::Commissions,
    sinks::Hub,
    sources::{Demand, Touched},
    sys::{self, alarm::Alarm, procfs::Procfs},
    table::{Cause, Table, Uid},
    tracer::Coverage,
    vitals::Vitals,
};

/// A query does not wait longer than this for the table. It then gets an answer that is marked stale.
const LONGEST_WAIT: Duration = Duration::from_secs(3);

/// Which fields of the mounts a query needs.
#[derive(Clone, Copy, Eq, PartialEq)]
pub enum Fields {
    /// Those that the source knows anyway.
    Known,
    /// Also those that only a filesystem can print, such as its options. Under `hooks` that can cost
    /// a read of mountinfo.
    Complete,
}

#[derive(Clone)]
pub struct Handle {
    engine: Arc<Mutex<Engine>>,
    pub coverage: Coverage,
    /// This is `None` where the probes cannot be loaded.
    pub kernel: Option<Kernel>,
    pub vitals: Vitals,
    /// Where the executor says for whom its workers are working.
    pub commissions: Commissions,
}

impl Handle {
    /// Attaches the probes and loads the table. Nothing more happens until [`Self::run`] or a query.
    /// `loading` is told how things stand before the table is loaded, which can take seconds.
    pub fn start(
        options: &Options,
        procfs: Procfs,
        hub: Hub,
        loading: impl FnOnce(Status),
    ) -> Result<Self, SetupError> {
        let engine = setup::assemble(options, procfs, hub, loading)?;
        sys::release_free_memory();
        let (kernel, vitals) = (engine.kernel.clone(), engine.vitals.clone());
        Ok(Self {
            coverage: engine.tracer.coverage,
            commissions: engine.publisher.commissions.clone(),
            kernel,
            vitals,
            engine: Arc::new(Mutex::new(engine)),
        })
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, Engine> {
        self.engine.lock()
    }

    /// Locks the engine after it has taken in what it can without waiting.
    pub(super) fn lock_after_turn(&self) -> MutexGuard<'_, Engine> {
        let mut engine = self.lock();
        engine.turn(Some(Demand { asked: Instant::now(), complete: false }));
        engine
    }

    /// Runs `answer` once the table has every call that returned before now, or once waiting for that
    /// has been given up. The position that `answer` gets is marked stale in the second case.
    pub(super) async fn when_current<T>(
        &self,
        fields: Fields,
        answer: impl FnOnce(&mut Engine, Position) -> T,
    ) -> T {
        let demand = Demand { asked: Instant::now(), complete: fields == Fields::Complete };
        loop {
            let retry = {
                let mut engine = self.lock();
                match engine.turn(Some(demand)).not_before {
                    Some(time) if time <= demand.asked + LONGEST_WAIT => time,
                    too_late => {
                        let stale = too_late.is_some() || engine.keeper.is_stale();
                        let position = Position { seq: engine.publisher.hub.seq(), stale };
                        return answer(&mut engine, position);
                    }
                }
            };
            sleep_until(retry.into()).await;
        }
    }

    /// Looks at a table that has every call that returned before now. If the table cannot be brought
    /// that far in time, the view's position says that it is stale.
    pub async fn current_table<T>(&self, fields: Fields, look: impl FnOnce(&View<'_>) -> T) -> T {
        self.when_current(fields, |engine, position| {
            let (keeper, follows_descendants) = (&engine.keeper, self.coverage.follows_descendants);
            look(&View { table: keeper.table(), position, keeper, follows_descendants })
        })
        .await
    }

    /// Looks at the table after taking in what can be had without waiting. It may still lag a little.
    pub fn recent_table<T>(&self, look: impl FnOnce(&Table) -> T) -> T {
        look(self.lock_after_turn().keeper.table())
    }

    /// Looks at the table as the latest turn has left it. This is cheapest, and may lag the most.
    pub fn last_table<T>(&self, look: impl FnOnce(&Table) -> T) -> T {
        look(self.lock().keeper.table())
    }

    /// Has the next turn ask the kernel about these mounts. The kernel sends no notice when a directory
    /// above a mount is renamed, or when a filesystem makes itself read-only.
    pub fn look_again(&self, mounts: Vec<Uid>) {
        if !mounts.is_empty() {
            self.lock().keeper.touch(Touched::Mounts(mounts), &Cause::default());
        }
    }

    /// Has the kernel asked about every mount in the table. Queries wait until that is done.
    pub fn heal(&self) {
        self.lock().keeper.touch(Touched::Unknown, &Cause::default());
    }

    /// Has the table read afresh. Unlike healing, that also finds the mounts that the table lacks.
    pub fn resync(&self, reason: &str) {
        self.lock().keeper.mark_stale(reason);
    }

    pub fn publish(&self, event: Event) {
        let mut engine = self.lock();
        engine.publisher.publish(event);
        engine.wake_for_news();
    }

    /// Whether the loop has turned lately. If the whole process was stopped for a while, the loop first
    /// gets a moment to show that it goes on.
    pub async fn is_turning(&self) -> bool {
        let has_turned = || self.lock().pace.turned_at.elapsed() < 4 * TICK;
        if !has_turned() {
            sleep(LINGER * 2).await;
        }
        has_turned()
    }

    /// Runs the event loop. It ends only if the ring or the timer cannot be waited on.
    pub async fn run(&self) -> io::Result<Infallible> {
        let ring = self.lock().tracer.probes.as_ref().map(|it| it.ring().try_clone_to_owned());
        let ring = ring.map(|ring| sys::watch_readable(ring?)).transpose()?;
        let (wake, alarm) = (self.lock().pace.wake.clone(), Alarm::new()?);
        loop {
            let next = {
                let mut engine = self.lock();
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

    /// Publishes everything that is still held back, and ends every stream. It first waits as a query
    /// does, so that a source which pauses between reads still takes in the last changes.
    pub async fn finish(&self) {
        self.when_current(Fields::Known, |engine, _| engine.finish()).await;
    }

    /// Detaches every probe, after which the engine must not be used. The kernel would do that at the
    /// exit too, but would keep the definitions of kprobes.
    pub fn detach_probes(&self) {
        let mut engine = self.lock();
        // The tracepoints go first. They would wait behind the fentry probes that the kernel is detaching.
        engine.tracer.probes = None;
        engine.keeper.detach_probes();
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
