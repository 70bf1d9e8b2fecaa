//! The routes that show what processes suffer: `blocked` and `volumes`.

use axum::{Extension, extract::State, response::Response};
use mountscope_diagnosis::Measuring;
use mountscope_model::{
    answers::symptoms::{DEFAULT_LONGER, DEFAULT_PERIOD},
    requests::Subject,
    units,
};

use super::{ApiError, json, query::Query};
use crate::services::Services;

fn subject(query: &Query) -> Result<Subject, ApiError> {
    Ok(Subject { path: query.path("path")?, workload: query.workload()? })
}

pub async fn blocked(
    State(services): State<Services>,
    Extension(query): Extension<Query>,
) -> Result<Response, ApiError> {
    let longer = query.duration("longer", units::parse_duration)?.unwrap_or(DEFAULT_LONGER);
    Ok(json(&services.blocked(&subject(&query)?, longer).await?))
}

pub async fn volumes(
    State(services): State<Services>,
    Extension(query): Extension<Query>,
) -> Result<Response, ApiError> {
    let how = Measuring {
        period: query.duration("for", units::parse_timeout)?.unwrap_or(DEFAULT_PERIOD),
        with_all: query.flag("all")?.unwrap_or(false),
        may_ask: query.flag("probe")?.unwrap_or(true),
    };
    Ok(json(&services.volumes(&subject(&query)?, how).await?))
}
