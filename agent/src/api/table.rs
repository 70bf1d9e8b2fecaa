//! The routes that answer from the table.

use axum::{
    extract::{RawQuery, State},
    http::{StatusCode, header},
    response::{IntoResponse, Response},
};

use super::{
    ApiError, Services,
    bodies::{Check, Encoding, InFlight, OpenAlert, Selection, Status},
    json,
    query::Query,
};
use crate::{
    engine::Engine,
    event::{Process, WireName},
    sys::clock,
};

/// A longer list is encoded on another thread, so that the event loop keeps turning.
const ENCODE_INLINE: usize = 256;

pub async fn status(
    State(services): State<Services>,
    RawQuery(query): RawQuery,
) -> Result<Response, ApiError> {
    Query::parse(query.as_deref(), &[])?;
    let answer = |engine: &mut Engine| {
        let calls = engine.calls_in_flight();
        let now = clock::monotonic();
        let in_flight = calls.into_iter().map(|call| InFlight {
            id: call.id,
            syscall: call.syscall,
            target: call.target,
            phase: call.phase.name().to_owned(),
            age_ns: now.saturating_sub(call.id.started),
            mnt_ns: call.mnt_ns,
            process: Process::clone(&call.process),
        });
        Status {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            node: engine.hub.origin.node.clone(),
            instance: engine.hub.origin.instance.clone(),
            pid: std::process::id(),
            mnt_ns: engine.home_ns,
            table_source: engine.table_source(),
            call_source: engine.call_source,
            mounts: engine.table().len(),
            mountinfo_reads: engine.mountinfo.reads(),
            lost: engine.lost(),
            alerts: engine
                .open_alerts()
                .into_iter()
                .filter_map(|mut event| {
                    engine.workloads.annotate(&mut event);
                    OpenAlert::from_event(event)
                })
                .collect(),
            in_flight: in_flight.collect(),
            features: engine.features.list.clone(),
            position: engine.position(),
        }
    };
    Ok(json(&services.engine.query(answer).await))
}

pub async fn mounts(
    State(services): State<Services>,
    RawQuery(query): RawQuery,
) -> Result<Response, ApiError> {
    let query = Query::parse(query.as_deref(), &["under", "refs", "format"])?;
    let encoding = query
        .choice("format", &[("json", Encoding::Json), ("mountinfo", Encoding::Mountinfo)])?
        .unwrap_or(Encoding::Json);
    let selection = match (query.path("under")?, query.path("refs")?) {
        (None, None) => Selection::All,
        (Some(path), None) => Selection::Under(path),
        (None, Some(path)) => Selection::Refs(path),
        (Some(_), Some(_)) => return Err(ApiError::malformed("give `under` or `refs`, not both")),
    };
    let (entries, position) = services
        .engine
        .query_complete(|engine| (selection.apply(engine.table()), engine.position()))
        .await;
    let body = if entries.len() <= ENCODE_INLINE {
        encoding.encode(&entries, position)
    } else {
        let encoded =
            tokio::task::spawn_blocking(move || encoding.encode(&entries, position)).await;
        encoded.map_err(|error| {
            ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "internal", error.to_string())
        })?
    };
    Ok(match encoding {
        Encoding::Json => ([(header::CONTENT_TYPE, "application/json")], body).into_response(),
        Encoding::Mountinfo => (
            [
                ("content-type", "text/plain".to_owned()),
                ("mountscope-seq", position.seq.to_string()),
                ("mountscope-stale", position.stale.to_string()),
            ],
            body,
        )
            .into_response(),
    })
}

pub async fn check(
    State(services): State<Services>,
    RawQuery(query): RawQuery,
) -> Result<Response, ApiError> {
    let path = Query::parse(query.as_deref(), &["path"])?.required_path("path")?;
    Ok(json(
        &services.engine.query(|engine| Check::new(engine.table(), path, engine.position())).await,
    ))
}
