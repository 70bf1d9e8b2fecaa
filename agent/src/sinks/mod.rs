//! Numbers each event, writes it as JSON once, and hands it to every sink's queue.
//!
//! Nothing here waits for a reader: a full queue drops events, and says so when it has room.

pub mod otlp;
mod queue;
pub mod stdout;

use std::{
    collections::BTreeMap,
    sync::{Arc, Weak},
};

pub use queue::{Line, Queue, concatenate};

use self::queue::{Kind, Span};
use crate::event::{CallFilter, Event, LineWriter, Lost, Origin, Payload};

#[derive(Clone)]
pub struct Filter {
    pub calls: CallFilter,
    /// `None` lets every type through. `lost` always gets through.
    pub types: Option<Vec<&'static str>>,
    /// Of the events that have a process, only those of followed ones.
    pub followed_only: bool,
}

impl Filter {
    pub fn new(calls: CallFilter) -> Self {
        Self { calls, types: None, followed_only: false }
    }

    fn wants(&self, event: &Event, needs: CallFilter) -> bool {
        let name = event.body.payload.name();
        let is_followed = || {
            event
                .body
                .process
                .as_ref()
                .map_or(!name.starts_with("mount."), |process| process.followed)
        };
        name == "lost"
            || self.calls >= needs
                && self.types.as_ref().is_none_or(|types| types.contains(&name))
                && (!self.followed_only || is_followed())
    }
}

struct Sink {
    name: &'static str,
    filter: Filter,
    queue: Weak<Queue>,
}

pub struct Hub {
    pub origin: Origin,
    seq: u64,
    sinks: Vec<Sink>,
    writer: LineWriter,
    /// By the sink's name.
    lost: BTreeMap<&'static str, u64>,
}

impl Hub {
    pub fn new(origin: Origin) -> Self {
        let writer = LineWriter::new(origin.clone());
        Self { origin, seq: 0, sinks: Vec::new(), writer, lost: BTreeMap::new() }
    }

    /// That of the latest event.
    pub fn seq(&self) -> u64 {
        self.seq
    }

    /// How many events the sinks have dropped.
    pub fn lost(&self) -> u64 {
        self.lost.values().sum()
    }

    pub fn lost_by_sink(&self) -> impl Iterator<Item = (&'static str, u64)> {
        self.lost.iter().map(|(name, count)| (*name, *count))
    }

    /// Sets `count` numbers aside for events that only one reader sees, and gives the first.
    pub fn reserve(&mut self, count: u64) -> u64 {
        self.seq += count;
        self.seq - count + 1
    }

    /// The sink lasts for as long as its queue is held. Sinks of one name share a bound.
    pub fn add_sink(&mut self, name: &'static str, filter: Filter, capacity: usize) -> Arc<Queue> {
        let mut namesakes = self.sinks.iter().filter(|sink| sink.name == name);
        let namesake = namesakes.find_map(|sink| sink.queue.upgrade());
        let queue = Arc::new(Queue::new(capacity, namesake.as_deref()));
        self.sinks.push(Sink { name, filter, queue: Arc::downgrade(&queue) });
        queue
    }

    pub fn count_sinks(&self, name: &str) -> usize {
        self.sinks.iter().filter(|sink| sink.name == name && sink.queue.strong_count() > 0).count()
    }

    /// `needs` is the narrowest filter of calls that lets this event through.
    pub fn publish(&mut self, event: &Event, needs: CallFilter) {
        let name = event.body.payload.name();
        let wants = |sink: &Sink| sink.filter.wants(event, needs);
        if !self.sinks.iter().any(wants) {
            // The table's answers carry the number of its latest change, heard or not.
            self.seq += u64::from(name != "call");
            return;
        }
        self.seq += 1;
        let (json, span) = (self.writer.write(event, self.seq), Span::of(self.seq));
        let kind = if name.starts_with("alert") { Kind::Alert } else { Kind::Ordinary };
        for sink in self.sinks.iter().filter(|sink| wants(sink)) {
            if sink.queue.upgrade().is_some_and(|queue| !queue.push(json, span, kind)) {
                *self.lost.entry(sink.name).or_default() += 1;
            }
        }
    }

    /// Wakes the readers, and tells those that have caught up what they missed.
    pub fn flush(&mut self) {
        self.report_gaps(false);
    }

    /// Ends every stream, once its reader has taken what is queued.
    pub fn close(&mut self) {
        self.report_gaps(true);
        self.sinks
            .drain(..)
            .filter_map(|sink| sink.queue.upgrade())
            .for_each(|queue| queue.close());
    }

    fn report_gaps(&mut self, even_if_full: bool) {
        self.sinks.retain(|sink| sink.queue.strong_count() > 0);
        for index in 0..self.sinks.len() {
            let (name, Some(queue)) = (self.sinks[index].name, self.sinks[index].queue.upgrade())
            else {
                continue;
            };
            *self.lost.entry(name).or_default() += queue.take_undelivered();
            if let Some(gap) = queue.take_gap(even_if_full) {
                let lost = Lost {
                    count: Some(gap.count),
                    r#where: name.to_owned(),
                    calls: None,
                    first_seq: Some(gap.first_seq),
                    last_seq: Some(gap.last_seq),
                };
                let message = format!(
                    "{} events were dropped because the {name} sink did not take them in time: check what reads it",
                    gap.count
                );
                let report = Event::now(Payload::Lost { lost }).warning(message);
                self.seq += 1;
                queue.push(self.writer.write(&report, self.seq), gap, Kind::Report);
            }
            queue.wake();
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::{CallFilter, Event, Filter, Hub, Origin, Payload, Queue};
    use crate::event::Resync;

    fn take(queue: &Queue) -> Vec<Value> {
        queue
            .take(usize::MAX)
            .iter()
            .map(|line| serde_json::from_slice(&line.json).unwrap())
            .collect()
    }

    #[test]
    fn a_slow_reader_is_told_exactly_what_it_missed_and_others_miss_nothing() {
        let mut hub = Hub::new(Origin { node: "n".into(), instance: "i".into() });
        let filter = Filter::new(CallFilter::All);
        let (slow, quick) =
            (hub.add_sink("slow", filter.clone(), 1000), hub.add_sink("quick", filter, 1 << 20));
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
