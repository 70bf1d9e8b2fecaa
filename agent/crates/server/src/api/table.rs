//! The routes that answer from the daemon's mount table: `/v1/status`, `/v1/mounts` and
//! `/v1/check`.

use axum::{
    Extension,
    extract::State,
    http::{StatusCode, header},
    response::{IntoResponse, Response},
};
use mountscope_model::requests::{Encoding, Selection};

use super::{ApiError, json, query::Query};
use crate::services::Services;

/// A list of more mounts than this is encoded on another thread, so that the event loop is not held up.
const MAX_INLINE_MOUNTS: usize = 256;

pub async fn status(State(services): State<Services>) -> Response {
    json(&services.status().await)
}

pub async fn mounts(
    State(services): State<Services>,
    Extension(query): Extension<Query>,
) -> Result<Response, ApiError> {
    let encoding = query
        .choice("format", &[("json", Encoding::Json), ("mountinfo", Encoding::Mountinfo)])?
        .unwrap_or(Encoding::Json);
    let selection = match (query.path("under")?, query.path("refs")?) {
        (None, None) => Selection::All,
        (Some(path), None) => Selection::Under(path),
        (None, Some(path)) => Selection::Refs(path),
        (Some(_), Some(_)) => return Err(ApiError::malformed("give `under` or `refs`, not both")),
    };
    let selection = if resolves(&query)? { services.resolve(selection).await } else { selection };
    let (entries, position) = match query.workload()? {
        Some(name) => services.mounts_of(&name, &selection).await?,
        None => services.mounts(&selection).await,
    };
    let body = if entries.len() <= MAX_INLINE_MOUNTS {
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
    Extension(query): Extension<Query>,
) -> Result<Response, ApiError> {
    let path = query.required_path("path")?;
    let check = if resolves(&query)? {
        services.check(path).await
    } else {
        services.check_table(path).await
    };
    Ok(json(&check))
}

/// Whether a path is to be looked up, and not only compared with the table.
fn resolves(query: &Query) -> Result<bool, ApiError> {
    Ok(query.flag("resolve")?.unwrap_or(true))
}
