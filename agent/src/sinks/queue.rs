//! One sink's backlog, bounded in bytes.

use std::{
    collections::VecDeque,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicUsize, Ordering},
    },
};

use bytes::{Bytes, BytesMut};
use tokio::sync::Notify;

/// Beyond the capacity, for alerts and reports only.
const RESERVE_BYTES: usize = 1 << 20;
/// A reader is woken in the middle of a burst each time that this much has piled up.
const BURST_BYTES: usize = 256 * 1024;
/// While the queues of one group hold this much together, each has only a part of its capacity.
const CROWDED_BYTES: usize = 64 << 20;
const CROWDED_PARTS: usize = 8;
const BLOCK_BYTES: usize = 32 * 1024;

/// A run of events.
#[derive(Clone, Copy)]
pub struct Span {
    pub count: u64,
    pub first_seq: u64,
    pub last_seq: u64,
}

impl Span {
    pub fn of(seq: u64) -> Self {
        Self { count: 1, first_seq: seq, last_seq: seq }
    }
}

#[derive(Clone, Copy, Eq, PartialEq)]
pub enum Kind {
    Ordinary,
    /// Among the last to be dropped.
    Alert,
    /// So is the report of a loss, which has been counted already.
    Report,
}

pub struct Line {
    /// With its newline.
    pub json: Bytes,
    /// What is lost if this line is: itself, or for a report of loss, what that reports.
    stands_for: Span,
    kind: Kind,
}

#[derive(Default)]
struct State {
    lines: VecDeque<Line>,
    /// Lines are cut from this. Shared among queues, a block would be kept by one line of it.
    block: BytesMut,
    bytes: usize,
    gap: Option<Span>,
    /// Events that the reader gave up on, and that the hub has yet to count.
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

pub struct Queue {
    capacity: usize,
    /// What all the queues of its group hold.
    group_bytes: Arc<AtomicUsize>,
    state: Mutex<State>,
    filled: Notify,
}

impl Drop for Queue {
    fn drop(&mut self) {
        self.group_bytes.fetch_sub(self.lock().bytes, Ordering::Relaxed);
    }
}

impl Queue {
    pub(super) fn new(capacity: usize, in_group_with: Option<&Self>) -> Self {
        let group_bytes = in_group_with.map(|other| other.group_bytes.clone()).unwrap_or_default();
        Self { capacity, group_bytes, state: Mutex::default(), filled: Notify::new() }
    }

    fn room(&self) -> usize {
        let is_crowded = self.group_bytes.load(Ordering::Relaxed) >= CROWDED_BYTES;
        if is_crowded { self.capacity / CROWDED_PARTS } else { self.capacity }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// False if the line was dropped. Once one is, so are the next, until the gap is reported.
    pub(super) fn push(&self, json: &[u8], stands_for: Span, kind: Kind) -> bool {
        let mut state = self.lock();
        let bytes = state.bytes + json.len();
        let fits = if kind != Kind::Ordinary {
            bytes <= self.capacity + RESERVE_BYTES
        } else {
            bytes <= self.room() && state.gap.is_none()
        };
        if !fits {
            state.lose(stands_for);
            return false;
        }
        if bytes / BURST_BYTES > state.bytes / BURST_BYTES {
            self.filled.notify_one();
        }
        state.bytes = bytes;
        self.group_bytes.fetch_add(json.len(), Ordering::Relaxed);
        if state.block.capacity() < json.len() {
            state.block.reserve(BLOCK_BYTES.max(json.len()));
        }
        state.block.extend_from_slice(json);
        let json = state.block.split().freeze();
        state.lines.push_back(Line { json, stands_for, kind });
        true
    }

    pub(super) fn take_gap(&self, even_if_full: bool) -> Option<Span> {
        let mut state = self.lock();
        let has_room = even_if_full || state.bytes <= self.room() / 2;
        state.gap.take_if(|_| has_room)
    }

    pub(super) fn take_undelivered(&self) -> u64 {
        std::mem::take(&mut self.lock().undelivered)
    }

    pub(super) fn wake(&self) {
        if !self.lock().lines.is_empty() {
            self.filled.notify_one();
        }
    }

    pub(super) fn close(&self) {
        self.lock().closed = true;
        self.filled.notify_one();
    }

    /// Counts lines that were taken but could not be delivered.
    pub fn give_up_on(&self, lines: &[Line]) {
        let mut state = self.lock();
        lines.iter().for_each(|line| state.lose(line.stands_for));
        state.undelivered += lines.iter().filter(|line| line.kind != Kind::Report).count() as u64;
    }

    /// As [`Self::give_up_on`], when the reader says how many it refused but not which.
    pub fn give_up_on_some(&self, lines: &[Line], count: u64) {
        let events = || lines.iter().filter(|line| line.kind != Kind::Report);
        let (Some(first), Some(last)) = (events().next(), events().next_back()) else { return };
        let count = count.min(events().count() as u64);
        let mut state = self.lock();
        state.lose(Span { count, last_seq: last.stands_for.last_seq, ..first.stands_for });
        state.undelivered += count;
    }

    /// The oldest lines, stopping once they exceed `most_bytes`.
    pub fn take(&self, most_bytes: usize) -> Vec<Line> {
        let mut state = self.lock();
        let (mut lines, mut bytes) = (Vec::new(), 0);
        while bytes < most_bytes
            && let Some(line) = state.lines.pop_front()
        {
            bytes += line.json.len();
            lines.push(line);
        }
        state.bytes -= bytes;
        self.group_bytes.fetch_sub(bytes, Ordering::Relaxed);
        lines
    }

    /// Waits for lines. `None` once the stream has ended.
    pub async fn next(&self, most_bytes: usize) -> Option<Vec<Line>> {
        loop {
            let was_closed = self.lock().closed;
            let lines = self.take(most_bytes);
            if !lines.is_empty() {
                return Some(lines);
            }
            if was_closed {
                return None;
            }
            self.filled.notified().await;
        }
    }
}

/// The lines as one piece of a stream.
pub fn concatenate(lines: &[Line]) -> Vec<u8> {
    lines.iter().map(|line| &*line.json).collect::<Vec<_>>().concat()
}

#[cfg(test)]
mod tests {
    use super::{Kind, Queue, Span};

    #[test]
    fn stalled_readers_share_a_bound_and_leave_room_for_the_others() {
        let line = vec![b'x'; 1 << 20];
        let fill = |queue: &Queue| {
            (1..).take_while(|seq| queue.push(&line, Span::of(*seq), Kind::Ordinary)).count()
        };
        let first = Queue::new(16 << 20, None);
        let mut others = Vec::from([(); 5].map(|()| Queue::new(16 << 20, Some(&first))));
        assert_eq!(others.iter().map(fill).collect::<Vec<_>>(), [16, 16, 16, 16, 2]);
        others.truncate(2);
        assert_eq!(fill(&first), 16);
    }
}
