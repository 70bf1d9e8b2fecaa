//! Streams events to a client, as one JSON object per line.
//!
//! `GET /v1/events` sends every event from the time of the request, after remembered ones or a snapshot
//! if the client asks for those. `POST` gives the same stream, but ends it when the request's body
//! ends. That lets a client stop the stream and still receive every event up to that moment.

use std::convert::Infallible;

use axum::{
    Extension,
    body::Body,
    extract::State,
    http::{StatusCode, header},
    response::{IntoResponse, Response},
};
use futures_util::StreamExt;
use mountscope_model::{
    event::{CallFilter, Payload},
    requests::StreamRequest,
};

use super::{ApiError, query::Query};
use crate::services::{Services, TooManySubscribers};

impl From<TooManySubscribers> for ApiError {
    fn from(error: TooManySubscribers) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, "too_many_subscribers", error.to_string())
    }
}

pub async fn stream(
    State(services): State<Services>,
    Extension(query): Extension<Query>,
) -> Result<Response, ApiError> {
    respond(services, query, std::future::pending()).await
}

pub async fn stream_while_body_lasts(
    State(services): State<Services>,
    Extension(query): Extension<Query>,
    body: Body,
) -> Result<Response, ApiError> {
    let mut chunks = body.into_data_stream();
    let end = async move { while let Some(Ok(_)) = chunks.next().await {} };
    respond(services, query, end).await
}

async fn respond(
    services: Services,
    query: Query,
    end: impl Future<Output = ()> + Send + 'static,
) -> Result<Response, ApiError> {
    let calls = query.choice(
        "calls",
        &[("all", CallFilter::All), ("home", CallFilter::Home), ("notable", CallFilter::Notable)],
    )?;
    let request = StreamRequest {
        calls,
        types: types(&query)?,
        descendants_only: query.flag("followed")? == Some(true),
        snapshot: query.flag("snapshot")? == Some(true),
        counts_readers: query.flag("readers")? == Some(true),
        since: query.past_time("since")?,
    };
    let lines = services.subscribe(request, end).await?;
    Ok((
        [(header::CONTENT_TYPE, "application/x-ndjson")],
        Body::from_stream(lines.map(Ok::<_, Infallible>)),
    )
        .into_response())
}

/// Returns the event types that the client asked for, or `None` if it named none. Each `type`
/// parameter is a comma-separated list, in which a family such as `mount` stands for `mount.added`
/// and all the other types with that prefix.
fn types(query: &Query) -> Result<Option<Vec<&'static str>>, ApiError> {
    let mut types = Vec::new();
    let lists: Vec<String> = query.all("type").map(ToString::to_string).collect();
    for name in lists.iter().flat_map(|list| list.split(',')) {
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
