//! The routes that answer from the daemon's mount table: `/v1/status`, `/v1/mounts` and
//! `/v1/check`.

use axum::{
    extract::{RawQuery, State},
    http::{StatusCode, header},
    response::{IntoResponse, Response},
};

use super::{ApiError, json, query::Query};
use crate::services::{Encoding, Selection, Services};

/// A list of more mounts than this is encoded on another thread, so that the event loop keeps turning.
const ENCODE_INLINE: usize = 256;

pub async fn status(
    State(services): State<Services>,
    RawQuery(query): RawQuery,
) -> Result<Response, ApiError> {
    Query::parse(query.as_deref(), &[])?;
    Ok(json(&services.status().await))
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
    let (entries, position) = services.mounts(&selection).await;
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
    Ok(json(&services.check(path).await))
}
