//! The two forms in which a sink's queue can hold an event: as a line of JSON, or as it is.

use bytes::{Bytes, BytesMut};
use mountscope_model::event::Event;

/// Lines are copied into blocks of this size, which saves an allocation for each line.
const BLOCK_BYTES: usize = 32 * 1024;

/// An event as the hub offers it to each queue.
pub struct Published<'a> {
    pub event: &'a Event,
    pub seq: u64,
    /// The event as a line of JSON, with its newline.
    pub json: &'a [u8],
}

/// What a queue keeps of an event. These methods run on the event loop, so they must be cheap.
pub trait Item: Send + 'static {
    /// Memory that a queue keeps for making its items.
    type Storage: Default + Send;

    /// How much of a queue's capacity the item would take.
    fn bytes(event: &Published<'_>) -> usize;

    fn copy(event: &Published<'_>, storage: &mut Self::Storage) -> Self;
}

/// A line of JSON, with its newline, for stdout and subscribers.
impl Item for Bytes {
    /// Each queue has its own block. If queues shared blocks, a single line in a stalled queue
    /// would keep a whole block alive, and the bound on that queue's memory would not hold.
    type Storage = BytesMut;

    fn bytes(event: &Published<'_>) -> usize {
        event.json.len()
    }

    fn copy(event: &Published<'_>, block: &mut BytesMut) -> Self {
        if block.capacity() < event.json.len() {
            block.reserve(BLOCK_BYTES.max(event.json.len()));
        }
        block.extend_from_slice(event.json);
        block.split().freeze()
    }
}

/// An event and its sequence number, for a sink that encodes events itself, on its own thread.
pub struct Numbered {
    pub seq: u64,
    /// Boxed, because a queue keeps spare slots.
    pub event: Box<Event>,
}

impl Item for Numbered {
    type Storage = ();

    /// An estimate of the memory that it takes. The length of the JSON stands in for the strings
    /// and lists that the event points to.
    fn bytes(event: &Published<'_>) -> usize {
        size_of::<Event>() + event.json.len()
    }

    fn copy(event: &Published<'_>, (): &mut ()) -> Self {
        Self { seq: event.seq, event: Box::new(event.event.clone()) }
    }
}
