//! The routes for diagnosis. `/v1/why` explains the state of a path, such as what keeps its mount
//! busy. `/v1/counters` gives the totals that the probes keep in the kernel.

use axum::{
    extract::{RawQuery, State},
    response::Response,
};

use super::{ApiError, json, query::Query};
use crate::services::Services;

pub async fn why(
    State(services): State<Services>,
    RawQuery(query): RawQuery,
) -> Result<Response, ApiError> {
    let query = Query::parse(query.as_deref(), &["path", "probe"])?;
    let (path, may_probe) = (query.required_path("path")?, query.flag("probe")?.unwrap_or(true));
    Ok(json(&services.why(path, may_probe).await))
}

pub async fn counters(State(services): State<Services>) -> Response {
    json(&services.counters().await)
}
