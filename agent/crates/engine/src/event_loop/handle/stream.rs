//! Adds events to the stream, and gives readers its events from now on or from its history.

use std::sync::Arc;

use mountscope_model::{
    answers::{Position, Reach},
    event::{Call, CallFilter, CallId, Event, FixAction, Origin, Payload, Process, Ready, Time},
    table::Entry,
};
use mountscope_sys::clock::Now;

use super::{Engine, Fields, Handle};
use crate::{
    detect::Observation,
    findings,
    publisher::Reports,
    sinks::{Filter, Queue, Queued},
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

impl Engine {
    pub(in crate::event_loop) fn has_subscribers(&self) -> bool {
        self.publisher.hub.count_sinks(SUBSCRIBER) > 0
    }
}

/// The stream of events. [`Handle::stream`] gives it.
pub struct Stream<'a>(pub(super) &'a Handle);

impl Stream<'_> {
    pub fn publish(&self, event: Event) {
        let mut engine = self.0.lock();
        if matches!(event.body.payload, Payload::Operation { .. }) {
            engine.observe(&Observation::Operation(&event), Now::read());
        }
        engine.publisher.publish(event);
        engine.wake_for_news();
    }

    /// Publishes an action of `fix` that has ended, and tells the owners of its pods.
    pub fn report_fix(&self, action: FixAction, requester: Arc<Process>) {
        let mut engine = self.0.lock();
        let (event, report) = findings::views_of(action, requester, &engine.publisher.names.lock());
        if let Some(follower) = &engine.alert_follower {
            let _ = follower.try_send(report);
        }
        engine.publisher.publish(event);
        engine.wake_for_news();
    }

    /// Publishes `io.error` events, whose repeats are folded into one, and the number of errors that went uncounted.
    pub fn report_errors(&self, events: &[Event], lost: u64) {
        let mut engine = self.0.lock();
        events.iter().for_each(|event| engine.observe(&Observation::FileError(event), Now::read()));
        if lost > 0 {
            engine.publisher.publish_loss(Some(lost), 0);
        }
        engine.wake_for_news();
    }

    /// Logs the features that are off, and publishes the `ready` event. `calls` is the log's filter.
    pub fn announce_ready(&self, calls: CallFilter) {
        let ready = {
            let engine = self.0.lock();
            engine.features.start_logging();
            Ready {
                version: env!("CARGO_PKG_VERSION").to_owned(),
                boot_id: engine.procfs.line("sys/kernel/random/boot_id").ok(),
                table_source: engine.keeper.source().kind(),
                call_source: self.0.coverage.call_source,
                mounts: engine.keeper.table().len(),
                calls,
                mnt_ns: self.0.coverage.home_ns,
            }
        };
        self.publish(Event::now(Payload::Ready { ready }));
    }

    /// Adds a reader of the stream, which begins with the remembered events from `since` on if that is
    /// given. This is `None` if there are `max` readers already.
    pub async fn subscribe(
        &self,
        filter: Filter,
        with_snapshot: bool,
        since: Option<Time>,
        max: usize,
    ) -> Option<Subscription> {
        let fields = if with_snapshot { Fields::Complete } else { Fields::Known };
        self.0
            .when_current(fields, |engine, Position { stale, .. }| {
                (engine.publisher.hub.count_sinks(SUBSCRIBER) < max).then(|| {
                    // A reader of all calls gets no summary as it is written, so the history must have the latest.
                    if since.is_some() && filter.calls == CallFilter::All {
                        engine.publisher.with_routine_work(|routine| routine.report_now());
                    }
                    let hub = &mut engine.publisher.hub;
                    let snapshot = with_snapshot.then(|| engine.keeper.table().select(|_| true));
                    let seq =
                        hub.reserve(snapshot.as_ref().map_or(0, |mounts| mounts.len() as u64 + 1));
                    let remembered =
                        since.map(|since| hub.remembered(since, &filter)).unwrap_or_default();
                    let queue = hub.add_sink(SUBSCRIBER, filter, SUBSCRIBER_QUEUE_BYTES);
                    // The loop tells the probes which calls its readers are waiting for.
                    engine.pace.wake.notify_one();
                    let position = Position { seq, stale };
                    let origin = hub.origin.clone();
                    Subscription { queue, snapshot, remembered, position, origin }
                })
            })
            .await
    }

    /// Takes every line that a subscriber has not read yet, up to the calls that have returned by now.
    pub async fn take_rest(&self, queue: &Queue) -> Vec<Queued> {
        self.0
            .when_current(Fields::Known, |engine, _| {
                engine.take_in_dropped_calls(Now::read());
                engine.publisher.report_suppressed(Reports::All);
                // A daemon's log must not get a step that is cut in two, or that lacks its pod, because a reader
                // leaves.
                if engine.publisher.hub.count_sinks("stdout") == 0 {
                    engine.check_optional_probes(Now::read());
                    let steps = engine
                        .detectors
                        .set_ups
                        .take_all_events(engine.keeper.table(), Now::read());
                    engine.publish_all(steps);
                }
                let mut lines = queue.take(usize::MAX);
                // The queue now has room for the report of any events that it had to drop.
                engine.publisher.hub.flush();
                lines.extend(queue.take(usize::MAX));
                lines
            })
            .await
    }

    /// The remembered events as lines of JSON, oldest first.
    pub fn history(&self) -> Vec<u8> {
        self.0.lock_after_iteration().publisher.hub.history.lines(Time(0), |_, _| true)
    }

    /// The latest `wanted` calls and changes on the first of these paths that has any, oldest first,
    /// and how far back the history reaches.
    pub fn history_of<'a>(
        &self,
        paths: impl Iterator<Item = &'a [u8]>,
        max: usize,
        wanted: impl Fn(&Event) -> bool,
    ) -> (Vec<Event>, Reach) {
        let history = &self.0.lock_after_iteration().publisher.hub.history;
        let mut found = paths.map(|path| history.on(path, max, &wanted));
        (found.find(|events| !events.is_empty()).unwrap_or_default(), history.reach())
    }

    pub fn remembered_call(&self, id: CallId) -> Option<Call> {
        self.0.lock().publisher.hub.history.call(id)
    }
}
