//! The queue of events between the hub and the reader of one sink. It is bounded in bytes.
//!
//! When a queue is full it drops events, and remembers them as a *gap*. The hub reports the gap to
//! that reader, as a `lost` event, once the queue has room again.

use std::{
    collections::VecDeque,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
};

use bytes::{Bytes, BytesMut};
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Notify;

/// Lines are copied into blocks of this size, which saves an allocation for each line.
const BLOCK_BYTES: usize = 32 * 1024;
/// Alerts and reports of loss may fill a queue this far beyond its capacity.
const RESERVE_BYTES: usize = 1 << 20;
/// Readers are normally woken at the end of an iteration of the event loop. In a long one, a reader is
/// also woken each time that its queue grows by this much.
const BURST_BYTES: usize = 256 * 1024;
/// A group of queues is crowded while they hold this much together. Each may then use only one part
/// in [`CROWDED_PARTS`] of its capacity, so that many stalled readers cannot use up the memory.
const CROWDED_BYTES: usize = 64 << 20;
const CROWDED_PARTS: usize = 8;
/// Once a backlog has gone, its queue keeps room for this many events.
const KEPT_SLOTS: usize = 2048;

/// A number of events, and the range of sequence numbers that they lie in.
#[derive(Clone, Copy)]
pub struct Span {
    pub count: u64,
    pub first_seq: u64,
    pub last_seq: u64,
}

impl Span {
    /// The one event that has this sequence number.
    pub fn of(seq: u64) -> Self {
        Self { count: 1, first_seq: seq, last_seq: seq }
    }
}

/// How a queue treats an event when it is short of room.
#[derive(Clone, Copy, Eq, PartialEq)]
pub enum Kind {
    Ordinary,
    /// An alert may use the reserve, so it is among the last events to be dropped.
    Alert,
    /// The report of a gap may use the reserve too. If it is lost, the events that it reports are
    /// reported again, but are not counted as lost a second time.
    Report,
}

/// An event in a queue, or taken from one.
pub struct Queued {
    /// The event as JSON, with its newline.
    pub line: Bytes,
    /// What to report if this is lost: the event itself, or for the report of a gap, that gap.
    stands_for: Span,
    kind: Kind,
}

struct State {
    events: VecDeque<Queued>,
    /// Each queue has its own block. If queues shared blocks, a single line in a stalled queue would keep a whole
    /// block alive, and the bound on that queue's memory would not hold.
    block: BytesMut,
    bytes: usize,
    /// The events that were lost since the last report.
    gap: Option<Span>,
    /// Whether the gap has events for which there was no room, and not only some that the reader could not deliver.
    has_overflowed: bool,
    /// How many events the reader could not deliver, since the hub last asked.
    undelivered: u64,
    closed: bool,
}

impl State {
    fn lose(&mut self, lost: Span) {
        self.gap = Some(self.gap.map_or(lost, |gap| Span {
            count: gap.count + lost.count,
            first_seq: gap.first_seq.min(lost.first_seq),
            last_seq: gap.last_seq.max(lost.last_seq),
        }));
    }
}

/// The queue of one sink.
pub struct Queue {
    capacity: usize,
    /// How many bytes all the queues of its group hold together.
    group_bytes: Arc<AtomicUsize>,
    state: Mutex<State>,
    filled: Notify,
}

impl Drop for Queue {
    fn drop(&mut self) {
        self.group_bytes.fetch_sub(self.lock().bytes, Ordering::Relaxed);
    }
}

/// When a sink is told of the events that its full queue has dropped.
#[derive(Clone, Copy)]
pub(super) enum ReportGaps {
    /// Once the queue is at most half full.
    WhenThereIsRoom,
    Now,
}

/// The hub's end of a queue.
impl Queue {
    /// Returns false if the event was dropped. After that, every ordinary event is dropped until
    /// the gap has been taken, so that the report stands where the events are missing.
    pub(super) fn push(&self, json: &[u8], stands_for: Span, kind: Kind) -> bool {
        let mut state = self.lock();
        let bytes = json.len();
        let total = state.bytes + bytes;
        let fits = if kind != Kind::Ordinary {
            total <= self.capacity + RESERVE_BYTES
        } else {
            total <= self.room() && !state.has_overflowed
        };
        if !fits {
            state.lose(stands_for);
            state.has_overflowed = true;
            return false;
        }
        if total / BURST_BYTES > state.bytes / BURST_BYTES {
            self.filled.notify_one();
        }
        state.bytes = total;
        self.group_bytes.fetch_add(bytes, Ordering::Relaxed);
        if state.block.capacity() < bytes {
            state.block.reserve(BLOCK_BYTES.max(bytes));
        }
        state.block.extend_from_slice(json);
        let line = state.block.split().freeze();
        state.events.push_back(Queued { line, stands_for, kind });
        true
    }

    /// Takes the gap, if there is one and it is to be reported now.
    pub(super) fn take_gap(&self, when: ReportGaps) -> Option<Span> {
        let mut state = self.lock();
        let has_room = matches!(when, ReportGaps::Now) || state.bytes <= self.room() / 2;
        state.has_overflowed &= !has_room;
        state.gap.take_if(|_| has_room)
    }

    /// How many events the reader has given up on since the last call.
    pub(super) fn take_undelivered(&self) -> u64 {
        std::mem::take(&mut self.lock().undelivered)
    }

    /// Wakes the reader if there is anything to read.
    pub(super) fn wake(&self) {
        if !self.lock().events.is_empty() {
            self.filled.notify_one();
        }
    }

    /// Ends the stream. The reader can still take what is queued.
    pub(super) fn close(&self) {
        self.lock().closed = true;
        self.filled.notify_one();
    }
}

impl Queue {
    pub(super) fn new(capacity: usize, in_group_with: Option<&Self>) -> Self {
        let state = State {
            events: VecDeque::new(),
            block: BytesMut::new(),
            bytes: 0,
            gap: None,
            has_overflowed: false,
            undelivered: 0,
            closed: false,
        };
        let group_bytes = in_group_with.map(|other| other.group_bytes.clone()).unwrap_or_default();
        Self { capacity, group_bytes, state: Mutex::new(state), filled: Notify::new() }
    }

    /// How many bytes of ordinary events the queue may hold at this moment.
    fn room(&self) -> usize {
        let is_crowded = self.group_bytes.load(Ordering::Relaxed) >= CROWDED_BYTES;
        if is_crowded { self.capacity / CROWDED_PARTS } else { self.capacity }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    /// Counts as lost some events that the reader took but could not deliver.
    pub fn give_up_on(&self, taken: &[Queued]) {
        let mut state = self.lock();
        taken.iter().for_each(|event| state.lose(event.stands_for));
        state.undelivered += taken.iter().filter(|event| event.kind != Kind::Report).count() as u64;
    }

    /// As [`Self::give_up_on`], when `count` of the events were refused and it is not known which.
    pub fn give_up_on_some(&self, taken: &[Queued], count: u64) {
        let events = || taken.iter().filter(|event| event.kind != Kind::Report);
        let (Some(first), Some(last)) = (events().next(), events().next_back()) else { return };
        let count = count.min(events().count() as u64);
        let mut state = self.lock();
        state.lose(Span { count, last_seq: last.stands_for.last_seq, ..first.stands_for });
        state.undelivered += count;
    }

    /// Takes the oldest events, and stops as soon as they add up to `max_bytes` or more.
    pub fn take(&self, max_bytes: usize) -> Vec<Queued> {
        let mut state = self.lock();
        let mut taken = Vec::new();
        let mut bytes = 0;
        while bytes < max_bytes
            && let Some(event) = state.events.pop_front()
        {
            bytes += event.line.len();
            taken.push(event);
        }
        if state.events.is_empty() {
            state.events.shrink_to(KEPT_SLOTS);
        }
        state.bytes -= bytes;
        self.group_bytes.fetch_sub(bytes, Ordering::Relaxed);
        taken
    }

    /// As [`Self::take`], but waits for an event. Returns `None` once the stream has ended.
    pub async fn next(&self, max_bytes: usize) -> Option<Vec<Queued>> {
        self.has_more().await.then(|| self.take(max_bytes))
    }

    /// Waits until there is an event to take, or gives false once the stream has ended.
    pub async fn has_more(&self) -> bool {
        loop {
            let (is_empty, is_closed) = {
                let state = self.lock();
                (state.events.is_empty(), state.closed)
            };
            if !is_empty || is_closed {
                return !is_empty;
            }
            self.filled.notified().await;
        }
    }
}

/// Joins lines of JSON into one buffer, so that they can be written at once.
pub fn concatenate(lines: &[Queued]) -> Vec<u8> {
    lines.iter().map(|queued| &*queued.line).collect::<Vec<_>>().concat()
}

#[cfg(test)]
mod tests {
    use super::{Kind, Queue, Span};

    #[test]
    fn stalled_readers_share_a_bound_and_leave_room_for_the_others() {
        let large = vec![b'x'; 1 << 20];
        let fill = |queue: &Queue| {
            (1..).take_while(|seq| queue.push(&large, Span::of(*seq), Kind::Ordinary)).count()
        };
        let first = Queue::new(16 << 20, None);
        let mut others = Vec::from([(); 5].map(|()| Queue::new(16 << 20, Some(&first))));
        assert_eq!(others.iter().map(fill).collect::<Vec<_>>(), [16, 16, 16, 16, 2]);
        others.truncate(2);
        assert_eq!(fill(&first), 16);
    }
}
