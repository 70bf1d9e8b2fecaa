//! A subscriber's stream of events: remembered events and a snapshot of the table if those are wanted,
//! and then what happens.

use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use futures_util::{
    FutureExt, Stream, StreamExt,
    future::BoxFuture,
    stream::{self, BoxStream},
};
use mountscope_engine::{
    Handle, Subscription,
    sinks::{Filter, Queue, concatenate},
};
use mountscope_model::{
    answers::Position,
    event::{Event, LineWriter, MountEvent, Origin, Payload, Synced, Time},
    requests::StreamRequest,
    table::Entry,
};

use super::Services;

const MAX_SUBSCRIBERS: usize = 64;
const CHUNK_BYTES: usize = 64 * 1024;
const MOUNTS_PER_CHUNK: usize = 128;

#[derive(Debug, thiserror::Error)]
#[error("the limit of {MAX_SUBSCRIBERS} subscribers is reached")]
pub struct TooManySubscribers;

impl Services {
    /// Gives the stream as chunks of whole lines of JSON. When `end` resolves, the stream gives all that
    /// has happened by then, and ends.
    pub async fn subscribe(
        &self,
        request: StreamRequest,
        end: impl Future<Output = ()> + Send + 'static,
    ) -> Result<BoxStream<'static, Bytes>, TooManySubscribers> {
        let StreamRequest { calls, types, descendants_only, snapshot, counts_readers, since } =
            request;
        let filter = Filter { calls: calls.unwrap_or(self.calls), types, descendants_only };
        let subscribed =
            self.engine.stream().subscribe(filter, snapshot, since, MAX_SUBSCRIBERS).await;
        let Subscription { queue, snapshot, remembered, position, origin } =
            subscribed.ok_or(TooManySubscribers)?;
        let opening = snapshot.map(|mounts| describe(mounts, position, origin));
        // The probe that counts stays attached for as long as the stream's closure holds this.
        let counting = counts_readers.then(|| self.engine.calls().count_readers());
        let live = follow(queue, self.engine.clone(), end.boxed()).inspect(move |_| {
            let _held = &counting;
        });
        let past = stream::iter((!remembered.is_empty()).then(|| remembered.into()));
        Ok(past.chain(stream::iter(opening).flatten()).chain(live).boxed())
    }
}

/// The lines of a snapshot. They are written a chunk at a time, so that a large table does not hold up
/// the event loop.
fn describe(mounts: Vec<Entry>, position: Position, origin: Origin) -> impl Stream<Item = Bytes> {
    let time = Time::now();
    let mut writer = LineWriter::new(origin);
    let end = Payload::Synced { synced: Synced { mounts: mounts.len(), stale: position.stale } };
    let present = mounts.into_iter().map(|entry| {
        Payload::MountPresent(MountEvent { mount: entry.to_event(), previous: None, call_id: None })
    });
    let numbered = stream::iter(present.chain([end]).zip(position.seq..));
    numbered.chunks(MOUNTS_PER_CHUNK).map(move |payloads| {
        let mut chunk = BytesMut::new();
        for (payload, seq) in payloads {
            chunk.extend_from_slice(writer.write(&Event::new(time, payload), seq));
        }
        chunk.freeze()
    })
}

fn follow(
    queue: Arc<Queue>,
    engine: Handle,
    end: BoxFuture<'static, ()>,
) -> impl Stream<Item = Bytes> {
    stream::unfold(Some((queue, engine, end)), async |state| {
        let (queue, engine, mut end) = state?;
        let lines = tokio::select! {
            biased;
            () = &mut end => None,
            lines = queue.next(CHUNK_BYTES) => Some(lines?),
        };
        match lines {
            Some(lines) => Some((concatenate(&lines).into(), Some((queue, engine, end)))),
            None => Some((concatenate(&engine.stream().take_rest(&queue).await).into(), None)),
        }
    })
}
