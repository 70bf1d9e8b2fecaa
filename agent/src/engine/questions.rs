//! The questions that a [`Handle`] answers about things other than the table: the daemon's status, its
//! alerts and metrics, the calls in flight, and subscriptions to the stream.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use foldhash::HashSet;
use nix::time::{ClockId, clock_gettime};

use super::{Engine, Fields, Handle};
use crate::{
    answers::{
        Counters, InFlight, MountGroup, NfsLatency, OpenAlert, Position, Reach, Reader, Status,
        Unchecked,
    },
    detect::Observation,
    errors::one_line,
    event::{
        Call, CallFilter, CallId, Event, Health, OperationState, Origin, Payload, Process, Ready,
        Text, Time, WireName,
    },
    features::Feature,
    metrics::Readings,
    probes::{CountingReaders, Probes},
    publisher::Reports,
    sinks::{Filter, Queue, Queued},
    sys::clock::Now,
    table::{Cause, Dev, Entry, Mount, Uid},
};

const SUBSCRIBER: &str = "subscriber";
const SUBSCRIBER_QUEUE_BYTES: usize = 16 << 20;

/// A new reader of the stream.
pub struct Subscription {
    /// Receives the events from now on, for as long as it is held.
    pub queue: Arc<Queue>,
    /// The table at the moment of subscribing, if that was asked for. No change can fall between it and
    /// the first event in the queue.
    pub snapshot: Option<Vec<Entry>>,
    /// The remembered events that come before those in the queue, as lines of JSON.
    pub remembered: Vec<u8>,
    /// `seq` is the first of the numbers that are set aside for the snapshot's mounts and its end.
    pub position: Position,
    pub origin: Origin,
}

fn open_alerts(engine: &mut Engine) -> Vec<OpenAlert> {
    let describe = |mut event| {
        engine.publisher.workloads.annotate(&mut event);
        OpenAlert::from_event(event)
    };
    engine.diagnosis.open_alerts(Now::read()).into_iter().filter_map(describe).collect()
}

impl Engine {
    pub(super) fn has_subscribers(&self) -> bool {
        self.publisher.hub.count_sinks(SUBSCRIBER) > 0
    }
}

impl Handle {
    pub async fn status(&self) -> Status {
        self.when_current(Fields::Known, |engine, position| {
            let (calls, now) = (engine.tracer.calls_in_flight(), Now::read());
            let in_flight = calls.into_iter().map(|call| InFlight {
                id: call.id,
                syscall: call.syscall,
                target: call.target,
                phase: call.phase.name().to_owned(),
                age_ns: now.monotonic.saturating_sub(call.id.started),
                mnt_ns: call.mnt_ns,
                process: Process::clone(&call.process),
            });
            let Origin { node, instance } = engine.publisher.hub.origin.clone();
            Status {
                version: env!("CARGO_PKG_VERSION").to_owned(),
                node,
                instance,
                pid: std::process::id(),
                mnt_ns: self.coverage.home_ns,
                table_source: engine.keeper.source().kind(),
                call_source: self.coverage.call_source,
                mounts: engine.keeper.table().len(),
                mountinfo_reads: engine.keeper.mountinfo_reads(),
                lost: engine.publisher.lost(),
                alerts: open_alerts(engine),
                in_flight: in_flight.collect(),
                features: engine.features.list.clone(),
                unchecked: engine.unchecked.clone(),
                history: Some(engine.publisher.hub.history.reach()),
                loading: false,
                position,
            }
        })
        .await
    }

    pub fn open_alerts(&self) -> Vec<OpenAlert> {
        open_alerts(&mut self.lock())
    }

    /// Who made a mount, and when. This is `None` for a mount that is older than the daemon.
    pub fn origin_of(&self, mount: Uid) -> Option<Cause> {
        self.lock().keeper.origin_of(mount).cloned()
    }

    /// The sums that the probes keep in the kernel.
    pub async fn counters(&self) -> Counters {
        self.when_current(Fields::Known, |engine, Position { seq, .. }| {
            let Some(probes) = &mut engine.tracer.probes else {
                return Counters { seq, ..Counters::default() };
            };
            let nfs =
                probes.nfs_latencies().into_iter().map(|(server, procedure, it)| NfsLatency {
                    server: server.ip().to_string(),
                    port: server.port(),
                    procedure,
                    total_us: it.total_ns / 1000,
                    buckets: it.buckets.to_vec(),
                });
            let readers = probes.readers().into_iter();
            let readers = readers.map(|(process, sums)| Reader {
                process: Process::clone(&process),
                reads: sums.reads,
                read_ns: sums.read_ns,
                copies: sums.copies,
                copy_ns: sums.copy_ns,
            });
            let groups = Some(MountGroup::largest_in(engine.keeper.table()));
            Counters { seq, nfs: nfs.collect(), readers: readers.collect(), groups }
        })
        .await
    }

    /// All metrics, in Prometheus' text format. `operations` are the executor's unfinished ones.
    pub fn metrics(&self, operations: Vec<OperationState>) -> prometheus::Result<String> {
        let engine = &mut *self.lock_after_turn();
        engine.take_in_floods(Now::read());
        let alerts = engine.diagnosis.open_alerts(Now::read()).into_iter();
        let statm = engine.procfs.line("self/statm").ok();
        let pages = statm.and_then(|line| line.split(' ').nth(1)?.parse::<u64>().ok());
        let readings = Readings {
            table_source: engine.keeper.source().kind(),
            call_source: self.coverage.call_source,
            features: engine.features.list.clone(),
            mounts: engine.keeper.table().len(),
            mount_max: engine.diagnosis.settings.mount_max,
            stale: engine.keeper.is_stale(),
            mountinfo_reads: engine.keeper.mountinfo_reads(),
            calls_in_flight: engine.tracer.calls_in_flight().len(),
            open_alerts: alerts.filter_map(OpenAlert::from_event).map(|it| it.alert.kind).collect(),
            operations,
            lost_by_sink: engine.publisher.hub.lost_by_sink().collect(),
            nfs: engine.tracer.probes.as_ref().map(Probes::nfs_latencies).unwrap_or_default(),
            cpu_seconds: clock_gettime(ClockId::CLOCK_PROCESS_CPUTIME_ID)
                .map_or(0.0, |time| Duration::from(time).as_secs_f64()),
            resident_bytes: pages.unwrap_or(0) * rustix::param::page_size() as u64,
        };
        engine.publisher.render_metrics(&readings)
    }

    pub fn feature(&self, name: &str) -> Option<Feature> {
        self.lock().features.list.iter().find(|feature| feature.name == name).cloned()
    }

    pub fn report_feature_on(&self, name: &str) {
        self.lock().features.on(name);
    }

    /// `remedy` must complete the sentence "To get it, ...".
    pub fn report_feature_off(&self, name: &str, reason: String, remedy: &str) {
        self.lock().features.off(name, reason, remedy);
    }

    /// Takes a feature out of `status`, since nothing is known of it any more.
    pub fn withdraw_feature(&self, name: &str) {
        self.lock().features.list.retain(|feature| feature.name != name);
    }

    /// Sets the list of the filesystems that the alerts cannot watch at present.
    pub fn report_unchecked(&self, unchecked: Vec<Unchecked>) {
        self.lock().unchecked = unchecked;
    }

    /// The remembered events as lines of JSON, oldest first.
    pub fn history(&self) -> Vec<u8> {
        self.lock_after_turn().publisher.hub.history.lines(Time(0), |_, _| true)
    }

    /// The latest `wanted` calls and changes on the first of these paths that has any, oldest first,
    /// and how far back the history reaches.
    pub fn history_of<'a>(
        &self,
        paths: impl Iterator<Item = &'a [u8]>,
        most: usize,
        wanted: impl Fn(&Event) -> bool,
    ) -> (Vec<Event>, Reach) {
        let history = &self.lock_after_turn().publisher.hub.history;
        let mut found = paths.map(|path| history.on(path, most, &wanted));
        (found.find(|events| !events.is_empty()).unwrap_or_default(), history.reach())
    }

    pub fn remembered_call(&self, id: CallId) -> Option<Call> {
        self.lock().publisher.hub.history.call(id)
    }

    /// When the mount namespace that now has this number was created, if the probes saw that.
    pub fn birth_of(&self, mnt_ns: u32) -> Option<Time> {
        let born = self.lock().tracer.probes.as_ref()?.birth_of(mnt_ns)?;
        Some(Now::read().wall_time_of(born).into())
    }

    /// The latest mount of a filesystem that has left the table altogether, and when it did, on the
    /// monotonic clock.
    pub fn departure_of(&self, dev: Dev) -> Option<(Arc<Mount>, u64)> {
        self.lock().keeper.departure_of(dev)
    }

    /// Whether the table is known not to have had this filesystem since this time on the monotonic clock.
    pub fn has_never_had(&self, dev: Dev, since: u64) -> bool {
        self.lock().keeper.has_never_had(dev, since)
    }

    /// Logs the features that are off, and publishes the `ready` event. `calls` is the log's filter.
    pub fn announce_ready(&self, calls: CallFilter) {
        let ready = {
            let mut engine = self.lock();
            engine.features.start_logging();
            Ready {
                version: env!("CARGO_PKG_VERSION").to_owned(),
                boot_id: engine.procfs.line("sys/kernel/random/boot_id").ok(),
                table_source: engine.keeper.source().kind(),
                call_source: self.coverage.call_source,
                mounts: engine.keeper.table().len(),
                calls,
                mnt_ns: self.coverage.home_ns,
            }
        };
        self.publish(Event::now(Payload::Ready { ready }));
    }

    /// Whether an open alert says that the server of `mount` does not answer.
    pub fn is_unresponsive(&self, mount: &Mount) -> bool {
        self.lock()
            .diagnosis
            .alerts_about(mount)
            .any(|it| it.health() == Some(Health::Unresponsive))
    }

    /// Whether some process is inside an unmount of `target`. Its mount may have left the table long
    /// before, while its filesystem is still being flushed.
    pub fn is_being_unmounted(&self, target: &Text) -> bool {
        self.lock().tracer.is_being_unmounted(target)
    }

    /// The pids of the descendants of this process that are in a mount call or have sums as readers.
    pub fn followed_pids(&self) -> HashSet<Option<u32>> {
        let tracer = &mut self.lock().tracer;
        let callers = tracer.calls_in_flight().into_iter().map(|call| call.process);
        let readers = tracer.probes.as_mut().map(Probes::readers).unwrap_or_default();
        let processes = callers.chain(readers.into_iter().map(|(process, _)| process));
        processes.filter(|process| process.followed).map(|process| process.pid).collect()
    }

    /// Waits until the loop has made its next regular check.
    pub async fn next_check(&self) {
        let done = self.lock().checks.done.clone();
        done.notified().await;
    }

    /// Shows the detectors something that was measured outside the engine. Gives the filesystems that
    /// they want asked for a sign of life.
    pub fn observe(&self, seen: &Observation<'_>) -> Vec<Dev> {
        let mut engine = self.lock();
        engine.observe(seen, Now::read());
        engine.wake_for_news();
        engine.diagnosis.take_wishes_for_probes()
    }

    /// Adds a reader of the stream, which begins with the remembered events from `since` on if that is
    /// given. This is `None` if there are `most` readers already.
    pub async fn subscribe(
        &self,
        filter: Filter,
        with_snapshot: bool,
        since: Option<Time>,
        most: usize,
    ) -> Option<Subscription> {
        let fields = if with_snapshot { Fields::Complete } else { Fields::Known };
        self.when_current(fields, |engine, Position { stale, .. }| {
            let hub = &mut engine.publisher.hub;
            (hub.count_sinks(SUBSCRIBER) < most).then(|| {
                let snapshot = with_snapshot.then(|| engine.keeper.table().select(|_| true));
                let seq = hub.reserve(snapshot.as_ref().map_or(0, |it| it.len() as u64 + 1));
                let remembered = since.map(|it| hub.remembered(it, &filter)).unwrap_or_default();
                let queue = hub.add_sink(SUBSCRIBER, filter, SUBSCRIBER_QUEUE_BYTES);
                let (position, origin) = (Position { seq, stale }, hub.origin.clone());
                Subscription { queue, snapshot, remembered, position, origin }
            })
        })
        .await
    }

    /// Takes every line that a subscriber has not read yet, up to the calls that have returned by now.
    pub async fn take_rest(&self, queue: &Queue) -> Vec<Queued<Bytes>> {
        self.when_current(Fields::Known, |engine, _| {
            engine.take_in_floods(Now::read());
            engine.publisher.report_omissions(Reports::All);
            let mut lines = queue.take(usize::MAX);
            // The queue now has room for the report of any events that it had to drop.
            engine.publisher.hub.flush();
            lines.extend(queue.take(usize::MAX));
            lines
        })
        .await
    }

    /// Times reads of mountinfo and copies of namespaces, while the result is held. A failure is logged.
    pub fn count_readers(&self) -> Option<CountingReaders> {
        let counting = self.lock().tracer.probes.as_mut()?.count_readers();
        counting.inspect_err(|error| tracing::warn!("{}", one_line(error))).ok()
    }
}
