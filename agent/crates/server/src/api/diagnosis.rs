//! The routes that explain: `why`, `doctor`, the latest events, and the sums that the probes keep.

use axum::{
    Extension,
    extract::State,
    http::{StatusCode, header},
    response::{IntoResponse, Response},
};
use mountscope_diagnosis::why::WhyError;
use mountscope_model::answers::{
    doctor,
    why::{self, Question},
};

use super::{ApiError, json, query::Query};
use crate::services::Services;

pub async fn why(
    State(services): State<Services>,
    Extension(query): Extension<Query>,
) -> Result<Response, ApiError> {
    let may_ask = query.flag("probe")?.unwrap_or(true);
    let timeout = query.timeout()?.unwrap_or(why::DEFAULT_TIMEOUT);
    if let Some(pod) = query.one("pod")? {
        if query.one("path")?.or(query.one("pid")?).is_some() {
            return Err(ApiError::malformed("`pod` cannot be given with `path` or `pid`"));
        }
        return Ok(json(&services.why_pod(pod, may_ask, timeout).await?));
    }
    let not_a_pid = |pid| ApiError::malformed(format!("`pid` is \"{pid}\", but must be a number"));
    let pid = query
        .one("pid")?
        .map(|pid| pid.to_string().parse().map_err(|_| not_a_pid(pid)))
        .transpose()?;
    let question = Question { path: query.required_path("path")?, pid, may_ask, timeout };
    Ok(json(&services.why(question).await?))
}

impl From<WhyError> for ApiError {
    fn from(error: WhyError) -> Self {
        match error {
            WhyError::Unreadable(..) => {
                Self::new(StatusCode::UNPROCESSABLE_ENTITY, "refused", error.to_string())
            }
            WhyError::NoProcess(_) | WhyError::NoPod(_) => {
                Self::new(StatusCode::NOT_FOUND, "not_found", error.to_string())
            }
        }
    }
}

pub async fn doctor(
    State(services): State<Services>,
    Extension(query): Extension<Query>,
) -> Result<Response, ApiError> {
    let timeout = query.timeout()?;
    Ok(json(&services.doctor(timeout.unwrap_or(doctor::DEFAULT_TIMEOUT)).await))
}

pub async fn history(State(services): State<Services>) -> Response {
    ([(header::CONTENT_TYPE, "application/x-ndjson")], services.history()).into_response()
}

pub async fn counters(State(services): State<Services>) -> Response {
    json(&services.counters().await)
}
