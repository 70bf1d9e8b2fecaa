//! Where events go. A *sink* is one destination: stdout, the OTLP collector, the reporter of
//! Kubernetes Events, or a subscriber of the API.
//! The [`Hub`] numbers each event, writes it as JSON once, and puts it in every sink's queue.
//!
//! The hub never waits for a sink. A full queue drops events, and when it has room again, its
//! reader gets a `lost` event that says how many.

mod history;
mod queue;
pub mod stdout;

use std::{
    collections::BTreeMap,
    sync::{Arc, Weak},
};

use mountscope_model::event::{
    CallFilter, Event, LineWriter, Lost, Origin, Payload, Suppression, Time,
};
pub use queue::{Queue, Queued, concatenate};

use self::{
    history::History,
    queue::{Kind, ReportGaps, Span},
};

/// Which events a sink wants.
#[derive(Clone)]
pub struct Filter {
    pub calls: CallFilter,
    /// `None` lets every type through. `lost` always gets through.
    pub types: Option<Vec<&'static str>>,
    /// Leaves out the events of processes that do not descend from a followed command, and the
    /// `mount.*` events whose process is unknown.
    pub descendants_only: bool,
}

impl Filter {
    pub fn new(calls: CallFilter) -> Self {
        Self { calls, types: None, descendants_only: false }
    }

    fn wants(&self, event: &Event, needs: CallFilter) -> bool {
        let name = event.body.payload.name();
        let is_descendant = || {
            event
                .body
                .process
                .as_ref()
                .map_or(!name.starts_with("mount."), |process| process.is_descendant)
        };
        let is_wanted = match &event.body.payload {
            Payload::Lost { lost } => {
                lost.r#where.parse::<Suppression>().ok().is_none_or(|why| why.affects(self.calls))
            }
            _ => self.lets_through(name, needs),
        };
        is_wanted && (!self.descendants_only || is_descendant())
    }

    fn lets_through(&self, name: &str, needs: CallFilter) -> bool {
        name == "lost"
            || self.calls >= needs && self.types.as_ref().is_none_or(|types| types.contains(&name))
    }
}

struct Sink {
    name: &'static str,
    filter: Filter,
    queue: Weak<Queue>,
}

/// Hands each event to the sinks that want it, and counts what they lose.
pub struct Hub {
    pub origin: Origin,
    seq: u64,
    sinks: Vec<Sink>,
    writer: LineWriter,
    pub history: History,
    /// How many events were lost, by the name of the sink that lost them.
    lost: BTreeMap<&'static str, u64>,
}

impl Hub {
    pub fn new(origin: Origin) -> Self {
        let writer = LineWriter::new(origin.clone());
        Self {
            origin,
            seq: 0,
            sinks: Vec::new(),
            writer,
            history: History::new(Time::now()),
            lost: BTreeMap::new(),
        }
    }

    /// The sequence number of the latest event.
    pub fn seq(&self) -> u64 {
        self.seq
    }

    /// The remembered events from `since` on that a sink wants, as lines of JSON.
    pub fn remembered(&self, since: Time, filter: &Filter) -> Vec<u8> {
        self.history.lines(since, |name, needs| filter.lets_through(name, needs))
    }

    /// How many events the sinks have dropped.
    pub fn lost(&self) -> u64 {
        self.lost.values().sum()
    }

    pub fn lost_by_sink(&self) -> impl Iterator<Item = (&'static str, u64)> {
        self.lost.iter().map(|(name, count)| (*name, *count))
    }

    /// Reserves `count` sequence numbers for events that only one reader sees, such as those of a
    /// snapshot. Returns the first.
    pub fn reserve(&mut self, count: u64) -> u64 {
        self.seq += count;
        self.seq - count + 1
    }

    /// Adds a sink whose queue holds up to `capacity` bytes. The sink lasts until the caller drops
    /// the queue. Sinks with the same name form a group, whose queues also have a joint bound.
    pub fn add_sink(&mut self, name: &'static str, filter: Filter, capacity: usize) -> Arc<Queue> {
        let mut group = self.sinks.iter().filter(|sink| sink.name == name);
        let member = group.find_map(|sink| sink.queue.upgrade());
        let queue = Arc::new(Queue::new(capacity, member.as_deref()));
        self.sinks.push(Sink { name, filter, queue: Arc::downgrade(&queue) });
        queue
    }

    pub fn count_sinks(&self, name: &str) -> usize {
        self.sinks.iter().filter(|sink| sink.name == name && sink.queue.strong_count() > 0).count()
    }

    /// Queues an event for every sink that wants it. `needs` is the narrowest [`CallFilter`] that
    /// lets this event through. Call [`Self::flush`] afterwards to wake the readers.
    pub fn publish(&mut self, event: &Event, needs: CallFilter) {
        self.publish_up_to(CallFilter::All, event, needs);
    }

    /// Whether a sink wants every call.
    pub fn wants_all_calls(&self) -> bool {
        self.sinks.iter().any(|sink| sink.filter.calls == CallFilter::All)
    }

    /// As [`Self::publish`], but leaves out the sinks whose filter is wider than `widest`.
    pub fn publish_up_to(&mut self, widest: CallFilter, event: &Event, needs: CallFilter) {
        let name = event.body.payload.name();
        let wants = |sink: &Sink| sink.filter.calls <= widest && sink.filter.wants(event, needs);
        // The history has what the default log has, whatever the sinks want.
        let is_remembered = needs <= CallFilter::Home;
        if !is_remembered && !self.sinks.iter().any(wants) {
            return;
        }
        self.seq += 1;
        let json = self.writer.write(event, self.seq);
        if is_remembered {
            self.history.remember(event, self.seq, json, needs);
        }
        let span = Span::of(self.seq);
        let kind = if name.starts_with("alert") { Kind::Alert } else { Kind::Ordinary };
        for sink in self.sinks.iter().filter(|sink| wants(sink)) {
            if sink.queue.upgrade().is_some_and(|queue| !queue.push(json, span, kind)) {
                *self.lost.entry(sink.name).or_default() += 1;
            }
        }
    }

    /// Wakes the readers, and tells those that have caught up what they missed.
    pub fn flush(&mut self) {
        self.report_gaps(ReportGaps::WhenThereIsRoom);
    }

    /// Ends every stream, once its reader has taken what is queued.
    pub fn close(&mut self) {
        self.report_gaps(ReportGaps::Now);
        self.sinks
            .drain(..)
            .filter_map(|sink| sink.queue.upgrade())
            .for_each(|queue| queue.close());
    }

    fn report_gaps(&mut self, when: ReportGaps) {
        self.sinks.retain(|sink| sink.queue.strong_count() > 0);
        for index in 0..self.sinks.len() {
            let (name, Some(queue)) = (self.sinks[index].name, self.sinks[index].queue.upgrade())
            else {
                continue;
            };
            *self.lost.entry(name).or_default() += queue.take_undelivered();
            if let Some(gap) = queue.take_gap(when) {
                let lost = Lost {
                    count: Some(gap.count),
                    r#where: name.to_owned(),
                    calls: None,
                    first_seq: Some(gap.first_seq),
                    last_seq: Some(gap.last_seq),
                };
                let message = format!(
                    "{} events were dropped because the {name} sink did not take them: \
                     check that the program that reads it is running, accepts them and keeps up",
                    gap.count
                );
                let report = Event::now(Payload::Lost { lost }).warning(message);
                self.seq += 1;
                let json = self.writer.write(&report, self.seq);
                queue.push(json, gap, Kind::Report);
            }
            queue.wake();
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::{CallFilter, Event, Filter, Hub, Origin, Payload, Queue};
    use mountscope_model::event::Resync;

    fn take(queue: &Queue) -> Vec<Value> {
        queue
            .take(usize::MAX)
            .iter()
            .map(|queued| serde_json::from_slice(&queued.line).unwrap())
            .collect()
    }

    #[test]
    fn a_queue_is_bounded_by_the_size_of_its_events() {
        let mut hub = Hub::new(Origin { node: "n".into(), instance: "i".into() });
        let queue = hub.add_sink("events", Filter::new(CallFilter::All), 35_000);
        let large = Event::now(Payload::Resync { resync: Resync { reason: "x".repeat(10_000) } });
        (0..10).for_each(|_| hub.publish(&large, CallFilter::Notable));
        let kept: Vec<u64> =
            take(&queue).iter().map(|event| event["seq"].as_u64().unwrap()).collect();
        assert_eq!((kept, hub.lost()), (vec![1, 2, 3], 7));
        hub.flush();
        assert_eq!(take(&queue)[0]["type"], "lost");
    }

    #[test]
    fn a_reader_that_cannot_deliver_some_events_still_gets_the_next() {
        let mut hub = Hub::new(Origin { node: "n".into(), instance: "i".into() });
        let queue = hub.add_sink("otlp", Filter::new(CallFilter::All), 1 << 20);
        let event = Event::now(Payload::Resync { resync: Resync { reason: String::new() } });
        hub.publish(&event, CallFilter::Notable);
        queue.give_up_on(&queue.take(usize::MAX));
        hub.publish(&event, CallFilter::Notable);
        hub.flush();
        let events = take(&queue);
        assert_eq!((&events[0]["seq"], hub.lost()), (&json!(2), 1));
        assert_eq!(
            events[1]["lost"],
            json!({"count": 1, "where": "otlp", "first_seq": 1, "last_seq": 1})
        );
    }

    #[test]
    fn a_slow_reader_is_told_exactly_what_it_missed_and_others_miss_nothing() {
        let mut hub = Hub::new(Origin { node: "n".into(), instance: "i".into() });
        let filter = Filter::new(CallFilter::All);
        let slow = hub.add_sink("slow", filter.clone(), 1000);
        let quick = hub.add_sink("quick", filter, 1 << 20);
        for _ in 0..100 {
            hub.publish(
                &Event::now(Payload::Resync { resync: Resync { reason: String::new() } }),
                CallFilter::Notable,
            );
            hub.flush();
        }
        let kept = take(&slow).len();
        hub.flush();
        assert_eq!(
            take(&slow)[0]["lost"],
            json!({"count": 100 - kept, "where": "slow", "first_seq": kept + 1, "last_seq": 100})
        );
        assert_eq!((take(&quick).len(), hub.lost() as usize), (100, 100 - kept));
    }
}
