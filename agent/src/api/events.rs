//! `GET /v1/events`: the stream from now on, after a snapshot if one is wanted.
//!
//! `POST` gives the same stream, and ends it when the request's body ends, with nothing missing.

use std::{convert::Infallible, sync::Arc};

use axum::{
    body::Body,
    extract::{RawQuery, State},
    http::{StatusCode, header},
    response::{IntoResponse, Response},
};
use bytes::{Bytes, BytesMut};
use futures_util::{FutureExt, Stream, StreamExt, future::BoxFuture, stream};

use super::{ApiError, Services, query::Query};
use crate::{
    engine::{Engine, Handle, one_line},
    event::{CallFilter, Event, LineWriter, MountEvent, Payload, Synced, Time},
    sinks::{Filter, Queue, concatenate},
};

const SINK: &str = "subscriber";
const MOST_SUBSCRIBERS: usize = 64;
const QUEUE_BYTES: usize = 16 << 20;
const CHUNK_BYTES: usize = 64 * 1024;
const MOUNTS_PER_CHUNK: usize = 128;

pub async fn stream(
    State(services): State<Services>,
    RawQuery(query): RawQuery,
) -> Result<Response, ApiError> {
    respond(services, query, std::future::pending().boxed()).await
}

pub async fn stream_while_body_lasts(
    State(services): State<Services>,
    RawQuery(query): RawQuery,
    body: Body,
) -> Result<Response, ApiError> {
    let mut chunks = body.into_data_stream();
    let end = async move { while let Some(Ok(_)) = chunks.next().await {} };
    respond(services, query, end.boxed()).await
}

async fn respond(
    services: Services,
    query: Option<String>,
    end: BoxFuture<'static, ()>,
) -> Result<Response, ApiError> {
    let query =
        Query::parse(query.as_deref(), &["type", "snapshot", "calls", "readers", "followed"])?;
    let calls = query.choice(
        "calls",
        &[("all", CallFilter::All), ("home", CallFilter::Home), ("notable", CallFilter::Notable)],
    )?;
    let filter = Filter {
        calls: calls.unwrap_or(services.calls),
        types: types(&query)?,
        followed_only: query.flag("followed")? == Some(true),
    };
    let snapshot = query.flag("snapshot")?.unwrap_or(false);
    let lines = services
        .engine
        .ask(snapshot, |engine| {
            (engine.hub.count_sinks(SINK) < MOST_SUBSCRIBERS)
                .then(|| subscribe(engine, filter, snapshot))
        })
        .await;
    let (opening, queue) = lines.ok_or_else(|| {
        ApiError::new(
            StatusCode::SERVICE_UNAVAILABLE,
            "too_many_subscribers",
            format!("the limit of {MOST_SUBSCRIBERS} subscribers is reached"),
        )
    })?;
    // The probe stays attached for as long as the stream holds this.
    let counting = match query.flag("readers")? {
        Some(true) => services.engine.lock().probes().and_then(|probes| {
            probes.count_readers().inspect_err(|error| tracing::warn!("{}", one_line(error))).ok()
        }),
        _ => None,
    };
    let lines = opening.chain(follow(queue, services.engine, end)).inspect(move |_| {
        let _held = &counting;
    });
    Ok((
        [(header::CONTENT_TYPE, "application/x-ndjson")],
        Body::from_stream(lines.map(Ok::<_, Infallible>)),
    )
        .into_response())
}

/// Each `type` is a list of names, where `mount` stands for `mount.added` and the like.
fn types(query: &Query) -> Result<Option<Vec<&'static str>>, ApiError> {
    let mut types = Vec::new();
    for name in query
        .all("type")
        .flat_map(|list| list.to_string().split(',').map(str::to_owned).collect::<Vec<_>>())
    {
        let family = format!("{}.", name.trim_end_matches(".*"));
        let exact = Payload::TYPES.iter().find(|known| **known == name);
        let count = types.len();
        types.extend(
            Payload::TYPES
                .iter()
                .filter(|known| exact.map_or(known.starts_with(&family), |exact| exact == *known)),
        );
        if types.len() == count {
            return Err(ApiError::malformed(format!(
                "unknown event type \"{name}\": there are {}",
                Payload::TYPES.join(", ")
            )));
        }
    }
    Ok((!types.is_empty()).then_some(types))
}

/// Chunks of whole lines. No change can fall between the snapshot and the events after it.
fn subscribe(
    engine: &mut Engine,
    filter: Filter,
    snapshot: bool,
) -> (impl Stream<Item = Bytes> + use<>, Arc<Queue>) {
    let entries = if snapshot { engine.table().select(|_| true) } else { Vec::new() };
    let (time, mounts, stale) = (Time::now(), entries.len(), engine.is_stale());
    let mut writer = LineWriter::new(engine.hub.origin.clone());
    let first_seq = engine.hub.reserve(mounts as u64 + u64::from(snapshot));
    let present = entries.into_iter().map(|entry| {
        Payload::MountPresent(MountEvent { mount: entry.to_event(), previous: None, call_id: None })
    });
    let payloads =
        present.chain(snapshot.then_some(Payload::Synced { synced: Synced { mounts, stale } }));
    let opening =
        stream::iter(payloads.zip(first_seq..)).chunks(MOUNTS_PER_CHUNK).map(move |payloads| {
            let mut chunk = BytesMut::new();
            payloads.into_iter().for_each(|(payload, seq)| {
                chunk.extend_from_slice(writer.write(&Event::new(time, payload), seq))
            });
            chunk.freeze()
        });
    (opening, engine.hub.add_sink(SINK, filter, QUEUE_BYTES))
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
        if let Some(lines) = lines {
            return Some((concatenate(&lines).into(), Some((queue, engine, end))));
        }
        let rest = |engine: &mut Engine| {
            let mut lines = queue.take(usize::MAX);
            // Now there is room for a report of what was dropped.
            engine.hub.flush();
            lines.extend(queue.take(usize::MAX));
            lines
        };
        Some((concatenate(&engine.query(rest).await).into(), None))
    })
}
