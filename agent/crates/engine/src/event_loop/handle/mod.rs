//! Runs the engine's loop, and lets the rest of the program reach the engine between iterations.
//!
//! The engine is behind a lock that only the event loop's directory can take. A [`Handle`] itself answers
//! about the table, and gives an object for each other subject, such as [`Findings`] or [`Stream`].

mod calls;
mod findings;
mod monitoring;
mod stream;
mod view;
mod volumes;

use std::{
    convert::Infallible,
    io,
    os::fd::OwnedFd,
    sync::Arc,
    time::{Duration, Instant},
};

use mountscope_bpf::kernel::Kernel;
use mountscope_model::{
    answers::{Position, Status},
    features::Features,
    table::{Cause, Dev, Mount, Table, Uid},
};
use mountscope_sys::{self as sys, clock::Monotonic, procfs::Procfs, timerfd::Alarm};
use parking_lot::{Mutex, MutexGuard};
use tokio::{
    io::unix::AsyncFd,
    time::{sleep, sleep_until},
};

use self::{
    calls::Calls, findings::Findings, monitoring::Monitoring, stream::Stream, volumes::Volumes,
};
pub use self::{stream::Subscription, view::View};
use super::{
    Engine, Options, SymptomProbes, TICK, TableChanges, assembly::SetupError, pace::BATCH_DELAY,
    setup,
};
use crate::{
    publisher::Requesters,
    sinks::Hub,
    sources::{Freshness, Touched},
    tracer::Coverage,
    workload::Names,
};

/// A query does not wait longer than this for the table. It then gets an answer that is marked stale.
const QUERY_TIMEOUT: Duration = Duration::from_secs(3);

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
    coverage: Coverage,
    kernel: Option<Kernel>,
    stuck_after: Duration,
    requesters: Requesters,
    names: Names,
    features: Features,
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
        Ok(Self {
            coverage: engine.tracer.coverage,
            requesters: engine.publisher.requesters.clone(),
            kernel: engine.kernel.clone(),
            stuck_after: options.stuck_after,
            names: engine.publisher.names.clone(),
            features: engine.features.clone(),
            engine: Arc::new(Mutex::new(engine)),
        })
    }

    /// Which calls the probes see.
    pub fn coverage(&self) -> Coverage {
        self.coverage
    }

    /// The reader of the kernel's memory. This is `None` where the probes cannot be loaded.
    pub fn kernel(&self) -> Option<&Kernel> {
        self.kernel.as_ref()
    }

    /// There can be one taker. Any other gets none of them.
    pub fn take_symptom_probes(&self) -> SymptomProbes {
        std::mem::take(&mut self.lock().symptom_probes)
    }

    /// The value of `--stuck-after`.
    pub fn stuck_after(&self) -> Duration {
        self.stuck_after
    }

    /// Where the executor says for whom its workers are working.
    pub fn requesters(&self) -> &Requesters {
        &self.requesters
    }

    pub fn names(&self) -> &Names {
        &self.names
    }

    pub fn features(&self) -> &Features {
        &self.features
    }

    pub fn findings(&self) -> Findings<'_> {
        Findings(self)
    }

    pub fn calls(&self) -> Calls<'_> {
        Calls(self)
    }

    pub fn monitoring(&self) -> Monitoring<'_> {
        Monitoring(self)
    }

    pub fn stream(&self) -> Stream<'_> {
        Stream(self)
    }

    pub fn volumes(&self) -> Volumes<'_> {
        Volumes(self)
    }

    fn lock(&self) -> MutexGuard<'_, Engine> {
        self.engine.lock()
    }

    /// Locks the engine after it has taken in what it can without waiting.
    fn lock_after_iteration(&self) -> MutexGuard<'_, Engine> {
        let mut engine = self.lock();
        engine.iterate(Some(Freshness { asked: Instant::now(), complete: false }));
        engine
    }

    /// Runs `answer` once the table has every call that returned before now, or once waiting for that
    /// has been given up. The position that `answer` gets is marked stale in the second case.
    async fn when_current<T>(
        &self,
        fields: Fields,
        answer: impl FnOnce(&mut Engine, Position) -> T,
    ) -> T {
        let freshness = Freshness { asked: Instant::now(), complete: fields == Fields::Complete };
        loop {
            let retry = {
                let mut engine = self.lock();
                match engine.iterate(Some(freshness)).not_before {
                    Some(time) if time <= freshness.asked + QUERY_TIMEOUT => time,
                    too_late => {
                        let stale = too_late.is_some() || engine.keeper.is_stale();
                        engine.publisher.with_routine_work(|routine| routine.release_mounted());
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
            let keeper = &engine.keeper;
            let follows_descendants = self.coverage.follows_descendants;
            look(&View { table: keeper.table(), position, keeper, follows_descendants })
        })
        .await
    }

    /// Looks at the table after taking in what can be had without waiting. It may still lag a little.
    pub fn recent_table<T>(&self, look: impl FnOnce(&Table) -> T) -> T {
        look(self.lock_after_iteration().keeper.table())
    }

    /// Looks at the table as the latest iteration has left it. This is cheapest, and may lag the most.
    pub fn last_table<T>(&self, look: impl FnOnce(&Table) -> T) -> T {
        look(self.lock().keeper.table())
    }

    /// What has happened in the table since the previous call. The first call says that anything may have.
    pub fn take_table_changes(&self) -> TableChanges {
        std::mem::take(&mut self.lock().table_changes)
    }

    /// Has the next iteration ask the kernel about these mounts. The kernel sends no notification when a
    /// directory above a mount is renamed, or when a filesystem makes itself read-only.
    pub fn look_again(&self, mounts: Vec<Uid>) {
        if !mounts.is_empty() {
            self.lock().keeper.touch(Touched::Mounts(mounts), &Cause::default());
        }
    }

    /// Has the kernel asked about every mount in the table. Queries wait until that is done.
    pub fn reconcile(&self) {
        self.lock().keeper.touch(Touched::Unknown, &Cause::default());
    }

    /// Has the table read afresh. Unlike reconciliation, that also finds the mounts that the table lacks.
    pub fn resync(&self, reason: &str) {
        self.lock().keeper.mark_stale(reason);
    }

    /// Who made a mount, and when. This is `None` for a mount that is older than the daemon.
    pub fn origin_of(&self, mount: Uid) -> Option<Cause> {
        self.lock().keeper.origin_of(mount).cloned()
    }

    /// The latest mount of a filesystem that has left the table altogether, and when it did.
    pub fn departure_of(&self, dev: Dev) -> Option<(Arc<Mount>, Monotonic)> {
        self.lock().keeper.departure_of(dev)
    }

    /// The latest mount of each filesystem that has left the table since this time.
    pub fn departures_since(&self, since: Monotonic) -> Vec<Arc<Mount>> {
        self.lock().keeper.departures_since(since)
    }

    /// The mounts that have come or gone after this time, which must be a recent one.
    pub fn mounted_or_unmounted_since(&self, since: Monotonic) -> Vec<Arc<Mount>> {
        self.lock().keeper.recent_mounts.since(since)
    }

    /// Whether the table is known not to have had this filesystem since this time.
    pub fn has_never_had(&self, dev: Dev, since: Monotonic) -> bool {
        self.lock().keeper.has_never_had(dev, since)
    }

    /// Whether the loop has run lately. If the whole process was stopped for a while, the loop first
    /// gets a moment to show that it goes on.
    pub async fn is_running(&self) -> bool {
        let has_iterated = || self.lock().pace.iterated_at.elapsed() < 4 * TICK;
        if !has_iterated() {
            sleep(BATCH_DELAY * 2).await;
        }
        has_iterated()
    }

    /// Runs the event loop. It ends only if the ring or the timer cannot be waited on.
    pub async fn run(&self) -> io::Result<Infallible> {
        let ring =
            self.lock().tracer.probes.as_ref().map(|probes| probes.ring().try_clone_to_owned());
        let ring = ring.map(|ring| sys::watch_readable(ring?)).transpose()?;
        let wake = self.lock().pace.wake.clone();
        let alarm = Alarm::new()?;
        loop {
            let next = {
                let mut engine = self.lock();
                let due = engine.iterate(None).next;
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
